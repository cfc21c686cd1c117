"""Tells a file's format from its content, and picks the reader."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedrt.base.errors import InputError
from fedrt.data.catalog import Known
from fedrt.data.formats import npz
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading


@dataclass(frozen=True)
class Found:
    paths: list[Path]
    read: Callable[[], Raw]


def find(reading: Reading, known: Known) -> Found:
    if not reading.path or not Path(reading.path).is_file():
        raise InputError(f"There is no file {reading.path}. Check data.path.")
    path = Path(reading.path)
    return Found([path], lambda: npz.read(path, reading))
