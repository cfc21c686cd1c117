"""Sentiment140's own files: polarity, id, date, query, user and text, without a header."""

import re
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import open_text
from fedrt.data.formats.records import records
from fedrt.data.raw import TEXT, Raw, Rows
from fedrt.data.reading import Reading

FIRST_ROW = re.compile(r'"?[024]"?([,;\t])"?\d+"?\1"?\w{3} \w{3} \d\d \d\d:')


def read(path: Path, reading: Reading) -> Raw:
    polarities, users, tweets = [], [], []
    with open_text(path) as file:
        first = FIRST_ROW.match(file.read(1000).lstrip())
        file.seek(0)
        for line, row in records(file, first[1] if first else ",", path):
            if not "".join(row).strip():
                continue
            if len(row) < 6 or any(row[6:]) or row[0].strip() not in ("0", "2", "4"):
                raise InputError(
                    f"{path}, line {line}, is not Sentiment140's six cells that start "
                    "with 0, 2 or 4. Mend that line, or fetch the file again if it is cut short."
                )
            polarities.append(int(row[0]))
            users.append(row[4].strip())
            tweets.append(row[5])
    return _signed(Rows(np.array(tweets, TEXT), np.array(polarities), np.array(users, TEXT)), path)


def _signed(rows: Rows, path: Path) -> Raw:
    """Polarity 0 is negative and 4 positive. Only the test file has 2, for neutral."""
    neutral = rows.labels == 2
    note = f"{neutral.sum():,} neutral tweets of {path.name} are left out."
    rows = Rows(rows.inputs, rows.labels == 4, rows.owners).take(~neutral)
    return Raw(rows, classes=2, notes=(note,) if neutral.any() else ())
