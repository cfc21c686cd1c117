"""Brings numeric inputs to the layout and type that models take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.catalog import MNIST_PIXELS, Known
from fedrt.data.raw import Array, Raw
from fedrt.data.reading import Reading

_CHANNELS = (1, 3, 4)
_FLOAT32_MAX = np.finfo(np.float32).max


@dataclass(frozen=True)
class Encoded:
    """Both splits' inputs as they are stored, and how they came to be so."""

    train: Any
    test: Any
    vocabulary: int | None = None
    embedding: Array | None = None
    transform: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()


def require_finite(array: Array, what: str) -> None:
    if array.dtype.kind != "f":
        return
    for start, piece in pieces(array):
        bad = ~(np.abs(piece) <= _FLOAT32_MAX)
        if bad.any():
            first = np.unravel_index(bad.argmax(), bad.shape)
            index = [start + int(first[0]), *map(int, first[1:])]
            raise InputError(
                f"{what} hold {piece[first]} at index {index}. Remove or fill in that example."
            )


def encode(
    train: Array, test: Array, raw: Raw, reading: Reading, known: Known, place: str
) -> Encoded:
    both = [array[:, None] if array.ndim == 1 else array for array in (train, test)]
    given: dict[str, Any] = {"shape": list(train.shape[1:]), "type": train.dtype.name}

    def described(inputs: Array) -> dict[str, Any]:
        return {"given": given, "shape": list(inputs.shape[1:])}

    if vocabulary := reading.vocabulary or raw.vocabulary:
        train, test = (_tokens(array, vocabulary, place) for array in both)
        guessed = () if reading.vocabulary else ("vocabulary",)
        sizes = described(train) | {"vocabulary": vocabulary}
        return Encoded(train, test, vocabulary, transform=sizes, fitted=guessed)
    notes = []
    fitted: tuple[str, ...] = ()
    if not raw.ready and _channels_last(shape := both[0].shape[1:]):
        both, given["channels_last"] = [array.transpose(0, 3, 1, 2) for array in both], True
        if train.dtype.kind == "f":
            notes.append(f"Inputs of shape {shape} are read as height, width, channels.")
    if reading.size and both[0].shape[2:] != (reading.size, reading.size):
        raise InputError(f"data.size resizes image files, and {place} holds arrays. Remove it.")
    is_femnist = reading.name == "femnist"
    if is_femnist and raw.ready and not reading.shape and train.shape[1:] == (3, 128, 128):
        # PFLlib keeps the whole scans, scaled from -1 to 1. Only their white page is taken away.
        train, test = (array.astype(np.float32, copy=False) for array in both)
        centre = {"mean": [2 * known.mean[0] - 1], "std": [1.0]}
        return Encoded(train, test, transform=centre | described(train))
    if reading.shape or known.shape:
        both = [_reshape(array, reading, known, place) for array in both]
    transform: dict[str, Any] = {}
    if train.dtype.kind == "f" and known.shape and not raw.ready:
        fractions = _as_pixels(both, 255)
        both = fractions or _as_pixels(both, 1) or both
        given |= {"white": 1} if fractions else {}
    elif train.dtype.kind in "iu" and both[0].ndim > 2:
        both = _as_pixels(both, 1) or both
    if all(array.dtype == np.uint8 and array.ndim in (3, 4) for array in both):
        both = [array[:, None] if array.ndim == 3 else array for array in both]
        given.setdefault("white", 255)
    else:
        if train.dtype.kind in "iu":
            notes.append(
                "The integer inputs are used as plain numbers. Scale them with data.std, or set "
                "data.shape for images or data.vocabulary for tokens."
            )
        both = [array.astype(np.float32, copy=False) for array in both]
        if known.mean and (raw.ready or both[0].min() < 0 or both[0].max() > 1):
            transform["normalised_in_file"] = True
            notes.append("The file's images are scaled already, so they are used as stored.")
        elif known.mean:
            given["white"] = 1
    if known.mean and not transform:
        mean, std = known.mean, known.std
        # FEMNIST is often inverted, and on the mean of a white page such a copy would not learn.
        if is_femnist and _is_dark(both[0]):
            (mean, std), fitted = MNIST_PIXELS, ("mean", "std")
            notes.append(
                f"These images are light on dark, unlike {reading.name}'s own, so their default "
                "normalisation is MNIST's."
            )
        transform = {"mean": list(mean), "std": list(std)}
    transform |= described(both[0])
    return Encoded(both[0], both[1], transform=transform, notes=tuple(notes), fitted=fitted)


