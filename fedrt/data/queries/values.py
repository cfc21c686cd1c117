"""Reads the cells of rows that are to be predicted as the training data's columns were read."""

import re
import warnings
from collections import defaultdict
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data import gaps
from fedrt.data.formats import cells, delimited, tables
from fedrt.data.formats.records import UNSEEN
from fedrt.data.queries import frames
from fedrt.data.queries.frames import Frame
from fedrt.data.raw import TEXT, Array, Table
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, meaning

Transform = dict[str, Any]
_NO_FILL = "The model was trained without gaps, so fill them in"
_DECIMAL_COMMA = re.compile(r",(?!\d{3})")
# The depth of the call to `predict`, which warnings point at.
_CALLER = 5


def features(rows: Any, transform: Transform, reading: Reading) -> Table:
    plans = {plan["name"]: plan for plan in transform["columns"]}
    frame = frames.read(rows, list(plans), reading)
    given = {name: frame.column(name) for name in plans}
    are_text = {name for name, plan in plans.items() if {"categories", "hash_bits"} & plan.keys()}
    found = _numbers({n: own for n, own in given.items() if n not in are_text}, frame, reading)
    fills = transform.get("missing") in ("median", "mean")
    for name, plan in plans.items():
        if "categories" in plan:
            found[name] = _categories(_text(given[name], transform), plan, reading)
        elif "hash_bits" in plan:
            found[name] = _text(given[name], transform)
            _warn_of_numbers(given[name], found[name], name)
        if not fills:
            absent = cells.gaps(found[name]) & ~_is_among(found[name], plan.get("categories"))
            tables.refuse(absent, name, found[name], frame.where, _NO_FILL)
    return Table(found)


def sentences(rows: Any, transform: Transform, reading: Reading) -> Array:
    known = transform.get("column") or next(iter(reading.features or ()), None)
    name = known or "text"
    frame = frames.read(rows, [name], reading)
    if not known and len(frame.names.header) == 1:
        (name,) = frame.names.header
    column = frame.column(name)
    are_odd = np.array([not (isinstance(cell, str) or _is_null(cell)) for cell in column.tolist()])
    tables.refuse(are_odd, name, column, frame.where, "Give sentences")
    lines = _text(column, transform)
    if reading.missing in ("drop", "refuse"):
        tables.refuse(cells.gaps(lines), name, lines, frame.where, _NO_FILL)
    return lines


def _numbers(given: dict[str, Array], frame: Frame, reading: Reading) -> dict[str, Array]:
    """Only text goes by a decimal mark, which all the columns settle together."""
    found, spelt = {}, {}
    for name, column in given.items():
        if column.dtype.kind in "if":
            found[name] = column.astype(np.float64)
            continue
        own = column.tolist()
        found[name] = np.array([float(cell) if _is_number(cell) else np.nan for cell in own])
        texts = ["" if _is_number(cell) else _spelt(cell).strip(UNSEEN) for cell in own]
        if any(texts):
            spelt[name] = column = np.array(texts, TEXT)
            words = {cell for cell in set(texts) if not cells.is_number(cell)}
            bad = _is_among(column, list(words)) & ~cells.gaps(column, cells.NO_NUMBERS)
            tables.refuse(bad, name, column, frame.where, "The model takes numbers there")
    for name, values in cells.numbers(spelt, frame.separator, reading.decimal, frame.where).items():
        found[name] = np.where(np.isnan(values), found[name], values)
    return {name: tables.in_range(own, name, frame.where) for name, own in found.items()}


def _text(column: Array, transform: Transform) -> Array:
    text = np.array(list(map(_spelt, column.tolist())), TEXT)
    # Format 1 does not say, and most tables are text files.
    is_tidied = transform.get("tidied", transform.get("format_version") == 1)
    return delimited.tidied(text) if is_tidied else text


def _categories(column: Array, plan: dict[str, Any], reading: Reading) -> Array:
    """Each cell in the spelling of the training rows, where they have one."""
    name, known = plan["name"], set(plan["categories"])
    is_declared = gaps.is_declared(name, reading)
    alike = defaultdict(list)
    for category in plan["categories"]:
        alike[_sense(category, is_declared)].append(category)
    spelling = {}
    for cell in set(column.tolist()) - known:
        if len(found := alike.get(_sense(cell, is_declared), [])) > 1:
            raise InputError(
                f"'{cell}' in column '{name}' may be any of {listed(found)}. Spell it as one."
            )
        spelling[cell] = found[0] if found else cell
    column = np.array([spelling.get(cell, cell) for cell in column.tolist()], TEXT)
    if unseen := sorted(set(column[~gaps.of_column(name, column, reading)].tolist()) - known):
        warnings.warn(
            f"Column '{name}' has values that are in no training row and become zeros: "
            f"{listed(list(map(repr, unseen)), 5)}.",
            stacklevel=_CALLER,
        )
    return column


def _sense(cell: str, is_declared: bool) -> object:
    """What two spellings of a category share. Declared ones may differ by case on purpose."""
    cell = {"true": "1", "false": "0", "nan": ""}.get(cell.lower(), cell)
    try:
        return Decimal(_DECIMAL_COMMA.sub(".", cell) if cells.is_number(cell) else "")
    except InvalidOperation:
        return cell if is_declared or cells.is_gap(cell) else meaning(cell)


def _warn_of_numbers(given: Array, text: Array, name: str) -> None:
    own = given.tolist()
    row = next((i for i, cell in enumerate(own) if _is_number(cell) and cell == cell), None)
    if row is not None:
        warnings.warn(
            f"Column '{name}' is hashed by its spelling, and {own[row]!r} is taken as "
            f"'{text[row]}'. If the training data spelt it otherwise, give it as text.",
            stacklevel=_CALLER,
        )


def _is_among(column: Array, values: list[str] | None) -> Array:
    return np.array(list(map(set(values or ()).__contains__, column.tolist())), bool)


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Real | Decimal | np.bool_)


def _is_null(cell: Any) -> bool:
    """None, NaN, and pandas' own marks."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT")


def _spelt(cell: Any) -> str:
    if _is_null(cell):
        return ""
    return str(cell).removesuffix(".0") if _is_number(cell) else str(cell)
