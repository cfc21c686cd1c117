"""Reads data that comes from Python. It is stored if it can be, or else read on demand."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from fedrt.base.errors import InputError
from fedrt.base.inputs import each_input
from fedrt.base.limits import memory_bytes
from fedrt.base.references import describe, resolve, spell
from fedrt.base.streams import seeded
from fedrt.data import census, fields, frames, holdings, merging
from fedrt.data.dataset import Dataset
from fedrt.data.fields import Fields, Forward, at, plain
from fedrt.data.formats import groups, npz
from fedrt.data.generators import Generators
from fedrt.data.holdings import FORMS, Arrays, Holdings, Part
from fedrt.data.raw import Array, Raw, Rows, is_text, owned_by
from fedrt.data.reader import Reader, require_shapes
from fedrt.data.unlabelled import first_labelled

if TYPE_CHECKING:
    from fedrt.data.source import Source

MAX_STREAMED = 10_000_000


def read_object(
    source: "Source", seed: int, clients: int | None, forward: Callable[[], Any] | None
) -> Raw | Dataset:
    """`forward` finds the model's. Without it, the model takes one input."""
    found, place = resolve(source.name), spell(source.name)
    collate = None if source.collate_fn is None else resolve(source.collate_fn)
    if not (collate is None or callable(collate)):
        raise InputError("data.collate_fn is no function. Give one, or name it as file.py:name.")
    takes = cache(lambda: Forward.of(forward()) if forward else Forward())
    opening = _Opening(source.model_copy(update={"name": place}), takes, collate, clients, place)
    try:
        with seeded(seed, "data"):
            return opening.read(holdings.made(found, source.path, clients, place))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the dataset {place}: {describe(error)}") from error


