"""Writing that a crash cannot leave half done."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fedrt.base import locks

# Apostrophes before the sign count too, so that the guard can be taken off again.
_FORMULA = re.compile(r"'*[-=+@\t\r]")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    locks.require_held()
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(finite(value), indent=indent, allow_nan=False).encode() + b"\n"


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def guard_cell(text: str) -> str:
    """Keeps a spreadsheet from running a CSV file's cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
