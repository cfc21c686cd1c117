"""CSV, TSV and their like, as people and spreadsheets save them."""

import csv
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import open_text
from fedrt.data.formats import cells, plays, tables
from fedrt.data.raw import TEXT, Array, Raw
from fedrt.data.reading import Reading

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
_BLOCK_CELLS = 1 << 18
# Flower's Shakespeare, in which spaces at the edge of a cell count.
_WINDOWS_HEADER = ["character_id", "x", "y"]
_TOTALS = ("total", "totals", "total:", "grand total", "sum", "mean", "average")
_UNSEEN = " \t\r\n\xa0\u202f\ufeff\u200b\x1a"


def read_cells(path: Path, key: str) -> tuple[str, Array, dict[str, Array]]:
    """The separator, the rows' line numbers and the columns of a table whose header has `key`."""
    with open_text(path) as file:
        top = [tables.loose(text) for text in _tidy(list(itertools.islice(file, MAX_TITLE_LINES)))]
    if not any(tables.loose(key) in text for text in top):
        raise InputError(f"{path} has no column {key}. Name its columns in a row above the values.")
    if tables.loose(key) in top:
        # One column has no separator to find, and its cells may have decimal commas.
        header = _Header("\t", top.index(tables.loose(key)) + 1, [key], 1)
    else:
        header = _find_header(path, key)
    lines, columns = _columns(path, header)
    _refuse_totals(path, lines, columns)
    stripped = {name: np.strings.strip(own, _UNSEEN) for name, own in columns.items() if name}
    return header.separator, lines, stripped


def read(path: Path, reading: Reading) -> Raw:
    header = _find_header(path, reading.label)
    roles = tables.assign([name for name in header.names if name], reading, path)
    lines, columns = _columns(path, header)
    if "" in columns:
        roles.notes.append("The unnamed first column is left out as an identifier.")
    if header.names == _WINDOWS_HEADER:
        windows, labels = columns["x"].tolist(), columns["y"].tolist()
        if plays.are_windows(windows, labels):
            return replace(plays.from_windows(windows, labels, columns["character_id"]), named=True)

    _refuse_totals(path, lines, columns)

    def where(row: int) -> str:
        return f"{path}, line {lines[row]}"

    used = dict.fromkeys([*roles.features, roles.label, *([roles.client] if roles.client else [])])
    columns = {name: np.strings.strip(columns[name], _UNSEEN) for name in used}
    measured = {name: columns[name] for name in roles.measured}
    numbers = _numbers(measured, header.separator, reading.decimal, where)
    words = {name: _composed(column) for name, column in columns.items() if name not in numbers}
    return tables.build(numbers | words, roles, where)


def _refuse_totals(path: Path, lines: Array, columns: dict[str, Array]) -> None:
    summing = [name for name in columns if columns[name][-1].strip().lower() in _TOTALS]
    if any((columns[name] == columns[name][-1]).sum() == 1 for name in summing):
        raise InputError(f"{path}, line {lines[-1]}, sums up the rows above it. Delete it.")


def _tidy(row: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", cell.strip(_UNSEEN)) for cell in row]


def _composed(column: Array) -> Array:
    return np.array(
        [" ".join(unicodedata.normalize("NFKC", c).split()) for c in column.tolist()], TEXT
    )


def _records(
    path: Path, separator: str, skip: int, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    with open_text(path) as file:
        lines = itertools.islice(file, skip, None)
        rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=padded)
        line = skip + 1
        try:
            for row in rows:
                yield line, row
                line = skip + rows.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}, cannot be split into cells ({error}). "
                "Check its quotation marks, and whether the file is cut short."
            ) from error


class _Header(NamedTuple):
    separator: str
    line: int
    names: list[str]
    width: int
    """The number of cells that are not empty."""


def _find_header(path: Path, label: str | None) -> _Header:
    """The first full row that names the label. Failing that, the first full row."""
    with open_text(path) as file:
        top = list(itertools.islice(file, MAX_TITLE_LINES))
    rows = []
    for line, text in enumerate(top, 1):
        for separator in (mark for mark in SEPARATORS if mark in text):
            with suppress(csv.Error):
                names = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                if len(names) > tables.MAX_COLUMNS:
                    raise InputError(f"{path} has over {tables.MAX_COLUMNS:,} columns. Use .npz.")
                width = sum(bool(name.strip(_UNSEEN)) for name in names)
                rows += [_Header(separator, line, names, width)] if width > 1 else []
    if not rows:
        raise InputError(
            f"{path} is text, but no table with cells parted by commas, semicolons, tabs or bars, "
            "no LEAF JSON, and no play with SPEAKER: lines. Check data.path."
        )
    wanted = set(map(tables.loose, [label] if label else tables.LABELS))
    header = None
    for row in rows:
        if not wanted.isdisjoint(map(tables.loose, _tidy(row.names))):
            alike = [other for other in rows if other.separator == row.separator]
            is_title = row.width * 2 <= median(other.width for other in alike)
            # Below a full row, a cell such as "y" is a value rather than a name.
            is_data = any(
                other.line < row.line and other.width >= row.width - (not other.names[0])
                for other in alike
            )
            if not is_title and (label or not is_data):
                header = row
                break
    full = max(row.width for row in rows) - 1
    header = header or next(row for row in rows if row.width >= full)
    header = header._replace(names=_tidy(header.names))
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise InputError(
            f"{path}, line {header.line}, names two columns '{twice[0]}'. Rename one, or add a "
            "row of names if the table has none."
        )
    return header


