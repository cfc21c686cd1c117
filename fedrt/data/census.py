"""What must be known beforehand of examples that are read on demand: their labels and clients.

Masks would not fit in memory, and padded tokens have no one shape. Of those an outline is kept.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fedrt.base.errors import InputError
from fedrt.base.inputs import each_input
from fedrt.data.fields import plain
from fedrt.data.holdings import Arrays, is_from
from fedrt.data.lazy import Lazy
from fedrt.data.raw import Array, Raw, Rows, is_text
from fedrt.data.reader import Batch, Reader

OUTLINE = 64
# A split's labels with several axes are held up to this size.
LARGEST_BYTES = 1 << 25
_AT_ONCE = 32


class Census:
    def __init__(self, reader: Reader, random: bool, repeats: bool, vocabulary: int | None) -> None:
        self.reader, self.random, self.repeats = reader, random, repeats
        self.is_sized = vocabulary is not None
        self.digest = hashlib.sha256()
        self.vocabulary: int | None = None

    def rows(self, scans: bool) -> Rows:
        """Unless it `scans`, the labels that a dataset lists spare reading it."""
        reader = self.reader
        alone = [self._noted(reader.batch([index])).labels for index in reader.probed]
        sample = reader.batch(reader.probed[:2]).inputs
        if odd := [own for own in each_input(sample) if own.dtype.kind not in "biuf"]:
            raise InputError(
                f"An input of {reader.place} holds {'text' if is_text(odd[0]) else 'objects'}. "
                "Turn it into a tensor, in the dataset or in data.collate_fn."
            )
        shapes = {own.shape[1:] for own in alone}
        is_large = alone[0].ndim > 2 and alone[0].nbytes * len(reader) > LARGEST_BYTES
        outlines = is_large or len(shapes) > 1
        # A model may be sized for the tokens, and a few examples do not show the last.
        scans |= bool(self.vocabulary and not self.is_sized and isinstance(sample, np.ndarray))
        blocks, owners = list[Array](), list[Array]()
        for labels, own in (None if scans else self._listed(alone)) or self._scanned():
            shapes.add(labels.shape[1:])
            if len(shapes) > 1 and not reader.collate:
                raise InputError(
                    f"The labels of {reader.place} have shapes {sorted(shapes)[:2]}. Resize them "
                    "to one shape, or give data.collate_fn to pad each batch."
                )
            if len(shapes) > 1 and not outlines:
                blocks, outlines = list(map(outline, blocks)), True
            blocks.append(outline(labels) if outlines else labels)
            owners += [] if own is None else [own]
        labels, collated = np.concatenate(blocks), reader.collate is not None
        lazy = Lazy(
            reader.fetch,
            np.arange(len(reader)),
            labels,
            sample,
            self.digest.hexdigest(),
            self.random,
            self.repeats,
            reader.collate_inputs if collated else None,
            as_given=collated or not reader.fields.single,
            outlined=max(shapes) if outlines else None,
        )
        return Rows(lazy, labels, np.concatenate(owners) if owners else None)

    def _scanned(self) -> Iterator[tuple[Array, Array | None]]:
        for start in range(0, len(self.reader), _AT_ONCE):
            indices = range(start, min(start + _AT_ONCE, len(self.reader)))
            yield self._noted(self.reader.batch(indices))[1:]

    def _listed(self, alone: list[Array]) -> Iterator[tuple[Array, None]] | None:
        """None unless they are what the examples that were tried gave."""
        reader, key = self.reader, self.reader.fields.label[-1]
        if reader.names_clients:
            return None
        try:
            with reader.reading():
                listed = _listed_by(
                    ConcatDataset([part.examples for part in reader.parts]), key, {}
                )
            tried = [plain(listed[index])[None] for index in reader.probed]
        except Exception:
            return None
        if not all(map(np.array_equal, tried, alone)):
            return None
        blocks = (listed[start : start + _AT_ONCE] for start in range(0, len(listed), _AT_ONCE))
        kind = str if is_text(alone[0]) else alone[0].dtype
        return ((plain(np.array(list(map(plain, own)), kind)), None) for own in blocks)

    def _noted(self, batch: Batch) -> Batch:
        inputs = each_input(batch.inputs)
        if self.repeats and all(own.dtype.kind in "biuf" for own in inputs):
            for own in inputs:
                self.digest.update(np.ascontiguousarray(own).data)
        tokens = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else None
        if found := vocabulary_of(inputs[0] if tokens is None else tokens):
            self.vocabulary = max(found, self.vocabulary or 0)
        return batch


def vocabulary_of(inputs: Array) -> int | None:
    """By PyTorch's convention, rows of signed integers are tokens."""
    are_tokens = inputs.dtype.kind == "i" and inputs.ndim <= 2
    return int(inputs.max(initial=0)) + 1 if are_tokens else None


