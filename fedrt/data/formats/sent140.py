"""Sentiment140's own files: polarity, id, date, query, user and text, without a header."""

import csv
import io
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import open_bytes
from fedrt.data.raw import TEXT, Raw, Rows
from fedrt.data.reading import Reading


def read(path: Path, reading: Reading) -> Raw:
    labels, users, tweets = [], [], []
    with io.TextIOWrapper(open_bytes(path), "latin-1", newline="") as file:
        rows = csv.reader(file)
        for row in filter(any, rows):
            if len(row) != 6:
                raise InputError(
                    f"{path}, line {rows.line_num}, has {len(row)} cells, not Sentiment140's 6. "
                    "Mend that line, or fetch the file again if it is cut short."
                )
            labels.append(row[0].strip('ï»¿"') == "4")
            users.append(row[4])
            tweets.append(row[5])
    return Raw(Rows(np.array(tweets, TEXT), np.array(labels), np.array(users, TEXT)), classes=2)
