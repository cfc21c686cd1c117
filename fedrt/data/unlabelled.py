"""Rows and test splits without labels, which Hugging Face marks with -1 and PyTorch with -100."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.formats import cells
from fedrt.data.labels import flatten
from fedrt.data.merging import with_test
from fedrt.data.raw import Raw, Rows, is_text
from fedrt.data.reading import Reading

NO_LABEL = -100
MARKS = (-1, NO_LABEL)


class Unlabelled(InputError):
    """A file or folder has no labels at all."""


def marks_in(splits: Sequence[Rows], reading: Reading, place: object) -> Sequence[int | str]:
    """The marks that stand for no label here, rather than for a class. Training comes first."""
    train = splits[0].labels
    marks = [mark for mark in MARKS if str(mark) not in (reading.classes or ())]
    if is_text(train) and train.ndim == 1:
        others = set(train.tolist()) - set(map(str, MARKS))
        return [] if any(map(cells.is_number, others)) else list(map(str, marks))
    if train.dtype.kind not in "if" or train.ndim > 1:
        return []
    if reading.classes:
        return marks
    classes, counts = np.unique(train[~np.isin(train, MARKS)], return_counts=True)
    if (classes < 0).any():
        return []
    if not (count := np.count_nonzero(train == -1)):
        return marks
    if len(classes) < 2:
        return [NO_LABEL]
    # A class would show in a test split that is large enough for five of its examples.
    tested = all(-1 in own.labels or count * len(own) < 5 * len(train) for own in splits[1:])
    is_scale = classes.tolist() == [0, 1] or (classes[0] > 0 and len(classes) < 10)
    if is_scale and tested and (3 * count > counts.min() or _is_someones_zero(splits[0])):
        named = ",".join(f"{label:g}" for label in classes)
        raise InputError(
            f"Among the labels of {place}, -1 may be a class, mark rows without a label, or be "
            f"one site's way to write 0. Set data.classes=[-1,{named}] to keep those rows, set "
            f"data.classes=[{named}] to leave them out, or make the sites' labels agree."
        )
    return marks


def first_labelled(train: Raw, held_out: Mapping[str, Callable[[], Raw]], reading: Reading) -> Raw:
    """`train` with the first of these splits that has labels as its test set."""
    for name, read in held_out.items():
        with suppress(Unlabelled):
            if not has_only_marks((test := read()).train, train.train, reading):
                return with_test(train, test).noting(f"{name} is the test set.")
        train = train.noting(f"No labels were found in {name}, so it is not the test set.")
    return train


def has_only_marks(test: Rows, train: Rows, reading: Reading) -> bool:
    ours, theirs = test.labels, train.labels
    if ours.dtype.kind not in "if" or not ours.size or not np.isin(ours, MARKS).all():
        return False
    if theirs.dtype.kind not in "if" or not np.isin(ours, theirs).any():
        return True
    marks = marks_in([replace(train, labels=flatten(theirs))], reading, "the training split")
    return bool(np.isin(ours, marks).all())


def _is_someones_zero(rows: Rows) -> bool:
    """Whether a client has -1 and 1 in earnest, and never the 0 that others have."""
    if rows.owners is None:
        return False
    minus, zero, one = (Counter(rows.owners[rows.labels == own].tolist()) for own in (-1, 0, 1))
    return bool(zero) and any(n >= 5 and one[name] and not zero[name] for name, n in minus.items())
