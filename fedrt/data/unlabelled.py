"""Rows and test splits without labels, which Hugging Face marks with -1 and PyTorch with -100."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.merging import with_test
from fedrt.data.raw import Array, Raw
from fedrt.data.reading import Reading

NO_LABEL = -100
MARKS = (-1, NO_LABEL)


class Unlabelled(InputError):
    """A file or folder has no labels at all."""


def marks_in(splits: Sequence[Array], reading: Reading, place: object) -> list[int]:
    """The marks that stand for no label here, rather than for a class. Training comes first."""
    train = splits[0]
    if train.dtype.kind not in "if" or train.ndim > 1:
        return []
    if reading.classes:
        return [mark for mark in MARKS if str(mark) not in reading.classes]
    classes, counts = np.unique(train[~np.isin(train, MARKS)], return_counts=True)
    if (classes < 0).any():
        return []
    share = np.mean(train == -1)
    if share and len(classes) < 2:
        return [NO_LABEL]
    # A class would show in a test split that is large enough for five of its examples.
    tested = all((own == -1).any() or share * len(own) < 5 for own in splits[1:])
    if classes.tolist() == [0, 1] and tested and 3 * share * len(train) > counts.min():
        raise InputError(
            f"The labels of {place} are -1, 0 and 1, and -1 may be a class or mark rows without "
            "a label. Set data.classes=[-1,0,1] to keep those rows, or data.classes=[0,1] to "
            "leave them out."
        )
    return list(MARKS)


def first_labelled(train: Raw, held_out: Mapping[str, Callable[[], Raw]], reading: Reading) -> Raw:
    """`train` with the first of these splits that has labels as its test set."""
    for name, read in held_out.items():
        with suppress(Unlabelled):
            if not _has_only_marks((test := read()).train.labels, train.train.labels, reading):
                return with_test(train, test).noting(f"{name} is the test set.")
        train = train.noting(f"No labels were found in {name}, so it is not the test set.")
    return train


def _has_only_marks(test: Array, train: Array, reading: Reading) -> bool:
    if test.dtype.kind not in "if" or not test.size or not np.isin(test, MARKS).all():
        return False
    if train.dtype.kind not in "if" or not np.isin(test, train).any():
        return True
    return bool(np.isin(test, marks_in([train.ravel()], reading, "the training split")).all())
