"""Makes one dataset of several files, clients or splits, which must agree with each other."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data import spelling
from fedrt.data.catalog import SETS
from fedrt.data.formats import cells
from fedrt.data.lazy import Lazy
from fedrt.data.raw import TEXT, Array, Raw, Rows, Table, Windows, is_text, owned_by
from fedrt.data.reading import Reading

_WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")


def merge(parts: Sequence[Raw], places: Sequence[object]) -> Raw:
    """`places` names the parts for messages."""
    tested = [(p.test, place) for p, place in zip(parts, places, strict=True) if p.test is not None]
    return replace(
        _together(next((part for part in parts if len(part.train)), parts[0]), parts),
        train=_join([part.train for part in parts], places),
        test=_join(*zip(*tested, strict=True)) if tested else None,
        bits=max(part.bits for part in parts),
    )


def paired(train: Raw, test: Raw) -> Raw:
    return replace(_together(train, [train, test]), test=test.train)


def with_test(train: Raw, test: Raw) -> Raw:
    rows = test.train if test.test is None else test.test
    owners = train.train.owners
    notes = ["The training data's own test examples are not used."] * (train.test is not None)
    notes += ["The test data's own training examples are not used."] * (test.test is not None)
    if rows.owners is not None and (owners is None or train.unpaired):
        rows = replace(rows, owners=None)
        notes.append("The test clients are not the training clients, so their examples are pooled.")
    elif rows.owners is None and owners is not None and is_text(owners) and not train.name:
        rows = replace(rows, owners=owned_by(test.name, len(rows))) if test.name in owners else rows
    return replace(_together(train, [train, test]), test=rows).noting(*notes)


def _aligned(parts: Sequence[Rows], places: Sequence[object]) -> list[Rows]:
    """The parts with one name and one type for each column. Parts that differ more are refused."""
    tables = [part.inputs for part in parts if isinstance(part.inputs, Table)]
    if len(tables) == len(parts):
        parts = [replace(p, inputs=own) for p, own in zip(parts, _alike(tables), strict=True)]
    ours = _traits(parts[0])
    for theirs, place in zip(map(_traits, parts[1:]), places[1:], strict=True):
        if ours != theirs:
            here, there = (
                sorted(a - b) or ["no such thing"] for a, b in ((ours, theirs), (theirs, ours))
            )
            raise InputError(
                f"{places[0]} has {spelling.listed(here, 5)}, but {place} has "
                f"{spelling.listed(there, 5)}. Make them agree"
                + (", or list the column in data.ignore or data.categorical." if tables else ".")
            )
    return list(parts)


def agreeing(parts: Sequence[Rows], places: Sequence[object], reading: Reading) -> list[Rows]:
    """The parts, aligned. Labels, clients or categories that they spell two ways are refused."""
    parts = _aligned(parts, places)

    def check(what: str, arrays: Sequence[Any], remedy: str = "", is_feature: bool = False) -> None:
        found = [
            (dict.fromkeys(array.ravel().tolist()), place)
            for array, place in zip(arrays, places, strict=True)
            if array is not None and is_text(array)
        ]
        if is_feature:
            found = [({v: None for v in own if not cells.is_gap(v)}, at) for own, at in found]
            if cells.are_unique(len({v for own, _ in found for v in own}), sum(map(len, arrays))):
                return
        if len(found) > 1:
            spelling.require_one(what, found, remedy)

    if not reading.classes:
        check("the label", [part.labels for part in parts], "list all labels in data.classes")
    # A publisher's ids are exact.
    if not (isinstance(reading.name, str) and reading.name in SETS):
        check("the client", [part.owners for part in parts])
    tables = [part.inputs for part in parts if isinstance(part.inputs, Table)]
    for name in tables[0].columns if tables else ():
        _spell_whole_numbers_alike([table.columns for table in tables], name)
        check(f"in column '{name}'", [table.columns[name] for table in tables], is_feature=True)
    return parts


def _spell_whole_numbers_alike(tables: list[dict[str, Array]], name: str) -> None:
    """One program saves every code as `1.0`, and another as `1`."""
    if not all(is_text(columns[name]) for columns in tables):
        return
    codes = [[v for v in set(own[name].tolist()) if not cells.is_gap(v)] for own in tables]
    are_floats = [all(map(_WHOLE_FLOAT.fullmatch, own)) for own in codes]
    others = [v for own, floats in zip(codes, are_floats, strict=True) if not floats for v in own]
    if others and all(v.removeprefix("-").isdecimal() for v in others):
        for columns in itertools.compress(tables, are_floats):
            columns[name] = np.strings.replace(columns[name], ".0", "")


def _together(first: Raw, parts: Sequence[Raw]) -> Raw:
    return replace(
        first,
        vocabulary=max(part.vocabulary or 0 for part in parts) or None,
        used=tuple(path for part in parts for path in part.used),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def _alike(tables: list[Table]) -> list[Table]:
    first = tables[0].columns
    usual = {spelling.loose(name): name for name in first}
    renamed = []
    for table in tables:
        names = {n: n if n in first else usual.get(spelling.loose(n), n) for n in table.columns}
        clash = len(set(names.values())) < len(names)
        renamed.append({n if clash else names[n]: column for n, column in table.columns.items()})
    # A column that a site left empty has no type of its own.
    for name in first:
        holders = [columns for columns in renamed if name in columns]
        if len({is_text(columns[name]) for columns in holders}) > 1:
            blank = [cells.gaps(columns[name], cells.NO_NUMBERS).all() for columns in holders]
            numeric = any(not (b or is_text(c[name])) for c, b in zip(holders, blank, strict=True))
            for columns in itertools.compress(holders, blank):
                if numeric or not is_text(columns[name]):
                    rows = len(columns[name])
                    columns[name] = np.full(rows, np.nan) if numeric else np.full(rows, "", TEXT)
    return list(map(Table, renamed))


def _join(parts: Sequence[Rows], places: Sequence[object]) -> Rows:
    filled = [(part, place) for part, place in zip(parts, places, strict=True) if len(part)]
    if len(filled) < 2:
        return filled[0][0] if filled else parts[0]
    parts = _aligned(*zip(*filled, strict=True))
    for part, place in filled:
        if len(part.inputs) != len(part):
            raise InputError(
                f"{place} has {len(part.inputs):,} inputs but {len(part):,} labels. Mend the file."
            )
    owners = [part.owners.astype(TEXT) for part in parts if part.owners is not None]
    return Rows(
        _join_inputs([part.inputs for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate(owners) if owners else None,
    )


def _traits(rows: Rows) -> set[str]:
    def kind(array: Array | Windows | Lazy) -> str:
        return "text" if array.dtype.kind in "TU" else "numbers"

    traits = {f"labels that are {kind(rows.labels)}"}
    if rows.labels.ndim > 1:
        traits.add(f"labels of shape {rows.labels.shape[1:]}")
    if rows.owners is not None:
        traits.add("clients")
    if isinstance(rows.inputs, Table):
        return traits | {f"a column '{n}' of {kind(c)}" for n, c in rows.inputs.columns.items()}
    if isinstance(rows.inputs, Lazy) and isinstance(rows.inputs.sample, dict):
        traits |= {f"an input '{name}'" for name in rows.inputs.sample}
    return traits | {f"inputs of shape {rows.inputs.shape[1:]} that are {kind(rows.inputs)}"}


def _join_inputs(parts: list[Any]) -> Array | Windows | Table:
    first = parts[0]
    if isinstance(first, Table):
        return Table(
            {n: np.concatenate([part.columns[n] for part in parts]) for n in first.columns}
        )
    if isinstance(first, Windows):
        offsets = np.cumsum([0] + [len(part.text) for part in parts[:-1]])
        starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
        text = np.concatenate([part.text for part in parts])
        return Windows(text, np.concatenate(starts), first.width)
    return np.concatenate(parts)
