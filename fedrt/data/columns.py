"""Turns a table's columns into features, with statistics from the training rows alone."""

import re
import zlib
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.base.limits import memory_bytes
from fedrt.data import gaps
from fedrt.data.arrays import Encoded
from fedrt.data.formats import cells
from fedrt.data.labels import number_names
from fedrt.data.raw import Array, Table, is_text
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed

MAX_CATEGORIES = 1000
HASH_BITS = 32
MAX_FEATURE_BYTES = 32 << 30
_DATE = re.compile(r"\d{1,4}[-/. ]+(\d\d?|[A-Za-z]{3,9})[-/. ]+\d{1,4}|[A-Za-z.]{3,9} \d\d?, \d{4}")


def encode(train: Table, test: Table, reading: Reading, place: str) -> Encoded:
    notes, fitted = [], set()
    plans: list[dict[str, Any]] = []
    for name, whole in train.columns.items():
        column = whole[~gaps.of_column(name, whole, reading)]
        insisted = reading.features or gaps.is_declared(name, reading)
        if not len(column) and (is_text(column) or reading.scale == "pooled"):
            notes.append(f"Column '{name}' is left out: no training row has a value.")
            fitted.add("ignore")
        elif not insisted and (reason := _identifies_rows(column if is_text(column) else whole)):
            notes.append(f"Column '{name}' is left out: {reason}. data.features can bring it back.")
            fitted.add("ignore")
        elif is_text(column) and reading.text == "hashed":
            plans.append({"name": name, "hash_bits": HASH_BITS})
            notes.append(f"Column '{name}' is hashed into {HASH_BITS} features.")
        elif is_text(column):
            fitted.add("text")
            categories = number_names(column)[1]
            if len(categories) > MAX_CATEGORIES:
                raise InputError(
                    f"Column '{name}' of {place} has {len(categories):,} categories, and the "
                    f"limit is {MAX_CATEGORIES:,}. Group them, or list the column in data.ignore."
                )
            plans.append({"name": name, "categories": categories})
            notes.append(f"Column '{name}' is one-hot encoded in {len(categories)} categories.")
            tested = test.columns[name][~gaps.of_column(name, test.columns[name], reading)]
            if unseen := sorted(set(tested.tolist()) - set(categories)):
                notes.append(
                    f"{len(unseen)} of its test values, such as '{unseen[0]}', "
                    "are in no training row and become zeros."
                )
        else:
            plans.append({"name": name} | _filled_and_scaled(whole, column, reading))
            fitted |= {"scale"} if reading.scale == "pooled" else set()
            if not reading.features and _distinct_integers(whole):
                notes.append(
                    f"Column '{name}' is used, though no two rows share its whole numbers. "
                    "If it is an identifier, list it in data.ignore."
                )
    if not plans:
        raise InputError(f"{place} has no column left to learn from. {' '.join(notes)}")
    used = [plan["name"] for plan in plans]
    notes.append(f"The features come from {len(plans):,} columns: {listed(used)}.")
    if counts := gaps.counted([train, test], used, reading):
        whose = "the" if reading.scale == "pooled" else "each client's"
        notes.append(
            f"Missing numbers are filled with the {reading.missing} of {whose} training rows, "
            f"and missing categories become zeros; see data.missing. The gaps: {counts}."
        )
    both = [apply(plans, table, reading, place) for table in (train, test)]
    transform = {"columns": plans, "missing": reading.missing}
    return Encoded(both[0], both[1], None, None, transform, tuple(notes), tuple(sorted(fitted)))


def scaling(values: Array, reading: Reading) -> dict[str, Any]:
    """Scaling within clients waits for the partition."""
    if reading.scale == "client":
        return {"scale": "client"}
    # A constant column's deviation is rounding error, which must not be blown up.
    spread = float(values.std()) if values.min() < values.max() else 1.0
    return {"mean": float(values.mean()), "std": spread}


def _filled_and_scaled(column: Array, present: Array, reading: Reading) -> dict[str, Any]:
    if reading.scale == "client" or reading.missing in ("drop", "refuse"):
        return scaling(column, reading)
    fill = gaps.fill(present, reading)
    return {"fill": fill} | scaling(np.where(np.isnan(column), fill, column), reading)


def width_of(plan: dict[str, Any]) -> int:
    """The number of features that a column becomes."""
    return int(plan.get("hash_bits", len(plan.get("categories", [None]))))


def _distinct_integers(column: Array) -> bool:
    whole = len(column) >= cells.ENOUGH_ROWS and (column == np.floor(column)).all()
    return bool(whole and len(np.unique(column)) == len(column))


def _identifies_rows(column: Array) -> str | None:
    if is_text(column):
        if all(_DATE.match(cell) for cell in set(column.tolist())):
            return "it holds dates"
        nearly_unique = cells.are_unique(len(set(column.tolist())), len(column))
        return "nearly every row has its own text" if nearly_unique else None
    if not _distinct_integers(column):
        return None
    steps = np.diff(column)
    counts = (steps > 0).all() or (steps < 0).all() or np.ptp(column) < 2 * len(column)
    return "it numbers the rows" if counts else None


def apply(plans: list[dict[str, Any]], table: Table, reading: Reading, place: str) -> Array:
    widths = [width_of(plan) for plan in plans]
    if reading.shape and np.prod(reading.shape) != sum(widths):
        raise InputError(
            f"{place} has {sum(widths)} features. data.shape cannot be {reading.shape}."
        )
    # Numbers that are scaled later must keep their digits until then.
    dtype = np.float32 if reading.scale == "pooled" else np.float64
    room = min(MAX_FEATURE_BYTES, memory_bytes())
    if np.dtype(dtype).itemsize * len(table) * sum(widths) > room:
        raise InputError(
            f"{place} makes {sum(widths):,} features for each of {len(table):,} rows, more than "
            f"{room / 2**30:.3g} GiB. Leave out columns with data.ignore."
        )
    features: Array = np.zeros((len(table), sum(widths)), dtype, order="F")
    for plan, end, width in zip(plans, np.cumsum(widths), widths, strict=True):
        column = table.columns[plan["name"]]
        if "categories" in plan:
            position = {name: i for i, name in enumerate(plan["categories"], end - width)}
            hot = np.array([position.get(cell, -1) for cell in column.tolist()])
            features[np.flatnonzero(hot >= 0), hot[hot >= 0]] = 1
        elif "hash_bits" in plan:
            # All the bits, since two of a few categories would often fall into one bucket.
            hashes = np.array([zlib.crc32(cell.encode()) for cell in column.tolist()])
            bits = hashes[:, None] >> np.arange(width) & 1
            features[:, end - width : end] = (2 * bits - 1) / width**0.5
            features[gaps.of_column(plan["name"], column, reading), end - width : end] = 0
        else:
            column = np.where(np.isnan(column), plan.get("fill", np.nan), column)
            features[:, end - 1] = (column - plan.get("mean", 0)) / plan.get("std", 1)
    return features.reshape(-1, *reading.shape) if reading.shape else features
