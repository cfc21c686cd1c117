"""NumPy archives, and mappings from Python with the same names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading

_INPUTS = ("x", "inputs", "images", "features", "data")
_LABELS = ("y", "labels", "label", "targets", "target")
_CLIENTS = ("client", "clients", "client_id", "client_ids", "owners", "user", "users")


def read(path: Path, reading: Reading) -> Raw:
    with np.load(path, allow_pickle=False) as archive:
        return from_mapping(archive, reading, str(path))


def from_mapping(arrays: Mapping[str, Any], reading: Reading, place: str) -> Raw:
    keys = {str(key).lower(): key for key in arrays}
    used = set()

    def find(stems: tuple[str, ...], split: str) -> Array | None:
        forms = [f"{{}}_{split}", f"{split}_{{}}"] + (["{}"] if split == "train" else [])
        names = (form.format(stem.lower()) for form in forms for stem in stems)
        key = next((keys[name] for name in names if name in keys), None)
        used.add(key)
        return None if key is None else _array(arrays, key, place)

    def rows(split: str) -> Rows | None:
        inputs = find(_INPUTS, split)
        labels = find((reading.label,) if reading.label else _LABELS, split)
        owners = find((reading.client,) if reading.client else _CLIENTS, split)
        if split == "test" and inputs is None and labels is None:
            return None
        lacks_client = reading.client and owners is None and split == "train"
        if inputs is None or labels is None or lacks_client:
            missing = "x" if inputs is None else reading.label or "y"
            missing = missing if inputs is None or labels is None else str(reading.client)
            raise InputError(
                f"{place} has no array '{missing}_{split}', only: {', '.join(map(str, arrays))}. "
                "Name the arrays x_train, y_train, x_test and y_test, or just x and y."
            )
        return Rows(inputs, labels, owners)

    train, test = rows("train"), rows("test")
    assert train is not None
    unused = ", ".join(str(key) for key in arrays if key not in used)
    return Raw(train, test, named=True, notes=(f"Not used: {unused}.",) if unused else ())


def _array(arrays: Mapping[str, Any], key: str, place: str) -> Array:
    try:
        array = np.atleast_1d(np.asarray(arrays[key]))
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"'{key}' of {place} is no plain array: {error}. Save numbers or text of one shape, "
            "for example with .astype(float) or .astype(str)."
        ) from error
    return array.astype(TEXT) if array.dtype.kind in "SU" else array
