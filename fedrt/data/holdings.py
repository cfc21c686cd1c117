"""Sorts what the user gives into splits and clients: datasets, loaders, arrays, or their maker."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedrt.base.errors import InputError
from fedrt.data.fields import plain
from fedrt.data.raw import Array
from fedrt.data.spelling import listed

HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
"""In the order in which they serve as the test set."""
_CLIENT_NAMES = ("client", "client_id", "cid", "partition", "partition_id", "node_id")
_COUNT_NAME = re.compile(r"(client|partition|part|site|node|shard)s|^(n|total)$")
_PATH_WORDS = ("path", "root", "dir", "folder", "file")
_FEW = 20
FORMS = (
    "Give a torch Dataset or DataLoader, a DataFrame, a Hugging Face Dataset, a (train, test) "
    "pair or a list of clients' of those, a mapping of x and y, or a function that returns one."
)
_BY_NAME = 'Give clients by name, as {"a": first, "b": (train, test)}'


@dataclass(frozen=True)
class Part:
    """One dataset, which is a split or a client's share of it."""

    examples: Any
    collate: Callable[[list[Any]], Any] | None = None
    owner: str | None = None

    @property
    def size(self) -> int:
        """0 for a stream. Arrays of unequal length are refused later, with their names."""
        found = self.examples
        if isinstance(found, IterableDataset):
            return 0
        return len(found.arrays[0] if isinstance(found, Arrays) else found)


@dataclass(frozen=True)
class Holdings:
    train: list[Part]
    test: list[Part] = field(default_factory=list)
    candidates: dict[str, list[Part]] = field(default_factory=dict)
    """Named splits, of which the first that has labels is the test set."""
    notes: tuple[str, ...] = ()


class Arrays:
    """A dataset whose fields each lie in an array."""

    def __init__(self, arrays: Sequence[Any] | Mapping[str, Any]) -> None:
        self.names = list(arrays) if isinstance(arrays, Mapping) else None
        self.arrays = list(arrays.values() if isinstance(arrays, Mapping) else map(plain, arrays))

    def __len__(self) -> int:
        if len(sizes := {len(own) for own in self.arrays}) > 1:
            raise ValueError(f"its arrays have {sorted(sizes)} rows. Give each one an example")
        return sizes.pop()

    def __getitem__(self, index: int) -> Any:
        row = tuple(own[index] for own in self.arrays)
        return dict(zip(self.names, row, strict=True)) if self.names else row


def is_from(value: Any, library: str, *names: str) -> bool:
    """Whoever holds such an object has imported its library."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in names)


def made(found: Any, path: str | None, clients: int | None, place: str) -> Any:
    """What a function or a class returns; for a function of a client, each one's by number."""
    if not (isinstance(found, type) or (callable(found) and not hasattr(found, "__getitem__"))):
        if path:
            raise InputError(f"{place} is no function, so it cannot be given data.path.")
        return found
    parameters = inspect.signature(found).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    first = "".join(needed[:1]).lower()
    # What functools.partial has fixed can only be given by name.
    placed = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if placed and placed[0].name in _CLIENT_NAMES and isinstance(placed[0].default, int):
        raise InputError(
            f"{place} has a default for '{placed[0].name}', so it may be meant for one client or "
            "for each. Remove the default, or fix it with functools.partial."
        )
    if any(word in first for word in _PATH_WORDS) and not path:
        raise InputError(f"{place} needs '{needed[0]}'. Set data.path, which it is given.")
    if path and first in _CLIENT_NAMES:
        raise InputError(
            f"{place} takes a client's number, so it cannot be given data.path. Remove that."
        )
    if path or not needed:
        return found(path) if path else found()
    second = needed[1:2] or [p.name for p in placed[1:2]]
    count = {name: clients for name in second if _COUNT_NAME.search(name.lower())}
    if clients is None or set(needed[1:]) - count.keys():
        raise InputError(
            f"{place} needs {', '.join(needed)}. Set clients=N to call it with each client's "
            "number, and with N if it also takes num_partitions; or set data.path to call it with "
            "that. Fix any other argument with functools.partial."
        )
    return {client: found(client, **count) for client in range(clients)}


def holds_datasets(mapping: Mapping[Any, Any]) -> bool:
    """Else its values are arrays."""
    is_split = "train" in mapping and {"train", *HELD_OUT} >= set(mapping)
    if "x_train" in mapping or {"x", "y"} <= set(mapping):
        return False
    return is_split or all(
        isinstance(own, Mapping) or _is_holding(own) or _are_arrays(own) for own in mapping.values()
    )


