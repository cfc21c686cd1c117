"""sweep.json: what the last sweep in a folder meant to run, and what holds for all its sweeps."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedrt.base.errors import InputError
from fedrt.results.files import atomic, to_json

FILE = "sweep.json"


class Manifest(BaseModel):
    format_version: Literal[1, 2] = 2
    select: list[str] = []
    """The keys whose values are chosen on validation data, and any figure that chooses them."""
    metrics: list[str] = []
    """Those that it asked for. Runs that were there before may list them in another order."""
    runs: list[str] = []
    failures: dict[str, str] = {}
    shared: dict[str, dict[str, Any]] = {}
    """For each preset, the settings that one method needs and all get."""
    apart: list[str] = []
    """The keys of the experiment in which the user or a benchmark lets methods differ."""

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            return Manifest.model_validate_json((folder / FILE).read_bytes())
        except FileNotFoundError:
            return Manifest()
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{folder / FILE} is damaged, or is from a later fedrt. "
                "Delete it and run the sweep again, or upgrade fedrt."
            ) from error

    def write(self, folder: Path) -> None:
        with atomic(folder / FILE) as file:
            file.write(to_json(self.model_dump() | {"format_version": 2}, indent=2))


def remembered(sweeps: Iterable[Manifest]) -> list[str]:
    """The words of `select` that these sweeps were given."""
    return list(dict.fromkeys(word for sweep in sweeps for word in sweep.select))
