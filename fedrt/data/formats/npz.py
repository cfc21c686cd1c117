"""NumPy archives, and mappings from Python with the same names."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import blame
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading
from fedrt.data.spelling import note
from fedrt.data.unlabelled import Unlabelled, first_labelled

INPUTS = ("x", "inputs", "images", "features", "data")
_LABELS = ("y", "labels", "label", "targets", "target")
_CLIENTS = ("client", "clients", "client_id", "client_ids", "owners", "user", "users")


def read(path: Path, reading: Reading) -> Raw:
    with np.load(path, allow_pickle=False) as archive:
        return from_mapping(archive, reading, str(path))


def read_loose(paths: list[Path], reading: Reading) -> Raw:
    """The same arrays, each in a .npy file of its own."""
    arrays = {}
    for path in paths:
        with blame(path):
            arrays[path.stem] = np.load(path, mmap_mode="r", allow_pickle=False)
    return from_mapping(arrays, reading, str(paths[0].parent))


def from_mapping(arrays: Mapping[str, Any], reading: Reading, place: str) -> Raw:
    keys = {str(key).lower(): key for key in arrays}
    used = set()

    def find(stems: tuple[str, ...], split: str) -> Array | None:
        forms = [f"{{}}_{split}", f"{split}_{{}}"] + (["{}"] if split == "train" else [])
        names = (form.format(stem.lower()) for form in forms for stem in stems)
        key = next((keys[name] for name in names if name in keys), None)
        used.add(key)
        return None if key is None else _array(arrays, key, place)

    def misnamed(missing: str) -> str:
        return (
            f"{place} has no array '{missing}', only: {', '.join(map(str, arrays))}. "
            "Name the arrays x_train, y_train, x_test and y_test, or just x and y."
        )

    def has(split: str) -> bool:
        return any(f"{stem}_{split}" in keys or f"{split}_{stem}" in keys for stem in INPUTS)

    def read(split: str) -> Raw:
        inputs = find(INPUTS, split)
        labels = find((reading.sole_label,) if reading.sole_label else _LABELS, split)
        owners = find((reading.client,) if reading.client else _CLIENTS, split)
        if inputs is None:
            raise InputError(misnamed(f"x_{split}"))
        if labels is None:
            # Another array may be the labels under a strange name.
            error = Unlabelled if spare or used >= set(arrays) else InputError
            raise error(misnamed(f"{reading.label or 'y'}_{split}"))
        if reading.client and owners is None and split == "train":
            raise InputError(misnamed(f"{reading.client}_train"))
        return Raw(Rows(inputs, labels, owners), named=True)

    spare = list(filter(has, ("val", "valid", "validation")))
    if not has("test"):
        raw = read("train")
    elif has("train") or not keys.keys().isdisjoint(INPUTS):
        held_out = {f"x_{split}": partial(read, split) for split in ("test", *spare)}
        raw = first_labelled(read("train"), held_out, reading)
    else:
        raw = read("test")
    return raw.noting(*note("Not used", (key for key in arrays if key not in used)))


def _array(arrays: Mapping[str, Any], key: str, place: str) -> Array:
    try:
        array = np.atleast_1d(np.asarray(arrays[key]))
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"'{key}' of {place} is no plain array: {error}. Save numbers or text of one shape, "
            "for example with .astype(float) or .astype(str)."
        ) from error
    return array.astype(TEXT) if array.dtype.kind in "SU" else array
