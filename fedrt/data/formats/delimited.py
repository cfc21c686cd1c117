"""CSV, TSV and their like, as people and spreadsheets save them."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import open_text
from fedrt.data.formats import cells, headers, plays, tables
from fedrt.data.formats.headers import MAX_TITLE_LINES, Header
from fedrt.data.formats.records import SEPARATORS, UNSEEN, records, tidy
from fedrt.data.raw import TEXT, Array, Raw
from fedrt.data.reading import Reading
from fedrt.data.spelling import loose

_BLOCK_CELLS = 1 << 18
# Flower's Shakespeare, in which spaces at the edge of a cell count.
_WINDOWS_HEADER = ["character_id", "x", "y"]
_ANY_MARK = re.compile(f"[{SEPARATORS}]")
_TOTALS = ("total", "totals", "total:", "grand total", "sum", "mean", "average")


def read_cells(path: Path, key: str) -> tuple[str, Array, dict[str, Array]]:
    """The separator, the rows' line numbers and the columns of a table whose header has `key`."""
    with open_text(path) as file:
        top = list(itertools.islice(file, MAX_TITLE_LINES))
        if not any(loose(key) in loose(text) for text in tidy(top)):
            raise InputError(f"{path} has no column {key}. Name its columns in a row above them.")
        header = _header_with(top, key, path)
        lines, columns = _columns(itertools.chain(top, file), header, path)
    _require_no_totals(columns, lines, path)
    return header.separator, lines, _stripped(columns)


def unlabelled(
    text: list[str], features: list[str], layouts: list[list[str]], place: object
) -> tuple[str, Array, dict[str, Array]]:
    """The same, of a table with `features`. Without a header, it is in one of the `layouts`."""
    header = _header_of_features(text[:MAX_TITLE_LINES], features, layouts, place)
    lines, columns = _columns(text, header, place)
    # Beside a label or an id, an empty line is none of the rows. Among mere features, it may be.
    if len(columns) <= len(features):
        for line, row in records(text, header.separator, place, header.line):
            if line < lines[-1] and len(row or [""]) == len(header.names) and not any(tidy(row)):
                raise InputError(
                    f"{place}, line {line}, is empty. Delete it, or write ? in its cells if it is "
                    "a row of gaps."
                )
    return header.separator, lines, _stripped(columns)


def tidied(column: Array) -> Array:
    listed = column.tolist()
    plain = {
        cell: " ".join(unicodedata.normalize("NFKC", cell.strip(UNSEEN)).split())
        for cell in set(listed)
    }
    return np.array([plain[cell] for cell in listed], TEXT)


def names_in(path: Path, reading: Reading) -> set[str]:
    """The columns of a table, or none."""
    with open_text(path) as file, suppress(InputError):
        return set(
            map(loose, _header(list(itertools.islice(file, MAX_TITLE_LINES)), reading, path).names)
        )
    return set()


def read(path: Path, reading: Reading) -> Raw:
    with open_text(path) as file:
        return from_lines(file, reading, path)


def from_lines(text: Iterator[str], reading: Reading, place: object) -> Raw:
    top = list(itertools.islice(text, MAX_TITLE_LINES))
    header = _header(top, reading, place)
    roles = tables.assign([name for name in header.names if name], reading, place)
    lines, columns = _columns(itertools.chain(top, text), header, place)
    _require_no_totals(columns, lines, place)
    if "" in columns:
        roles.notes.append("The unnamed first column is left out as an identifier.")
    if header.names == _WINDOWS_HEADER:
        windows, labels = columns["x"].tolist(), columns["y"].tolist()
        if plays.are_windows(windows, labels):
            return replace(plays.from_windows(windows, labels, columns["character_id"]), named=True)

    def where(row: int) -> str:
        return f"{place}, line {lines[row]}"

    used = dict.fromkeys([*roles.features, *roles.targets])
    columns = {name: np.strings.strip(columns[name], UNSEEN) for name in used}
    measured = {name: columns[name] for name in roles.measured}
    numbers = cells.numbers(measured, header.separator, reading.decimal, where)
    words = {name: tidied(column) for name, column in columns.items() if name not in numbers}
    raw = tables.build(numbers | words, roles, where)
    return replace(raw, transform=raw.transform | {"tidied": True})


