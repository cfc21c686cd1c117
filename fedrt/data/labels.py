"""Numbers the classes and the clients."""

from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.raw import TEXT, Array, is_text
from fedrt.data.spelling import natural_order

MAX_CLASSES = 100_000
# Labels from 0 are kept as they are if they use one in so many of the outputs.
_SPARSEST = 10


def number_names(names: Array) -> tuple[Array, list[str]]:
    """Each name's position among the distinct ones, and those in order."""
    if names.dtype.kind == "f" and (names == np.floor(names)).all():
        names = names.astype(np.int64)
    listed = names.astype(TEXT).tolist()
    distinct = sorted(set(listed), key=natural_order)
    position = {name: i for i, name in enumerate(distinct)}
    return np.fromiter(map(position.__getitem__, listed), np.int64, len(listed)), distinct


def flatten(labels: Array) -> Array:
    """Labels stored as a column, as Keras does, become a plain list."""
    return labels.reshape(-1) if labels.size == len(labels) else labels


def are_measurements(labels: Array) -> bool:
    """Whole numbers such as prices would otherwise become a class for nearly every example."""
    return len(np.unique(labels)) > max(100, labels.size / 3)


def are_one_hot(labels: Array) -> bool:
    if labels.ndim != 2 or is_text(labels) or labels.min() < 0 or labels.max() > 1:
        return False
    return bool((np.count_nonzero(labels, axis=1) == 1).all() and (labels.sum(1) == 1).all())


def as_classes(labels: Array, fixed: int | None, place: str) -> tuple[Array, list[Any]]:
    """Classes from 0, and the label that each stands for. `fixed` is how many the set has."""
    names: list[Any]
    if is_text(labels) and labels.ndim == 1:
        classes, names = number_names(labels)
    else:
        labels = _whole(labels, place)
        distinct, classes = np.unique(labels, return_inverse=True)
        names = distinct.tolist()
        if fixed and names[0] >= 0 and names[-1] < fixed:
            return labels, list(range(fixed))
        if names[0] == 0 and names[-1] < min(_SPARSEST * len(names), MAX_CLASSES):
            classes, names = labels, list(range(names[-1] + 1))
    if len(names) > (fixed or MAX_CLASSES):
        raise InputError(
            f"The labels of {place} make {len(names):,} classes, where at most "
            f"{fixed or MAX_CLASSES:,} are expected. Check data, data.path and data.label."
        )
    if len(names) < 2:
        raise InputError(
            f"Every example of {place} has the label '{names[0]}', so there is nothing to learn. "
            "Check the file and data.label."
        )
    return classes, names


def as_listed(labels: Array, listed: list[str], place: str) -> tuple[Array, list[Any]]:
    """Classes in the order of the user's list, which may hold more than the data does."""
    found, names = number_names(labels if is_text(labels) else _whole(labels, place))
    position = {name: i for i, name in enumerate(listed)}
    if len(position) < len(listed):
        raise InputError("data.classes has a label twice. List each once.")
    if strange := [name for name in names if name not in position]:
        raise InputError(f"{place} has the label '{strange[0]}'. Add it to data.classes.")
    numbers = not is_text(labels) and all(name.removeprefix("-").isdecimal() for name in listed)
    classes = np.array([position[name] for name in names], np.int64)[found]
    return classes, [int(name) if numbers else name for name in listed]


def _whole(labels: Array, place: str) -> Array:
    remedy = "For regression, set task=values."
    if labels.ndim > 1:
        if are_one_hot(labels):
            return np.asarray(labels.argmax(axis=1))
        raise InputError(
            f"Each label of {place} has shape {labels.shape[1:]}, but a class is one number "
            f"or a one-hot row. Set task=multilabel, positions or values."
        )
    if labels.dtype.kind == "f":
        odd = labels[(labels != np.floor(labels)) | (np.abs(labels) > 2.0**53)]
        if len(odd):
            raise InputError(
                f"The labels of {place} include {odd[0]:g}, which is no class. {remedy}"
            )
    return labels.astype(np.int64)