def apply(array: Array, transform: dict[str, Any], place: str) -> Array:
    """New examples as `encode` stored those that it was given. It guesses nothing from them."""
    given, shape, found = transform["given"], transform["shape"], array.shape[1:]
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} hold {array.dtype}, but the model takes numbers.")
    require_finite(array, place)
    is_as_given = squeezed(found) == squeezed(given["shape"])
    if is_as_given:
        array = array.reshape(-1, *given["shape"])
    if given.get("channels_last") if is_as_given else _channels_last(found):
        array = array.transpose(0, 3, 1, 2)
    if not is_as_given and squeezed(array.shape[1:]) != squeezed(shape):
        raise InputError(
            f"{place} each have shape {list(found)}, but those that trained the model have "
            f"{given['shape']}. Give a list or an array of such examples, even for one."
        )
    array = array.reshape(len(array), *shape)
    if "vocabulary" in transform:
        return _tokens(array, transform["vocabulary"], place.lower())
    if "white" in given:
        white = 255 if array.dtype == np.uint8 else given["white"]
        are_fractions = array.dtype.kind == "f" and 0 < array.max() <= 1
        if array.min() < 0 or array.max() > white or (are_fractions and white > 1):
            raise InputError(
                f"{place} run from {array.min():g} to {array.max():g}, but the pixels that trained "
                f"the model run from 0 to {white}. Scale them so, or give them as uint8."
            )
        return np.asarray(array.astype(np.float32) * (transform.get("divide_by", 1) / white))
    if array.dtype == np.uint8 and len(shape) > 1 and given["type"] != "uint8":
        raise InputError(
            f"{place} are bytes, but the model was trained on {given['type']}. Prepare them as "
            "your training data was."
        )
    return array.astype(np.float32, copy=False)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    step = max(1, (1 << 20) // max(1, math.prod(array.shape[1:])))
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def _is_dark(images: Array) -> bool:
    return bool(images.mean() < (255 if images.dtype == np.uint8 else 1) / 3)


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in _CHANNELS and shape[0] not in _CHANNELS


def _reshape(array: Array, reading: Reading, known: Known, place: str) -> Array:
    found, wanted = array.shape[1:], tuple(reading.shape or known.shape)
    if math.prod(found) == math.prod(wanted):
        return array.reshape(len(array), *wanted)
    if reading.shape:
        raise InputError(
            f"The inputs of {place} have shape {found}. data.shape cannot be {wanted}."
        )
    if (reading.size or not all(wanted)) and found[0] == wanted[0]:
        return array
    raise InputError(
        f"The inputs of {place} have shape {found}, but {reading.name} has {wanted}. "
        "Check data.path, or leave out `data=` to take the file as it is."
    )


def _as_pixels(both: list[Array], factor: int) -> list[Array] | None:
    """The arrays times `factor` as bytes, unless that would lose something."""
    results = []
    for array in both:
        if array.dtype == np.uint8:
            results.append(array)
            continue
        results.append(np.empty(array.shape, np.uint8))
        for start, piece in pieces(array):
            scaled = piece.astype(np.float32) * factor
            whole = np.rint(scaled)
            if whole.min() < 0 or whole.max() > 255 or np.abs(whole - scaled).max() > 1e-3:
                return None
            results[-1][start : start + len(piece)] = whole
    return results


def _tokens(array: Array, vocabulary: int, place: str) -> Array:
    odd = array[(array < 0) | (array >= vocabulary) | (array != np.floor(array))]
    if len(odd):
        raise InputError(
            f"The inputs of {place} include {odd[0]}, which is no token id from 0 to "
            f"{vocabulary - 1}. Check data.vocabulary."
        )
    return array.astype(np.int32)