@dataclass(frozen=True)
class _Opening:
    source: "Source"
    forward: Callable[[], Forward]
    collate: Any
    clients: int | None
    place: str
    varying: int | None = None
    """A training example that is known to change from read to read."""

    def read(self, found: Any) -> Raw | Dataset:
        if isinstance(found, Dataset):
            self._require_stored("a prepared dataset")
            return found
        if isinstance(found, Mapping) and not (found and holdings.holds_datasets(found)):
            if not self._names_inputs(found):
                self._require_stored("a mapping of arrays")
                arrays = {k: plain(v) if torch.is_tensor(v) else v for k, v in found.items()}
                return npz.from_mapping(arrays, self.source, self.place)
            held = Holdings([Part(Arrays(found))])
        else:
            held = holdings.sort(found, self.collate is not None, self.clients, self.place)
        notes = list(held.notes)
        train, test = self._filled(held.train), self._filled(held.test)
        candidates = {name: self._filled(own) for name, own in held.candidates.items()}
        if any(part.collate for own in (train, test, *candidates.values()) for part in own):
            train, test = _collating(train), _collating(test)
            candidates = {name: _collating(own) for name, own in candidates.items()}
        read = self._plan(train, test or next(iter(candidates.values()), []), notes)
        generators = Generators(*train)
        before = generators.next_numbers()
        raw = frames.with_label_names(read(train), train[0], self.source)
        if read == self._once and self.source.lazy is None and before != generators.next_numbers():
            if any(map(_is_stream, (*train, *test))):
                notes.append("An IterableDataset is read once, so its draws are kept.")
            elif (
                self.varying is None and (index := self._reader(train).first_varying()) is not None
            ):
                return replace(self, varying=index).read(found)
        if not self.source.client:
            empty = tuple(str(part.owner) for part in held.train if _is_empty(part))
            raw = replace(raw, empty_clients=empty)
        if test:
            raw = merging.paired(raw, read(test))
        named = {f"The split '{n}'": partial(read, own) for n, own in candidates.items()}
        return census.alike(first_labelled(raw, named, self.source)).noting(*notes)

    def _require_stored(self, what: str) -> None:
        if self.source.lazy or self.collate:
            option = "lazy" if self.source.lazy else "collate_fn"
            raise InputError(f"data.{option} does not apply to {what}. Remove it.")

    def _names_inputs(self, arrays: Mapping[str, Any]) -> bool:
        """As a tokenizer's output does."""
        labels = {*self.source.labels, *fields.LABELS}
        if labels.isdisjoint(arrays):
            return False
        taken = set(self.forward().names).intersection(arrays) - labels
        return len(taken) > 1 or bool(taken - {*npz.INPUTS})

    def _filled(self, parts: list[Part]) -> list[Part]:
        """Without the empty ones, and with the run's collator."""
        kept = [part for part in parts if not _is_empty(part)]
        if parts and not kept:
            raise InputError(f"{self.place} has no examples in one of its splits. {FORMS}")
        return [replace(part, collate=self.collate or part.collate) for part in kept]

    def _plan(
        self, train: list[Part], test: list[Part], notes: list[str]
    ) -> Callable[[list[Part]], Raw]:
        """How to read a split. All are read in one way, which the training examples decide."""
        first, asked = train[0], self.source.lazy
        if frames.is_table(first) and (
            frames.is_frame(first) or not frames.names_columns(first, self.forward())
        ):
            self._require_stored("a table")
            return self._table
        if any(map(_is_stream, (*train, *test))):
            if asked:
                raise InputError(
                    f"data.lazy needs examples by index, and {self.place} is an IterableDataset. "
                    "Give a Dataset with __getitem__ and __len__, or remove data.lazy."
                )
            return self._once
        in_memory = all(isinstance(part.examples, Arrays) for part in (*train, *test))
        if asked is False or (in_memory and not asked):
            return self._once
        reader = self._reader(train)
        inputs, labels, _ = reader.batch([0])
        count = sum(part.size for part in (*train, *test))
        size = count * sum(own.nbytes for own in (*each_input(inputs), labels))
        random, large = reader.is_random(), size > memory_bytes() // 3 or count > MAX_STREAMED
        if not (asked or random or large):
            return self._once
        if is_text(each_input(inputs)[0]):
            self._require_stored("sentences")
            notes += ["Sentences are stored, so their random changes are drawn once."] * random
            return self._once
        why = "as data.lazy asks" if asked else "since it is too large to store"
        if random:
            why = "so that its random transforms are drawn afresh. data.lazy=false keeps one draw"
        notes.append(f"The dataset is read batch by batch, {why}.")
        return lambda parts: self._on_demand(parts, scans=False, is_test=parts is not train)

    def _table(self, parts: list[Part]) -> Raw:
        places = [f"client {p.owner} of {self.place}" if p.owner else self.place for p in parts]
        placed = zip(parts, places, strict=True)
        raws = [self._owned(frames.read(part, self.source, at), [part]) for part, at in placed]
        return groups.pooled(raws, places, self.source)

    def _owned(self, raw: Raw, parts: list[Part]) -> Raw:
        if parts[0].owner is None or self.source.client:
            return raw
        sizes = [len(raw.train)] if len(parts) == 1 else [part.size for part in parts]
        owners = [owned_by(str(part.owner), n) for part, n in zip(parts, sizes, strict=True)]
        return replace(raw, train=replace(raw.train, owners=np.concatenate(owners)))

    def _reader(self, parts: list[Part]) -> Reader:
        reader = Reader(parts, self.source.lazy is not False, self.place, self.varying)
        reader.settle(self.forward, self.source)
        return reader

    def _once(self, parts: list[Part]) -> Raw:
        """Every example is read. A single input is then stored, and others are left in place."""
        streams = [_examples(part) for part in parts]
        if (first := next(streams[0], None)) is None:
            raise InputError(f"{self.place} has no examples. {FORMS}")
        streams[0] = itertools.chain([first], streams[0])
        found = None
        if not parts[0].collate:
            takes = self.forward() if fields.needs_forward(first) else Forward()
            found = fields.find(first, takes, self.source, self.place)
        if found and found.single:
            stored = zip(parts, streams, strict=True)
            raws = [self._owned(self._stored(p, own, found), [p]) for p, own in stored]
            return merging.merge(raws, [f"client {p.owner} of {self.place}" for p in parts])
        kept = [
            replace(part, examples=self._listed(own)) if _is_stream(part) else part
            for part, own in zip(parts, streams, strict=True)
        ]
        return self._on_demand(kept, scans=True)

    def _stored(self, part: Part, examples: Iterator[Any], found: Fields) -> Raw:
        paths = [*found.inputs, found.label, *filter(None, [found.client])]
        if isinstance(part.examples, Arrays) and not part.examples.names:
            arrays = [at(part.examples.arrays, path) for path in paths]
        else:
            # Copied, because a dataset may fill the same buffer for every example.
            rows = ([plain(at(own, path)).copy() for path in paths] for own in examples)
            arrays = self._gather(rows)
        return _as_found(Rows(*arrays), census.vocabulary_of(arrays[0]), found)

    def _gather(self, rows: Iterable[list[Array]]) -> list[Array]:
        blocks: list[list[Array]] = []
        shapes, numbered = None, enumerate(self._limited(rows))
        while batch := list(itertools.islice(numbered, 256)):
            for index, row in batch:
                shapes = shapes or [own.shape for own in row]
                require_shapes(row, shapes, index, self.place)
            blocks.append([np.stack(column) for column in zip(*(r for _, r in batch), strict=True)])
        if not blocks:
            raise InputError(f"{self.place} has no examples. {FORMS}")
        return [np.concatenate(column) for column in zip(*blocks, strict=True)]

    def _listed(self, examples: Iterator[Any]) -> list[Any]:
        return list(self._limited(map(_copied, examples)))

    def _limited(self, examples: Iterable[Any]) -> Iterator[Any]:
        room = memory_bytes() // 3
        for count, example in enumerate(examples):
            values = example.values() if isinstance(example, Mapping) else example
            room -= sum(getattr(own, "nbytes", 0) for own in values)
            if room < 0 or count >= MAX_STREAMED:
                raise InputError(
                    f"{self.place} gives more than {MAX_STREAMED:,} examples, or more than fit in "
                    "a third of the memory that this job may use. Give a subset, or a Dataset with "
                    "__getitem__ and __len__ and data.lazy=true."
                )
            yield example

    def _on_demand(self, parts: list[Part], scans: bool, is_test: bool = False) -> Raw:
        reader = self._reader(parts)
        random = not scans and reader.is_random()
        notes = []
        if not (repeats := not random or reader.repeats()):
            notes.append(
                "The dataset draws from a generator that cannot be reached and seeded, so this run "
                "cannot be repeated. Let it draw from torch's, NumPy's or Python's global one."
            )
        if random and is_test:
            notes.append("The test set has random transforms. It is scored on one fixed draw.")
        counted = census.Census(reader, random, repeats, self.source.vocabulary)
        raw = _as_found(counted.rows(scans), counted.vocabulary, reader.fields)
        return self._owned(raw, parts).noting(*notes)


