"""Brings labels into the form that is asked for. Which form that is, a task decides."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data import columns, labels
from fedrt.data.raw import TEXT, Array, Rows, Table, is_text
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, meaning
from fedrt.data.unlabelled import NO_LABEL

Form = Literal["classes", "values", "given"]
"""Numbered classes; real numbers, which a table standardises; or numbers as they are."""
# Fewer fractions than this among whole numbers may well be slips among classes.
_FEW = 0.05


@dataclass(frozen=True)
class Wanted:
    """Unset, it is whichever form the labels look like."""

    form: Form | None = None
    floats: Form | None = None
    """The form for labels that are stored as floats, if that is another."""

    def of(self, found: Array, reading: Reading, place: str) -> Form:
        if self.form:
            return self.form
        if reading.classes or reading.positive or is_text(found):
            return "classes"
        if found.dtype.kind != "f":
            return "classes" if found.ndim == 1 or labels.are_one_hot(found) else "given"
        form = self.floats or _form_of_floats(found, place)
        # A table's columns are no positions, so whole numbers in them are measurements too.
        are_numbers = reading.labels[1:] and found.ndim > 1 and not np.isin(found, (0, 1)).all()
        return "values" if are_numbers and not self.floats else form


def _form_of_floats(found: Array, place: str) -> Form:
    fractions = found[found != np.floor(found)]
    if found.ndim > 1:
        if len(fractions) and found.min() >= 0 and np.allclose(found.sum(1), 1):
            raise InputError(
                f"The labels of {place} look like probabilities of classes. Set task=own "
                "loss=cross_entropy to train on them as such, or task=values for regression."
            )
        return "values" if len(fractions) else "classes" if labels.are_one_hot(found) else "given"
    if len(fractions) > _FEW * len(found):
        return "values"
    if not len(fractions) and labels.are_measurements(found):
        raise InputError(
            f"The {len(found):,} labels of {place} take {len(np.unique(found)):,} values, so they "
            "look like measurements. For regression, set task=values. Else set task=classes."
        )
    return "classes"


def as_classes(
    found: Array, fixed: int | None, reading: Reading, notes: list[str], place: str
) -> tuple[Array, dict[str, Any]]:
    """Classes from 0, and the part of the transform that says what they stand for."""
    given = reading.classes
    if len(reading.labels) > 1 and labels.are_one_hot(found):
        found, given = np.array(reading.labels, TEXT)[found.argmax(1)], given or reading.labels
        notes.append(
            "Each row has a 1 in just one of the label columns, so they are its classes. "
            "task=multilabel overrides it."
        )
    if given:
        found, names = labels.as_listed(found, given, place)
    else:
        found, names = labels.as_classes(found, fixed, place)
    if not reading.positive:
        return found, {"classes": names}
    meanings = [_meaning(str(name)) for name in names]
    if strange := [name for name in reading.positive if _meaning(name) not in meanings]:
        raise InputError(
            f"data.positive has '{strange[0]}', which is no label of {place}. "
            f"Choose from: {listed(names, 20)}."
        )
    counts = np.isin(np.array(meanings, TEXT), [_meaning(name) for name in reading.positive])
    if counts.all():
        raise InputError(f"data.positive lists every label of {place}. Leave out the negative.")
    negative, positive = (
        [name for name, own in zip(names, counts, strict=True) if own == side] for side in (0, 1)
    )
    notes.append(f"Positive labels: {listed(positive, 10)}. Negative: {listed(negative, 10)}.")
    return counts[found].astype(np.int64), {"classes": [0, 1], "positive": positive}


def _meaning(label: str) -> str:
    """So that 1 names a label of 1.0 or True, and "Yes" one of "yes"."""
    found = meaning(label)
    return {"false": "0", "true": "1"}.get(found, found)


def as_numbers(found: Array, form: Form, place: str) -> Array:
    """As [examples, numbers]."""
    if is_text(found):
        raise InputError(
            f"The labels of {place} are text, such as '{found.flat[0]}', but the task needs "
            "numbers. Set task=classes, or choose another data.label."
        )
    found = found.reshape(len(found), -1)
    return found.astype(np.float64) if form == "values" else found


def standardised(
    parts: list[Rows], form: Form, reading: Reading, notes: list[str]
) -> tuple[list[Rows], dict[str, Any]]:
    """Numbers as they are stored, and what the transform says of them. Training comes first."""
    train, transform = parts[0], {}
    if form == "values" and train.labels.min() == NO_LABEL:
        notes.append(f"Targets of {NO_LABEL} count as numbers. Leave out rows that have none.")
    if form == "values" and isinstance(train.inputs, Table):
        target = transform["target"] = _scaling(train.labels, reading)
        how = "within each client, and losses and metrics are on that scale"
        if "mean" in target:
            how = "by its training rows. Losses are on that scale, and metrics in its own units"
        notes.append(f"The target is standardised {how}.")
        centre, spread = (np.array(target.get(*own)) for own in (("mean", 0), ("std", 1)))
        parts = [replace(rows, labels=(rows.labels - centre) / spread) for rows in parts]
    # Numbers that are scaled later must keep their digits until then, and a user's loss all theirs.
    keeps_digits = form == "given" and train.labels.dtype == np.float64
    keeps_digits |= "scale" in transform.get("target", {})
    if train.labels.dtype.kind == "f" and not keeps_digits:
        parts = [replace(rows, labels=rows.labels.astype(np.float32)) for rows in parts]
    return parts, transform


def _scaling(values: Array, reading: Reading) -> dict[str, Any]:
    """Several targets each have their own, in lists."""
    each = [columns.scaling(column, reading) for column in values.T]
    if len(each) == 1 or "scale" in each[0]:
        return each[0]
    return {key: [own[key] for own in each] for key in each[0]}