def sort(found: Any, collates: bool, count: int | None, place: str) -> Holdings:
    """`count` is the number of clients, if the run names one."""
    if isinstance(found, Mapping) and "train" in found:
        splits = {name: _split(found[name], place) for name in HELD_OUT if name in found}
        spare = [str(name) for name in found if name not in ("train", *HELD_OUT)]
        notes = (f"Not used: {', '.join(spare)}.",) if spare else ()
        return Holdings(_split(found["train"], place), [], splits, notes)
    is_two = isinstance(found, tuple | list) and len(found) == 2 and not _are_arrays(found)
    if is_two and not all(_is_pair(own) and isinstance(own, tuple) for own in found):
        train, test = (_split(own, place) for own in found)
        are_pairs = all(isinstance(o, list) and _is_pair(o) and _is_dataset(o[0]) for o in found)
        if are_pairs or (isinstance(found, list) and count == 2 and _are_peers(train, test)):
            raise InputError(
                f"{place} could be two splits or two clients. {_BY_NAME}, or splits as "
                '{"train": ..., "test": ...}.'
            )
        note = f"A list of two datasets is read as (train, test). {_BY_NAME}."
        return Holdings(train, test, notes=(note,) if isinstance(found, list) else ())
    clients = _clients(found, place)
    if clients is None and not collates and _are_tables(found, count):
        clients = {str(number): own for number, own in enumerate(found)}
    if clients is None:
        return Holdings([_part(found, place)])
    train, test, tested = list[Part](), list[Part](), list[Any]()
    for name, own in clients.items():
        if isinstance(own, Mapping) and "train" in own:
            held = [own[split] for split in HELD_OUT if split in own]
            own = (own["train"], held[0]) if held else own["train"]
        first, *second = own if _is_pair(own) else [own]
        at = f"client {name} of {place}"
        if _is_holding(first) and not _is_dataset(first):
            raise InputError(
                f"There are {len(first)} datasets for {at}. Give one, or a (train, test) pair. "
                "partition.validation sets validation rows aside."
            )
        train.append(replace(_part(first, at), owner=name))
        test += [replace(_part(other, at), owner=name) for other in second]
        tested += second
    if len(tested) > 1 and all(_source(own) is _source(tested[0]) for own in tested):
        test = [replace(test[0], owner=None)]
    return Holdings(train, test, notes=(f"The data holds the datasets of {len(train):,} clients.",))


def _split(found: Any, place: str) -> list[Part]:
    if (clients := _clients(found, place)) is None:
        return [_part(found, place)]
    return [replace(_part(own, f"client {n} of {place}"), owner=n) for n, own in clients.items()]


def _clients(found: Any, place: str) -> dict[str, Any] | None:
    if isinstance(found, Mapping) and holds_datasets(found):
        names = [str(name).lower() for name in found]
        are_splits = all(re.search(word, " ".join(names)) for word in ("train", "test|val|dev"))
        if are_splits or not set(HELD_OUT).isdisjoint(names):
            raise InputError(
                f"{place} has {listed(list(found), 5)}, which could be splits or clients. Give "
                'splits as {"train": ..., "test": ...}, where either may hold clients.'
            )
        return {str(name): own for name, own in found.items()}
    if not (isinstance(found, tuple | list) and found and _is_holding(found[0])):
        return None
    if isinstance(found, tuple) and len(found) == 3:
        raise InputError(
            f"{place} is a tuple of three, which could be splits or clients. Give splits as "
            '{"train": ..., "validation": ..., "test": ...}, and clients as a list.'
        )
    return {str(number): own for number, own in enumerate(found)}


def _are_peers(train: list[Part], test: list[Part]) -> bool:
    """Whether the second is too large to be an obvious test set."""
    return len(train) == len(test) == 1 and 2 * test[0].size > train[0].size


def _are_arrays(found: Any) -> bool:
    is_group = isinstance(found, tuple | list) and len(found) > 1
    is_group = is_group and (isinstance(found, tuple) or len(found) < 4)
    return is_group and isinstance(found[0], np.ndarray | torch.Tensor)


def _is_table(found: Any) -> bool:
    """Whether it could be (inputs, labels) with a row of each for every example."""
    return _are_arrays(found) and found[0].ndim > 1 and found[0].shape[:1] == np.shape(found[1])[:1]


