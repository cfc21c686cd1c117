"""Makes batches from a split's datasets, with their random transforms drawn by key."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from fedrt.base.errors import InputError
from fedrt.base.inputs import each_input
from fedrt.base.references import describe
from fedrt.data import fields
from fedrt.data.belongings import reopen_when_forked
from fedrt.data.fields import Fields, Forward, at, plain
from fedrt.data.generators import Generators
from fedrt.data.holdings import Part
from fedrt.data.lazy import USUAL, Draw
from fedrt.data.raw import Array
from fedrt.data.reading import Reading

PROBED = 32
# An example is read again so often, to see whether it changes; more often if it draws numbers.
_REREADS, _REREADS_IF_DRAWING = 2, 16


class Batch(NamedTuple):
    inputs: Any
    labels: Array
    owners: Array | None

    def same_as(self, other: "Batch") -> bool:
        ours, theirs = ([*each_input(own.inputs), own.labels] for own in (self, other))
        return all(map(_same, ours, theirs))


class Reader:
    """Its indices run through the parts, one after another."""

    fields: Fields
    """Those of a batch if the examples are collated, or else of an example."""

    def __init__(
        self, parts: Sequence[Part], fresh: bool, place: str, varying: int | None = None
    ) -> None:
        """Unless `fresh`, every read of an example gives one draw. `varying` is probed as well."""
        self.parts, self.fresh, self.place = parts, fresh, place
        self.ends = list(itertools.accumulate(len(part.examples) for part in parts))
        self.collate = parts[0].collate
        self._own = [Generators(part.examples) for part in parts]
        self._collating, self._all = Generators(self.collate), Generators(*parts)
        self._client: fields.Path | None = None
        self._collated_keys: list[str] | None = None
        spread = np.linspace(0, len(self) - 1, PROBED).astype(np.int64)
        self.probed: list[int] = np.unique([*spread, min(varying or 0, len(self) - 1)]).tolist()
        reopen_when_forked(self)

    def __len__(self) -> int:
        return self.ends[-1]

    @property
    def names_clients(self) -> bool:
        return self._client is not None

    def settle(self, forward: Callable[[], Forward], reading: Reading) -> None:
        """Finds the fields, and refuses collators that cannot be followed."""
        with self.reading():
            examples = [self._example(index, USUAL) for index in self.probed]
            if not self.collate:
                takes = forward() if fields.needs_forward(examples[0]) else Forward()
                self.fields = fields.find(examples[0], takes, reading, self.place)
                self._client = self.fields.client
                return
            self._settle_collated(examples, forward(), reading)
            self._check_collators(examples)

    def batch(self, indices: Sequence[int], draws: Sequence[Draw] = ()) -> Batch:
        keys = list(zip(indices, draws or [USUAL] * len(indices), strict=True))
        with self.reading():
            # A short batch is padded with its last example, which need not be read again.
            examples = (self._example(*key) for key in dict.fromkeys(keys))
            if not self.collate:
                return self._stacked(examples, keys)
            found = dict(zip(dict.fromkeys(keys), examples, strict=True))
            return self._collated([found[key] for key in keys], *keys[0])

    def fetch(self, indices: Sequence[int], draws: Sequence[Draw]) -> tuple[Any, Array]:
        return self.batch(indices, draws if self.fresh else ())[:2]

    def collate_inputs(self, examples: list[Any]) -> Any:
        """Of examples from elsewhere, which may lack a label."""
        assert self.collate
        with self._all.borrowed():
            return self._inputs_of(self._call(self.collate, examples, 0, USUAL))

    def is_random(self) -> bool:
        """A transform that seldom fires still draws a number each time, and is then tried more."""
        for index in sorted({*self.probed, *self.ends[:-1][:1000]}):
            first = self.batch([index])
            tries = _REREADS_IF_DRAWING if self._draws(index) else _REREADS
            if not all(first.same_as(self.batch([index], [draw])) for draw in range(tries)):
                return True
        return False

    def first_varying(self) -> int | None:
        """Looks through all examples, as only a rare class may be augmented."""
        if all(map(self._draws, self.probed)):
            return None  # Those stand for the rest, as where each example seeds its own draws.
        drawing = filter(self._draws, range(len(self)))
        pairs = ((index, self.batch([index]), self.batch([index], [0])) for index in drawing)
        return next((index for index, first, second in pairs if not first.same_as(second)), None)

    def repeats(self) -> bool:
        """Whether it draws only from generators that are within reach."""
        pairs = ((self.batch([i]), self.batch([i])) for i in self.probed * _REREADS)
        return all(first.same_as(second) for first, second in pairs)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with self._all.borrowed():
                yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot read the dataset {self.place}: {describe(error)}") from error

    def _locate(self, index: int) -> tuple[int, int]:
        part = bisect.bisect_right(self.ends, index)
        return part, index - (self.ends[part - 1] if part else 0)

    def _example(self, index: int, draw: Draw) -> Any:
        part, row = self._locate(index)
        self._own[part].seed("example", draw, index)
        return self.parts[part].examples[row]

    def _draws(self, index: int) -> bool:
        part, row = self._locate(index)
        with self.reading():
            before = self._own[part].next_numbers()
            self.parts[part].examples[row]
            return before != self._own[part].next_numbers()

    def _stacked(self, examples: Iterator[Any], keys: list[tuple[int, Draw]]) -> Batch:
        """Inputs go straight to their places, so that a batch is in memory once."""
        places: dict[tuple[int, Draw], list[int]] = {}
        for place, key in enumerate(keys):
            places.setdefault(key, []).append(place)
        count = len(self.fields.inputs)
        paths = [*self.fields.inputs, self.fields.label, *filter(None, [self._client])]
        columns: list[Array] = []
        for (key, own), example in zip(places.items(), examples, strict=True):
            values = [at(example, path) for path in paths]
            if not self.fields.single:
                values[:count] = map(_as_input, values[:count])
            found = list(map(plain, values))
            columns = columns or [np.empty((len(keys), *x.shape), x.dtype) for x in found]
            require_shapes(found, [column.shape[1:] for column in columns], key[0], self.place)
            for number, value in enumerate(found):
                if value.dtype != (column := columns[number]).dtype:
                    columns[number] = column.astype(np.result_type(column, value))
                columns[number][own] = value
        owners = columns[-1] if self._client else None
        return Batch(self.fields.arranged(columns[:count]), columns[count], owners)

    def _collated(self, examples: list[Any], index: int, draw: Draw, collate: Any = None) -> Batch:
        collate, owners = collate or self.collate, None
        if self._client:
            owners = np.stack([plain(at(own, self._client)) for own in examples])
        batch = self._call(collate, examples, index, draw)
        labels = plain(at(batch, self.fields.label))
        if labels.shape[:1] != (len(examples),):
            raise InputError(
                f"The collate_fn of {self.place} turns {len(examples)} examples into labels of "
                f"shape {list(labels.shape)}. Make it give a row for each example, batch first."
            )
        return Batch(self._inputs_of(batch), labels, owners)

    def _call(self, collate: Any, examples: list[Any], index: int, draw: Draw) -> Any:
        self._collating.seed("batch", draw, index)
        return collate(list(map(self._for_collator, examples)))

    def _inputs_of(self, batch: Any) -> Any:
        return self.fields.arranged([plain(at(batch, path)) for path in self.fields.inputs])

    def _for_collator(self, example: Any) -> Any:
        """A copy, since collators remove keys."""
        if not isinstance(example, Mapping):
            return example
        return {key: example[key] for key in self._collated_keys or example if key in example}

    def _settle_collated(self, examples: list[Any], forward: Forward, reading: Reading) -> None:
        assert self.collate
        first, batch, notes = examples[0], None, list[str]()
        if isinstance(first, Mapping):
            client = fields.client_key(first, reading, self.place)
            self._client = (client,) if client else None
            self._collated_keys = [key for key in first if key not in (reading.ignore or ())]
            with suppress(Exception):
                batch = self.collate(list(map(self._for_collator, examples)))
            wanted = (*forward.names, *fields.LABELS, reading.sole_label, *(reading.features or ()))
            # Hugging Face's collators fail on a column of text, which its Trainer takes away.
            if batch is None and not set(forward.names).isdisjoint(first):
                spare = [key for key in self._collated_keys if key not in (*wanted, client)]
                notes += fields.left_out(spare)
                self._collated_keys = [key for key in self._collated_keys if key in wanted]
        if batch is None:
            batch = self.collate(list(map(self._for_collator, examples)))
        found = fields.find(batch, forward, reading, self.place, batched=True)
        if isinstance(first, tuple | list):
            found = _by_evidence(found, batch, examples, self.place)
            self._client = found.client
        self.fields = replace(found, notes=(*notes, *found.notes))

    def _check_collators(self, examples: list[Any]) -> None:
        usual = self._collated(examples, 0, USUAL)
        for part in {id(part.collate): part for part in self.parts[1:]}.values():
            if not usual.same_as(self._collated(examples, 0, USUAL, part.collate)):
                raise InputError(
                    f"The clients of {self.place} collate their examples differently. Set one "
                    "data.collate_fn for all, and put what differs in their datasets."
                )
        is_random = not _same(usual.labels, self._collated(examples, 0, 0).labels)
        backwards = self._collated(examples[::-1], 0, USUAL).labels
        if not (is_random or _same(usual.labels, backwards[::-1])):
            raise InputError(
                f"The collate_fn of {self.place} reorders the examples, so scores would go to the "
                "wrong clients. Keep their order; pack_padded_sequence takes enforce_sorted=False."
            )


def require_shapes(found: list[Array], shapes: list[Any], index: int, place: str) -> None:
    if (own := [value.shape for value in found]) != shapes:
        raise InputError(
            f"Example {index} of {place} has shapes {own}, but an earlier one has {shapes}. "
            "Resize the examples to one shape, or give data.collate_fn to pad each batch."
        )


def _by_evidence(found: Fields, batch: Any, examples: list[Any], place: str) -> Fields:
    """A collator may move the label or add fields after it, as in (padded, labels, lengths).

    So the label is the field that the examples have too. The client is found in the examples.
    """
    count = len(examples[0])

    def holds(field: Any, index: int) -> bool:
        rows = zip(plain(field), (plain(own[index]) for own in examples), strict=False)
        return all(_same(np.ravel(row)[: own.size], own.ravel()) for row, own in rows)

    label = at(batch, found.label)
    if len(found.inputs) == 1 and holds(label, 1):
        return replace(found, client=(2,) if count == 3 else None)
    if isinstance(batch, Mapping) or len(batch) == 2 or len(found.inputs[0]) > 1:
        return replace(found, client=(2,) if count == 3 and holds(label, 1) else None)
    if count > 2 and holds(label, count - 1 - bool(found.client)):
        return replace(found, client=(count - 1,) if found.client else None)
    places = [index for index in range(1, len(batch)) if holds(batch[index], 1)]
    if not places:
        raise InputError(
            f"It is unclear which of the {len(batch)} fields from the collate_fn of {place} is "
            "the label. Make it return ((input, input), labels), or a dict."
        )
    others = [(index,) for index in range(len(batch)) if index != places[-1]]
    return Fields(tuple(others[: len(found.inputs)]), (places[-1],), (2,) if count == 3 else None)


def _as_input(value: Any) -> Any:
    """Beside other inputs, an image is what torchvision's ToTensor makes of it."""
    if not isinstance(value, Image):
        return value
    return np.atleast_3d(plain(value)).transpose(2, 0, 1) / np.float32(255)


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
