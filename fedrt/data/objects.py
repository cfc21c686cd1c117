"""Reads a dataset that comes from Python: a torch Dataset, arrays, a pair, or their factory."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedrt.base.errors import InputError
from fedrt.base.limits import memory_bytes
from fedrt.base.references import describe, resolve, spell
from fedrt.base.streams import seeded
from fedrt.data.dataset import Dataset
from fedrt.data.formats.images import as_seen
from fedrt.data.formats.npz import from_mapping
from fedrt.data.raw import TEXT, Array, Raw, Rows, is_text
from fedrt.data.reading import Reading

MAX_STREAMED = 10_000_000
_FORMS = (
    "Give a torch Dataset of (input, label) or (input, label, client), a (train, test) pair of "
    "them, a mapping of x_train, y_train, x_test and y_test, or a function that returns one."
)


def read_object(reading: Reading, seed: int) -> Raw | Dataset:
    found, place = resolve(reading.name), spell(reading.name)
    try:
        with seeded(seed, "data"):
            if isinstance(found, type) or (callable(found) and not hasattr(found, "__getitem__")):
                found = found(reading.path) if reading.path else found()
            elif reading.path:
                raise InputError(f"{place} is no function, so it cannot be given data.path.")
            return found if isinstance(found, Dataset) else _read(found, reading, place)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the dataset {place}: {describe(error)}") from error


def _read(found: Any, reading: Reading, place: str) -> Raw:
    if isinstance(found, Mapping) and {"train", "test"} >= set(found) >= {"train"}:
        found = [found[split] for split in ("train", "test") if split in found]
        found = found if len(found) == 2 else found[0]
    if isinstance(found, Mapping):
        arrays = {k: _plain(v) if torch.is_tensor(v) else v for k, v in found.items()}
        return from_mapping(arrays, reading, place)
    is_pair = isinstance(found, tuple | list) and len(found) == 2 and not _are_arrays(found)
    parts = [_rows(part, place) for part in (found if is_pair else [found])]
    inputs: list[Any] = [part.inputs for part in parts]
    # PyTorch's convention holds: floats are ready for the model, and long integers are tokens.
    tokens = inputs[0].dtype.kind == "i" and inputs[0].ndim <= 2
    vocabulary = max(int(array.max(initial=0)) for array in inputs) + 1 if tokens else None
    return Raw(
        parts[0],
        parts[1] if is_pair else None,
        vocabulary=vocabulary,
        ready=inputs[0].dtype.kind == "f",
        notes=("The dataset's integer inputs are token ids.",) if tokens else (),
    )


def _are_arrays(found: Any) -> bool:
    is_group = isinstance(found, tuple | list) and len(found) in (2, 3)
    return is_group and isinstance(found[0], np.ndarray | torch.Tensor)


def _plain(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return np.asarray(value.float() if value.dtype == torch.bfloat16 else value)
    if isinstance(value, Image):
        value = as_seen(value.convert("RGBA") if value.mode in ("1", "LA") else value)
    array = np.asarray(value)
    return array.astype(TEXT) if is_text(array) else array


def _rows(part: Any, place: str) -> Rows:
    part = part.dataset if isinstance(part, DataLoader) else part
    part = part.tensors if type(part) is TensorDataset else part
    if _are_arrays(part):
        return Rows(*map(_plain, part))
    examples: Iterable[Any]
    if isinstance(part, IterableDataset):
        examples = part
    elif hasattr(part, "__len__") and hasattr(part, "__getitem__"):
        examples = (part[index] for index in range(len(part)))
    else:
        raise InputError(f"{place} is a {type(part).__name__}, not a dataset. {_FORMS}")
    return Rows(*_gather(examples, place))


def _gather(examples: Iterable[Any], place: str) -> list[Array]:
    room = memory_bytes() // 3
    blocks: list[list[Array]] = []
    shapes = None
    numbered = enumerate(examples)
    while batch := list(itertools.islice(((i, _fields(e, i, place)) for i, e in numbered), 256)):
        for index, fields in batch:
            found = [field.shape for field in fields]
            if found != (shapes := shapes or found):
                raise InputError(
                    f"Example {index} of {place} has shapes {found}, but the first has {shapes}. "
                    "Resize or pad the examples to one shape."
                )
        blocks.append([np.stack(column) for column in zip(*(f for _, f in batch), strict=True)])
        room -= sum(column.nbytes for column in blocks[-1])
        if room < 0 or batch[-1][0] >= MAX_STREAMED:
            raise InputError(
                f"{place} gives more than {MAX_STREAMED:,} examples, or more than fit in a third "
                "of the memory that this job may use. Give a subset, or save it as a file."
            )
    if not blocks:
        raise InputError(f"{place} has no examples. {_FORMS}")
    return [np.concatenate(column) for column in zip(*blocks, strict=True)]


def _fields(example: Any, index: int, place: str) -> list[Array]:
    if isinstance(example, tuple | list) and len(example) in (2, 3):
        # Copied, because a dataset may fill the same buffer for every example.
        return [_plain(field).copy() for field in example]
    raise InputError(f"Example {index} of {place} is a {type(example).__name__}. {_FORMS}")