def _are_tables(found: Any, clients: int | None) -> bool:
    """Pairs of arrays are examples, unless they differ in length or are too few to be."""
    if not isinstance(found, list):
        return False
    pairs: list[Any] = [(o.get("x"), o.get("y")) if isinstance(o, Mapping) else o for o in found]
    if not (pairs and all(map(_is_table, pairs))):
        return False
    sizes = {len(own[0]) for own in pairs}
    are_few = len(found) < min(*sizes, _FEW) and np.ndim(pairs[0][1]) == 1
    return len(sizes) > 1 or are_few or len(found) == clients


def _is_pair(found: Any) -> bool:
    if not isinstance(found, tuple | list) or len(found) != 2:
        return False
    return all(_is_dataset(own) or _is_table(own) for own in found)


def _is_dataset(found: Any) -> bool:
    if isinstance(found, list):
        return all(isinstance(own, tuple | list | Mapping) for own in found[:1] + found[-1:]) and (
            not found or not _is_numbers(found[0])
        )
    if isinstance(found, tuple | Mapping | str | bytes | np.ndarray | torch.Tensor | Image):
        return False
    indexed = hasattr(found, "__len__") and hasattr(found, "__getitem__")
    is_array = hasattr(type(found), "dtype")
    return (indexed and not is_array) or isinstance(found, DataLoader | IterableDataset)


def _is_numbers(found: Any) -> bool:
    """A row of an input that is written as nested lists."""
    return isinstance(found, list) and all(np.isscalar(x) or _is_numbers(x) for x in found[:2])


def _is_holding(found: Any) -> bool:
    """A dataset, a (train, test) pair, named splits, or a list of any of those."""
    if isinstance(found, Mapping):
        return "train" in found
    is_nested = isinstance(found, tuple | list) and bool(found) and _is_dataset(found[0])
    is_pair = isinstance(found, tuple) and len(found) == 2 and all(map(_is_table, found))
    return _is_dataset(found) or is_pair or (is_nested and _is_dataset(found[-1]))


def _source(found: Any) -> Any:
    whole = isinstance(found, DataLoader) and isinstance(found.sampler, data.SequentialSampler)
    return found.dataset if whole else found


def _part(found: Any, place: str) -> Part:
    collate = None
    if isinstance(found, DataLoader):
        collate = None if found.collate_fn is data.default_collate else found.collate_fn
        found = _sampled(found, place)
    found = found.tensors if type(found) is TensorDataset else found
    if _are_arrays(found) or isinstance(found, Mapping):
        return Part(Arrays(found), collate)
    if is_from(found, "pandas", "Series"):
        raise InputError(
            f"{place} holds a Series, which is no dataset. Put the labels in their table, as "
            "frame.assign(label=series) does."
        )
    indexed = hasattr(found, "__len__") and hasattr(found, "__getitem__")
    if not (indexed or isinstance(found, IterableDataset)):
        raise InputError(f"{place} is a {type(found).__name__}, not a dataset. {FORMS}")
    return Part(found, collate)


def _sampled(loader: DataLoader[Any], place: str) -> Any:
    """The rows that a loader reads. The run's own options batch and shuffle them."""
    dataset: Any = loader.dataset
    batches: Any = loader.batch_sampler
    if batches is None:
        raise InputError(
            f"The DataLoader of {place} has batch_size=None, so its items may be batches. "
            "Give a dataset of single examples."
        )
    if isinstance(dataset, IterableDataset):
        return dataset
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    rows = _rows_of(sampler) if type(batches) is data.BatchSampler else None
    if rows is None or len(np.unique(rows)) < len(rows):
        raise InputError(
            f"The DataLoader of {place} samples by a {type(sampler).__name__} that is not known "
            "to take fixed rows once an epoch, as a client does. Give Subset(dataset, rows), "
            "or a SubsetRandomSampler. To balance classes, weigh the loss."
        )
    is_whole = np.array_equal(rows, np.arange(len(dataset)))
    return dataset if is_whole else Subset(dataset, rows.tolist())


def _rows_of(sampler: Any) -> Array | None:
    """Only these very types, since a subclass may draw otherwise."""
    rows: Iterable[Any]
    if type(sampler) is data.SubsetRandomSampler:
        rows = sampler.indices
    elif type(sampler) is data.RandomSampler:
        rows = range(len(sampler.data_source))  # type: ignore[arg-type, unused-ignore]
        if sampler.replacement or sampler.num_samples != len(rows):
            return None
    elif type(sampler) in (data.SequentialSampler, list, tuple, range, np.ndarray, torch.Tensor):
        rows = sampler
    else:
        return None
    return np.fromiter(map(int, rows), np.int64)
