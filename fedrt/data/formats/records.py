"""Splits lines into cells."""

import csv
import itertools
import unicodedata
from collections.abc import Iterable, Iterator

from fedrt.base.errors import InputError

SEPARATORS = ",;\t|"
UNSEEN = " \t\r\n\xa0\u202f\ufeff\u200b\x1a"


def records(
    lines: Iterable[str], separator: str, place: object, skip: int = 0, padded: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    # Not pyarrow or pandas: after a stray quotation mark, they fold the next rows into one cell.
    rest = itertools.islice(lines, skip, None)
    rows = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=padded)
    line = skip + 1
    try:
        for row in rows:
            yield line, row
            line = skip + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{place}, line {line}, cannot be split into cells ({error}). "
            "Check its quotation marks, and whether the file is cut short."
        ) from error


def tidy(row: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", cell.strip(UNSEEN)) for cell in row]