def _columns(path: Path, header: _Header) -> tuple[Array, dict[str, Array]]:
    """The rows' line numbers and the cells. Only the first column, an index, may lack a name."""
    lines, grid = _grid(path, header.separator, header.line, header.names)
    kept = [i for i, name in enumerate(header.names) if name or any(_tidy(grid[i].tolist()))]
    if unnamed := [index for index in kept if index and not header.names[index]]:
        raise InputError(
            f"{path}, line {header.line}, has no name for column {unnamed[-1] + 1}, which is "
            "not empty. Name the column or delete it."
        )
    return lines, {header.names[index]: grid[index] for index in kept}


def _grid(path: Path, separator: str, header_line: int, header: list[str]) -> tuple[Array, Array]:
    """The rows' line numbers, and their cells as [columns, rows]."""
    width = len(header)
    needed = max(index for index, name in enumerate(header) if name) + 1
    lines = []

    def rows() -> Iterator[list[str]]:
        for line, row in _records(path, separator, header_line, header != _WINDOWS_HEADER):
            if not any(cell.strip(_UNSEEN) for cell in row):
                continue
            if len(row) != width:
                if len(row) == 1 and row[0].startswith(("#", "```")):
                    continue
                if len(row) < needed or any(_tidy(row[width:])):
                    raise InputError(
                        f"{path}, line {line}, has {len(row)} cells, but the header on line "
                        f"{header_line} has {needed}. Mend or drop that line, and check whether "
                        "the file is cut short."
                    )
                row = (row + [""] * width)[:width]
            # Files that were joined end to end repeat their header.
            if row[needed - 1].strip(_UNSEEN) != header[needed - 1] or _tidy(row) != header:
                lines.append(line)
                yield row

    remaining, blocks = rows(), []
    while block := list(itertools.islice(remaining, max(1, _BLOCK_CELLS // width))):
        blocks.append(np.array(block, TEXT).T)
    if not blocks:
        raise InputError(f"{path} has no rows below its header on line {header_line}. Add some.")
    return np.array(lines), np.concatenate(blocks, axis=1)


def _numbers(
    columns: dict[str, Array], separator: str, decimal: str | None, where: Callable[[int], str]
) -> dict[str, Array]:
    """The columns that hold numbers, all read with one decimal mark."""
    numbers, spelt = {}, {}
    proven: set[str] = set()
    for name, column in columns.items():
        if (quick := cells.plain(column)) and (not decimal or quick[1] <= {decimal}):
            numbers[name] = quick[0]
            proven |= quick[1]
            continue
        readings = cells.both_ways(column)
        is_number = ~(np.isnan(readings.point) & np.isnan(readings.comma))
        if is_number.sum() * 2 >= max(1, (~cells.missing(column)).sum()):
            spelt[name] = readings
            proven |= readings.proves
    for name, readings in spelt.items():
        column = columns[name]
        styles = {decimal} if decimal else readings.proves or proven
        if separator == "," and not styles and (np.strings.find(column, ",") < 0).all():
            styles = {"point"}  # Where commas part the cells, 1.234 is no thousand.
        if len(styles) != 1 and (differs := np.abs(readings.point - readings.comma) > 0).any():
            row = int(differs.argmax())
            raise InputError(
                f"{where(row)}, has '{column[row]}' in column '{name}', which may mean "
                f"{readings.point[row]:g} or {readings.comma[row]:g}. "
                "Set data.decimal=point or data.decimal=comma."
            )
        values = readings.comma if styles == {"comma"} else readings.point
        if (bad := np.isnan(values)).any():
            row = int(bad.argmax())
            raise InputError(
                f"{where(row)}, has no usable value in column '{name}' ('{column[row]}'; "
                f"{bad.sum():,} of {len(bad):,} rows), which otherwise holds numbers. Mend or "
                "drop those rows, or list the column in data.ignore. If it holds a few codes "
                "rather than measurements, list it in data.categorical."
            )
        numbers[name] = values
    return numbers