def outline(labels: Array) -> Array:
    """As [examples, 1, OUTLINE]: each example's distinct values, if few, then its quantiles."""
    outlines = np.empty((len(labels), 1, OUTLINE), "f4" if labels.dtype.kind == "f" else "i4")
    for own, label in zip(outlines[:, 0], labels, strict=True):
        ordered = np.sort(label, axis=None, kind="stable" if label.itemsize == 1 else None)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        distinct = distinct[: len(distinct) * (len(distinct) <= OUTLINE // 2)]
        places = np.linspace(0, len(ordered) - 1, OUTLINE - len(distinct)).astype(np.int64)
        own[:] = np.concatenate([distinct, ordered[places]])
    return outlines


def alike(raw: Raw) -> Raw:
    """Splits that are padded to other lengths still agree, and both have outlines or neither."""
    if raw.test is None or not isinstance(raw.train.inputs, Lazy):
        return raw
    train: Any = raw.train.inputs
    test: Any = raw.test.inputs
    if train.collated:
        test = replace(test, sample=train.sample)
    differ = train.collated and train.labels.shape[1:] != test.labels.shape[1:]
    if train.outlined or test.outlined or differ:
        train, test = (
            own
            if own.outlined
            else replace(own, labels=outline(own.labels), outlined=own.labels.shape[1:])
            for own in (train, test)
        )
    return replace(
        raw,
        train=replace(raw.train, inputs=train, labels=train.labels),
        test=replace(raw.test, inputs=test, labels=test.labels),
    )


def _listed_by(dataset: Any, key: int | str, known: dict[int, list[Any]]) -> list[Any]:
    """The labels that a dataset holds beside its examples. It raises if there are none."""
    if isinstance(dataset, Subset):
        # Clients are often subsets of one dataset, whose labels are listed once.
        if (whole := id(dataset.dataset)) not in known:
            known[whole] = _listed_by(dataset.dataset, key, known)
        return [known[whole][int(index)] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [label for own in dataset.datasets for label in _listed_by(own, key, known)]
    if is_from(dataset, "datasets", "Dataset"):
        name = key if key in dataset.column_names else "label"
        if not is_from(dataset.features[name], "datasets", "Value", "ClassLabel"):
            raise LookupError(name)
        return list(dataset.with_format(None).select_columns([name])[:][name])
    if isinstance(dataset, Arrays):
        return list(dataset.arrays[dataset.names.index(str(key)) if dataset.names else int(key)])
    targets = dataset.targets if hasattr(dataset, "targets") else dataset.labels
    if len(targets) != len(dataset):
        raise LookupError("targets")
    if not isinstance(targets, list | tuple):
        targets = plain(targets)
        targets = targets.tolist() if targets.ndim == 1 else targets
    change = getattr(dataset, "target_transform", None)
    # A changed mask would be a copy, and all of them would not fit.
    return list(map(change, targets) if change and np.isscalar(targets[0]) else targets)
