"""The one reader of run folders. It needs no torch, no data and nobody's code."""

import csv
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedrt.base.errors import InputError
from fedrt.base.toml import Layer, flatten, nest, read_toml
from fedrt.results import versions
from fedrt.results.files import unguard_cell

DIVERGED = "diverged.json"
_FAULTS = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError, csv.Error)


class Damaged(InputError):
    """A folder that cannot be read as a run."""


@dataclass(frozen=True)
class StoredRun:
    """Its files as plain data of the newest format."""

    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    @cached_property
    def settings(self) -> Layer:
        with self.reading("config.toml") as path:
            saved = self._not_later(flatten(read_toml(path)))
            centralized = saved.get("algorithm.name") in versions.CENTRALIZED
            return versions.migrate_settings(
                {versions.renamed(key, centralized): own for key, own in saved.items()}
            )

    @cached_property
    def config(self) -> dict[str, Any]:
        return nest(self.settings)

    @cached_property
    def summary(self) -> dict[str, Any]:
        self._require_finished()
        with self.reading("summary.json") as path:
            return versions.migrate_summary(self._not_later(json.loads(path.read_bytes())))

    @cached_property
    def rounds(self) -> list[dict[str, Any]]:
        with self.reading("rounds.jsonl") as path:
            # A running job may be in the middle of its last line.
            whole = slice(None if self.finished else -1)
            lines = path.read_text("utf-8-sig").split("\n")[whole] if path.exists() else []
            return [versions.migrate_record(json.loads(line)) for line in lines if line.strip()]

    @cached_property
    def clients(self) -> list[dict[str, Any]]:
        self._require_finished()
        with self.reading("clients.csv") as path, path.open(encoding="utf-8-sig", newline="") as f:
            rows = (row for row in csv.DictReader(f, restval="") if any(row.values()))
            return [{column: _value(column, cell) for column, cell in r.items()} for r in rows]

    @cached_property
    def transform(self) -> dict[str, Any]:
        """Empty where a run of format 1 had no global model."""
        with self.reading("transform.json") as path:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @cached_property
    def diverged(self) -> int | None:
        """The round in which a client's NaN or infinity stopped the run, if one did."""
        with self.reading(DIVERGED) as path:
            return int(json.loads(path.read_bytes())["round"]) if path.exists() else None

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Whatever goes wrong inside is this file's fault."""
        try:
            yield self.folder / name
        except Damaged:
            raise
        except _FAULTS as error:
            cause = _cause(error)
            raise Damaged(f"{self.folder / name} is not as fedrt wrote it: {cause}.") from error

    def _require_finished(self) -> None:
        if not self.finished:
            raise InputError(
                f"{self.folder} is unfinished. To go on: {resume_command(self.folder)}"
            )

    def _not_later(self, stored: dict[str, Any]) -> dict[str, Any]:
        if stored["format_version"] > versions.FORMAT_VERSION:
            raise Damaged(f"{self.folder} was written by a later fedrt. Upgrade fedrt to open it.")
        return stored


def resume_command(folder: Path) -> str:
    return f"fedrt resume {shlex.quote(str(folder))}"


def _value(column: str, cell: str) -> Any:
    return unguard_cell(cell) if column == "name" else json.loads(cell or "null")


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")
