"""A table's missing values: where they are, and what stands in for them."""

import numpy as np

from fedrt.data.formats import cells
from fedrt.data.raw import Array, Table
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, loose


def of_column(name: str, column: Array, reading: Reading) -> Array:
    """Where gaps are filled, a column of declared categories has none: `NA` may be Namibia."""
    if reading.missing != "drop" and is_declared(name, reading):
        return np.zeros(len(column), bool)
    return cells.gaps(column)


def of_rows(table: Table, reading: Reading) -> Array:
    found = np.zeros(len(table), bool)
    for name, column in table.columns.items():
        found |= of_column(name, column, reading)
    return found


def is_declared(name: str, reading: Reading) -> bool:
    return loose(name) in map(loose, reading.categorical or [])


def fill(values: Array, reading: Reading) -> float:
    """What stands in for a missing number, from those that are there."""
    return float(np.mean(values) if reading.missing == "mean" else np.median(values))


def counted(tables: list[Table], names: list[str], reading: Reading) -> str:
    """Those of the columns that have gaps, and how many."""
    counts = {
        name: sum(of_column(name, table.columns[name], reading).sum() for table in tables)
        for name in names
    }
    return listed([f"{name} ({count:,})" for name, count in counts.items() if count])
