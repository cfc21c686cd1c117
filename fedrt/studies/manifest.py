"""sweep.json: what the last sweep in a folder meant to run, and what failed."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedrt.base.errors import InputError
from fedrt.results.files import atomic, to_json

FILE = "sweep.json"


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    select: list[str] = []
    """The keys whose values are chosen on validation data."""
    runs: list[str] = []
    failures: dict[str, str] = {}

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            return Manifest.model_validate_json((folder / FILE).read_bytes())
        except FileNotFoundError:
            return Manifest()
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{folder / FILE} is damaged, or is from a later fedrt. "
                "Run the sweep again to write it anew, or upgrade fedrt."
            ) from error

    def write(self, folder: Path) -> None:
        with atomic(folder / FILE) as file:
            file.write(to_json(self.model_dump(), indent=2))