def _as_found(rows: Rows, vocabulary: int | None, found: Fields) -> Raw:
    """By PyTorch's convention, floats are ready for the model."""
    inputs: Any = rows.inputs
    if rows.owners is not None and rows.owners.dtype.kind == "f" and (rows.owners % 1).any():
        raise InputError(
            "The field after each example's label is its client, but here it holds fractions. "
            "Remove it, or give several inputs as ((input, input), label)."
        )
    notes = ("The dataset's integer inputs are token ids.",) if vocabulary and found.single else ()
    return Raw(
        rows,
        vocabulary=vocabulary,
        named=isinstance(found.inputs[0][-1], str),
        ready=inputs.dtype.kind == "f",
        notes=(*notes, *found.notes),
    )


def _collating(parts: list[Part]) -> list[Part]:
    return [replace(part, collate=part.collate or default_collate) for part in parts]


def _is_stream(part: Part) -> bool:
    return isinstance(part.examples, IterableDataset)


def _is_empty(part: Part) -> bool:
    return not (part.size or _is_stream(part))


def _examples(part: Part) -> Iterator[Any]:
    found = part.examples
    return iter(found) if _is_stream(part) else (found[index] for index in range(part.size))


def _copied(value: Any) -> Any:
    """A deep copy of a tensor's row would take the whole tensor."""
    if isinstance(value, Mapping):
        return {key: _copied(own) for key, own in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
