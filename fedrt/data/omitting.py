"""Leaves out the examples that lack a label or a value, and says what that costs."""

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data import gaps, unlabelled
from fedrt.data.raw import Array, Rows, Table, is_text
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed


def labelled(parts: list[Rows], reading: Reading, notes: list[str], place: str) -> list[Rows]:
    marks = unlabelled.marks_in(parts, reading, place)
    if not marks:
        return parts
    why = "marked by -1 or -100 as having no label, unless data.classes lists the mark"
    remedy = "Give labelled examples"
    return _without(
        parts,
        [np.logical_or.reduce([p.labels == m for m in marks]) for p in parts],
        why,
        remedy,
        notes,
        place,
    )


def complete(parts: list[Rows], reading: Reading, notes: list[str], place: str) -> list[Rows]:
    inputs = [part.inputs for part in parts]
    tables = [own for own in inputs if isinstance(own, Table)]
    tables += [
        Table({"the text": x})
        for x in inputs
        if isinstance(x, np.ndarray) and is_text(x) and x.ndim == 1
    ]
    if not tables:
        return parts
    why = f"missing a value in {gaps.counted(tables, list(tables[0].columns), reading)}"
    remedy = "List the emptiest columns in data.ignore, or set data.missing=median"
    return _without(
        parts, [gaps.of_rows(own, reading) for own in tables], why, remedy, notes, place
    )


def _without(
    parts: list[Rows], dropped: list[Array], why: str, remedy: str, notes: list[str], place: str
) -> list[Rows]:
    if not (count := sum(map(np.count_nonzero, dropped))):
        return parts
    kept = [part.take(~own) for part, own in zip(parts, dropped, strict=True)]
    for name, part in zip(("training", "test"), kept, strict=False):
        if not len(part):
            raise InputError(f"Every {name} example of {place} is {why}. {remedy}.")
    notes.append(f"{count:,} of the {sum(map(len, parts)):,} examples are left out, {why}.")
    before, after = (
        {name for part in own if part.owners is not None for name in part.owners.tolist()}
        for own in (parts, kept)
    )
    if lost := sorted(before - after):
        notes.append(f"That leaves out all examples of these clients: {listed(lost)}.")
    return kept