def _header(top: list[str], reading: Reading, place: object) -> Header:
    if reading.columns:
        return headers.given(top, reading.columns, place)
    return headers.find(top, next(iter(reading.labels), None), place)


def _header_of_features(
    top: list[str], features: list[str], layouts: list[list[str]], place: object
) -> Header:
    words = {loose(cell.strip(UNSEEN + '"')) for line in top for cell in _ANY_MARK.split(line)}
    named = [name for name in features if set(map(loose, _ANY_MARK.split(name))) <= words]
    # Where there may be no header, a value can be spelt like a name by chance.
    if named and (not layouts or 2 * len(named) >= len(features)):
        return _header_with(top, named[0], place)
    for names in layouts:
        with suppress(headers.NoHeader):
            header = headers.given(top, names, place) if names[1:] else _alone(names[0], 0)
            for line, text in enumerate(top[: header.line], 1):
                if text.count(header.separator) >= len(names) - 1:
                    raise InputError(
                        f"{place}, line {line}, may be a title or a row with gaps. Delete it, or "
                        "write ? in its empty cells."
                    )
            return header
    raise headers.NoHeader(
        f"{place} has no column '{features[0]}'. Name its columns in a row above them."
    )


def _header_with(top: list[str], key: str, place: object) -> Header:
    names = [loose(text.strip('"')) for text in tidy(top)]
    if loose(key) in names:
        return _alone(key, names.index(loose(key)) + 1)
    return headers.find(top, key, place)


def _alone(name: str, line: int) -> Header:
    """One column has no separator to find, and its cells may have commas."""
    return Header("\t", line, [name], 1)


def _stripped(columns: dict[str, Array]) -> dict[str, Array]:
    return {name: np.strings.strip(own, UNSEEN) for name, own in columns.items() if name}


def _columns(text: Iterable[str], header: Header, place: object) -> tuple[Array, dict[str, Array]]:
    """The rows' line numbers and the cells. Only the first column, an index, may lack a name."""
    lines, grid = _grid(text, header, place)
    kept = [i for i, name in enumerate(header.names) if name or any(tidy(grid[i].tolist()))]
    if unnamed := [index for index in kept if index and not header.names[index]]:
        raise InputError(
            f"{place}, line {header.line}, has no name for column {unnamed[-1] + 1}, which is "
            "not empty. Name the column or delete it."
        )
    return lines, {header.names[index]: grid[index] for index in kept}


def _require_no_totals(columns: dict[str, Array], lines: Array, place: object) -> None:
    summing = [name for name in columns if columns[name][-1].strip().lower() in _TOTALS]
    if any((columns[name] == columns[name][-1]).sum() == 1 for name in summing):
        raise InputError(f"{place}, line {lines[-1]}, sums up the rows above it. Delete it.")


def _grid(text: Iterable[str], header: Header, place: object) -> tuple[Array, Array]:
    """The rows' line numbers, and their cells as [columns, rows]."""
    width, lowered = len(header.names), [name.lower() for name in header.names]
    needed = max(index for index, name in enumerate(lowered) if name) + 1
    lines = []

    def rows() -> Iterator[list[str]]:
        padded = header.names != _WINDOWS_HEADER
        for line, row in records(text, header.separator, place, header.line, padded):
            if not any(cell.strip(UNSEEN) for cell in row):
                continue
            if len(row) != width:
                if len(row) == 1 and row[0].startswith(("#", "```")):
                    continue
                if len(row) < needed or any(tidy(row[width:])):
                    raise InputError(
                        f"{place}, line {line}, has {len(row)} cells, but the table has {needed} "
                        "columns. Mend or drop that line, and check whether the file is cut short."
                    )
                row = (row + [""] * width)[:width]
            # Files that were joined end to end repeat their header.
            last = row[needed - 1].strip(UNSEEN).lower()
            if last != lowered[needed - 1] or [cell.lower() for cell in tidy(row)] != lowered:
                lines.append(line)
                yield row

    remaining, blocks = rows(), []
    while block := list(itertools.islice(remaining, max(1, _BLOCK_CELLS // width))):
        blocks.append(np.array(block, TEXT).T)
    if not blocks:
        raise InputError(f"{place} has no rows below its header on line {header.line}. Add some.")
    return np.array(lines), np.concatenate(blocks, axis=1)
