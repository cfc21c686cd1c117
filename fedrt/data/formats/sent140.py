"""Sentiment140's own files: polarity, id, date, query, user and text, without a header."""

import csv
import re
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import open_text
from fedrt.data.raw import TEXT, Raw, Rows
from fedrt.data.reading import Reading

FIRST_ROW = re.compile(r'"?[024]"?([,;\t])"?\d+"?\1"?\w{3} \w{3} \d\d \d\d:')


def read(path: Path, reading: Reading) -> Raw:
    labels, users, tweets = [], [], []
    with open_text(path) as file:
        first = FIRST_ROW.match(file.read(1000).lstrip())
        file.seek(0)
        rows = csv.reader(file, delimiter=first[1] if first else ",")
        for row in rows:
            if not "".join(row).strip():
                continue
            if len(row) < 6 or any(row[6:]) or row[0].strip() not in ("0", "2", "4"):
                raise InputError(
                    f"{path}, line {rows.line_num}, is not Sentiment140's six cells that start "
                    "with 0, 2 or 4. Mend that line, or fetch the file again if it is cut short."
                )
            labels.append(row[0].strip() == "4")
            users.append(row[4].strip())
            tweets.append(row[5])
    return Raw(Rows(np.array(tweets, TEXT), np.array(labels), np.array(users, TEXT)), classes=2)
