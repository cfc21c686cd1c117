"""Finds a text table's separator and its row of names, below any title."""

import csv
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from fedrt.base.errors import InputError
from fedrt.data.formats import cells, tables
from fedrt.data.formats.records import SEPARATORS, UNSEEN, tidy
from fedrt.data.spelling import listed, loose

MAX_TITLE_LINES = 100
NO_TABLE = (
    "is text, but no table with cells parted by commas, semicolons, tabs or bars, no LEAF JSON, "
    "and no play with SPEAKER: lines. Check data.path"
)


class NoHeader(InputError):
    """Text that is no table, or whose columns have no names."""


class Header(NamedTuple):
    separator: str
    line: int
    names: list[str]
    width: int
    """The number of cells that are not empty."""


def find(top: list[str], label: str | None, place: object) -> Header:
    """The first full row that names the label. Failing that, the first of the usual shape."""
    rows = _candidates(top, place)
    wanted = set(map(loose, [label] if label else tables.LABELS))
    header = None
    for row in rows:
        if not wanted.isdisjoint(map(loose, tidy(row.names))):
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
    if not header:
        shapes = Counter((row.separator, len(row.names)) for row in rows)
        usual = max(shapes, key=lambda shape: (shapes[shape], shape[1]))
        alike = [row for row in rows if (row.separator, len(row.names)) == usual]
        full = max(row.width for row in alike)
        header = next(row for row in alike if row.width * 2 > full)
    header = header._replace(names=tidy(header.names))
    is_named = bool(label) and not wanted.isdisjoint(map(loose, header.names))
    if not is_named and _holds_values(header, rows, wanted):
        raise NoHeader(
            f"{place} seems to have no header: line {header.line} holds values "
            f"({listed([name[:20] for name in header.names], 5)}). Name its {len(header.names)} "
            "columns with data.columns=[...]. If those are names, set data.label to one."
        )
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise InputError(
            f"{place}, line {header.line}, names two columns '{twice[0]}'. Rename one, or set "
            "data.columns if the table has no header."
        )
    return header


def given(top: list[str], names: list[str], place: object) -> Header:
    """The user's names, as if they stood above the first row that is no title."""
    rows = _candidates(top, place)
    fitting = [row for row in rows if len(names) in (row.width, len(row.names))]
    if not fitting:
        raise NoHeader(
            f"data.columns has {len(names)} names, but {place}, line {rows[-1].line}, has "
            f"{len(rows[-1].names)} cells. Name every column, in order."
        )
    if len(set(map(loose, names))) < len(names):
        raise InputError("data.columns has a name twice. Give each column its own.")
    # Decimal commas may make as many cells as the real separator does.
    counts = Counter(row.separator for row in fitting)
    separator = max(counts, key=lambda mark: (counts[mark], mark != ","))
    split = [tidy(text.split(separator)) for text in top]
    # A title is one piece of text, alone on its line.
    start = next(i for i, row in enumerate(split) if any(row[1:]) or cells.is_number(row[0]))
    alike = [row for row in fitting if row.separator == separator]
    first, second = (tidy(row.names) for row in (alike * 2)[:2])
    if list(map(loose, first[: len(names)])) == list(map(loose, names)):
        return Header(separator, alike[0].line, names, len(names))
    above = [ours for ours, next_ in zip(first, second, strict=False) if cells.is_number(next_)]
    if above and not any(cells.is_number(c) or c.lower() in cells.NO_NUMBERS for c in above):
        raise InputError(
            f"{place}, line {alike[0].line}, is a header with other names than data.columns. "
            "Remove data.columns, or delete that line."
        )
    return Header(separator, start, names, len(names))


def _candidates(top: list[str], place: object) -> list[Header]:
    rows = []
    for line, text in enumerate(top, 1):
        for separator in (mark for mark in SEPARATORS if mark in text):
            with suppress(csv.Error):
                names = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                if len(names) > tables.MAX_COLUMNS:
                    raise InputError(f"{place} has over {tables.MAX_COLUMNS:,} columns. Use .npz.")
                width = sum(bool(name.strip(UNSEEN)) for name in names)
                rows += [Header(separator, line, names, width)] if width > 1 else []
    if not rows:
        raise NoHeader(f"{place} {NO_TABLE}.")
    return rows


def _holds_values(header: Header, rows: list[Header], labels: set[str]) -> bool:
    """Whether the row is like those below it, rather than their names."""
    named = [i for i, name in enumerate(header.names) if loose(name) in labels]
    shape = header.separator, len(header.names)
    below = [
        row.names
        for row in rows
        if row.line > header.line and (row.separator, len(row.names)) == shape
    ]

    def recurs(i: int) -> bool:
        """Files that were joined end to end repeat their whole header, which does not count."""
        same = (row for row in below if row[i].strip(UNSEEN) == header.names[i])
        return any(tidy(row) != header.names for row in same)

    if named and not recurs(named[0]):
        return False
    # Names may be numbers, as years are, and a column called y may hold y and n.
    others = (i for i, name in enumerate(header.names) if name and i not in named)
    return any(cells.is_number(header.names[i]) or (not named and recurs(i)) for i in others)
