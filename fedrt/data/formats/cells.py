"""Reads numbers and gaps from a table's cells as spreadsheets in any country write them."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.raw import Array, is_text

# With fewer rows than this, any column can look like an identifier by chance.
ENOUGH_ROWS = 8
_GAPS = {"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>"}
# Among numbers, what statistics packages, databases and failed formulas write is a gap too.
NO_NUMBERS = _GAPS | {"-", ".", "..", "--", "–", "—", "n.a.", "\\n", "#div/0!", "#num!", "#value!"}
_DECORATION = re.compile(r"^[$€£¥₹]\s*|\s*[$€£¥₹]$|(?<=^[-+])[$€£¥₹]")
_STYLES = {
    style: re.compile(
        rf"[-+]?(?P<whole>[1-9][0-9]{{0,2}}(?:[{group}\s'’][0-9]{{2,3}})*[{group}\s'’][0-9]{{3}}"
        rf"|[0-9]*)(?:[{mark}](?P<part>[0-9]*))?(?P<power>[eE][-+]?[0-9]+)?"
    )
    for style, mark, group in (("point", ".", ","), ("comma", ",", "."))
}


@dataclass(frozen=True)
class Readings:
    """A column's values with a decimal point and with a decimal comma. NaN marks other text."""

    point: Array
    comma: Array

    @property
    def proves(self) -> set[str]:
        """The decimal marks that some cell cannot be read without."""
        point, comma = np.isnan(self.point), np.isnan(self.comma)
        evidence = {"point": comma & ~point, "comma": point & ~comma}
        return {style for style, cells in evidence.items() if cells.any()}


def _plain(cells: Array) -> tuple[Array, set[str]] | None:
    """The quick way, for bare numbers that read only one way: them, and their decimal mark."""
    if (np.strings.find(cells, "_") >= 0).any():
        return None
    marks = {
        style: np.strings.find(cells, mark) for style, mark in (("point", "."), ("comma", ","))
    }
    used = {style for style, places in marks.items() if (places >= 0).any()}
    for style in used:
        # With three digits after it every time, the mark may group thousands.
        grouping = (np.strings.str_len(cells) - marks[style] == 4) | (marks[style] < 0)
        if len(used) > 1 or (grouping.all() and not np.strings.startswith(cells, "0").any()):
            return None
    try:
        pointed = np.strings.replace(cells, ",", ".") if "comma" in used else cells
        return pointed.astype(np.float64), used
    except ValueError:
        return None


def both_ways(cells: Array) -> Readings:
    listed = cells.tolist()
    values = {cell: (_number(cell, "point"), _number(cell, "comma")) for cell in set(listed)}
    return Readings(*np.array([values[cell] for cell in listed]).T)


def is_number(cell: str) -> bool:
    return not all(np.isnan(_number(cell, style)) for style in _STYLES)


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def gaps(cells: Array, spellings: Collection[str] = _GAPS) -> Array:
    if not is_text(cells):
        return np.asarray(np.isnan(cells))
    listed = cells.tolist()
    absent = {cell for cell in set(listed) if cell.lower() in spellings}
    return np.fromiter(map(absent.__contains__, listed), bool, len(listed))


def are_unique(distinct: int, rows: int) -> bool:
    """Whether so many values tell rows apart, rather than being categories."""
    return distinct > max(ENOUGH_ROWS - 1, 0.8 * rows)


def numbers(
    columns: dict[str, Array], separator: str, decimal: str | None, where: Callable[[int], str]
) -> dict[str, Array]:
    """The columns that hold numbers, all read with one decimal mark. NaN marks a gap."""
    found, spelt = {}, {}
    proven: set[str] = set()
    for name, column in columns.items():
        absent = np.zeros(len(column), bool)
        if not (quick := _plain(column)) and (absent := gaps(column, NO_NUMBERS)).any():
            quick = None if absent.all() else _plain(column[~absent])
        if quick and (not decimal or quick[1] <= {decimal}):
            found[name] = np.full(len(column), np.nan)
            found[name][~absent] = quick[0]
            proven |= quick[1]
            continue
        readings = both_ways(column)
        are_numbers = ~(np.isnan(readings.point) & np.isnan(readings.comma))
        if are_numbers.sum() * 2 >= max(1, (~absent).sum()):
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
                "Set data.decimal=point or data.decimal=comma, or write it in one clear way."
            )
        values = readings.comma if styles == {"comma"} else readings.point
        if (bad := np.isnan(values) & ~gaps(column, NO_NUMBERS)).any():
            row = int(bad.argmax())
            raise InputError(
                f"{where(row)}, has no usable value in column '{name}' ('{column[row]}'; "
                f"{bad.sum():,} of {len(bad):,} rows), which otherwise holds numbers. Mend or "
                "empty those cells, or list the column in data.ignore. If it holds a few codes "
                "rather than measurements, list it in data.categorical."
            )
        found[name] = values
    return found


def _number(cell: str, style: str) -> float:
    if len(cell) > 64:
        return np.nan
    text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    text = text.removeprefix("'").removeprefix('="').removesuffix('"')
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    is_percent = text.endswith("%")
    text = _DECORATION.sub("", text.removesuffix("%").strip())
    match = _STYLES[style].fullmatch(text)
    if not match or not (match["whole"] or match["part"]):
        return np.nan
    sign = "-" if text[0] == "-" else ""
    digits = re.sub(r"[^0-9]", "", match["whole"])
    # Moving the exponent, unlike dividing, makes 7.3% exactly the float that 0.073 is.
    power = int((match["power"] or "e0")[1:]) - 2 * is_percent
    return float(f"{sign}0{digits}.{match['part'] or 0}e{power}")
