"""Reads numbers from a table's cells as spreadsheets in any country write them."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from fedrt.data.raw import Array

_MISSING = ["", "?", "-", "na", "n/a", "nan", "null", "#n/a", "<na>"]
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


def plain(cells: Array) -> tuple[Array, set[str]] | None:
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


def missing(cells: Array) -> Array:
    listed = cells.tolist()
    absent = {cell for cell in set(listed) if cell.lower() in _MISSING}
    return np.array([cell in absent for cell in listed])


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
