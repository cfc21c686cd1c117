"""Finds run folders and reads them, without torch, the data or anyone's code."""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, StrictStr, ValidationError

from fedrt.base.errors import InputError
from fedrt.launcher.settings import Layer, flatten, read_toml
from fedrt.results.files import FORMAT_VERSION
from fedrt.studies.manifest import Manifest

DEEPEST = 4

Count = Annotated[int, Field(ge=0, lt=2**63)]
Percent = Annotated[float, Field(ge=0, le=100)]


class Damaged(InputError):
    """A folder that cannot be read as a run."""


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Traffic(Stored):
    payload_down: Count = 0
    payload_up: Count = 0


class Spent(Stored):
    bytes: Traffic = Field(default_factory=Traffic)
    seconds: dict[str, float] = Field(default_factory=dict)

    @property
    def payload(self) -> int:
        return self.bytes.payload_down + self.bytes.payload_up

    @property
    def training_seconds(self) -> float:
        """Without tests and checkpoints, which are the simulator's costs."""
        apart = self.seconds.get("evaluate", 0) + self.seconds.get("checkpoint", 0)
        return self.seconds.get("total", 0) - apart


class Round(Spent):
    round: Count
    cohort: Count
    train_loss: float | None = None
    test_loss: float | None = None
    accuracy: Percent | None = None
    personalized_accuracy: Percent | None = None
    validation_accuracy: Percent | None = None
    simulated_seconds: float | None = None


class Client(Stored):
    client: Count
    train_size: Count
    test_size: Count
    rounds: Count
    newcomer: bool
    name: str = ""
    class_counts: Json[list[Count]] | None = None
    accuracy: Percent | None = None
    loss: float | None = None
    validation_accuracy: Percent | None = None
    validation_loss: float | None = None
    accuracy_before_finetune: Percent | None = None
    loss_before_finetune: float | None = None
    validation_accuracy_before_finetune: Percent | None = None
    validation_loss_before_finetune: float | None = None


class Summary(Stored):
    format_version: int
    rounds: Count
    global_accuracy: Percent | None
    personalized_accuracy: Percent | None
    final_loss: float | None = None
    validation_accuracy: Percent | None = None
    newcomer_accuracy: Percent | None = None
    epsilon: float | None = None
    parameters: Count | None = None
    personalizes: bool = True
    setup: Spent = Field(default_factory=Spent)
    identity: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)


class _Essentials(Stored):
    format_version: int
    seed: Count
    rounds: Count
    clients: Count
    cohort: Count
    method: StrictStr = Field(alias="algorithm.name")
    epochs: Count = Field(alias="local.epochs")


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    config: Layer
    rounds: list[Round]
    summary: Summary | None
    """None while the run is unfinished."""
    clients: list[Client]
    transform: dict[str, Any]


def read_run(folder: Path) -> Run:
    name = "config.toml"

    def text() -> str:
        return (folder / name).read_text("utf-8-sig")

    try:
        config = flatten(read_toml(folder / name))
        _refuse_later(folder, config)
        _Essentials.model_validate(config)
        name = "rounds.jsonl"
        finished = (folder / "summary.json").exists()
        lines = text().split("\n") if (folder / name).exists() else []
        # A running job may be in the middle of its last line.
        rounds = [_round(line) for line in (lines if finished else lines[:-1]) if line.strip()]
        if not finished:
            return Run(folder, config, rounds, None, [], {})
        name = "summary.json"
        _refuse_later(folder, stored := json.loads(text()))
        summary = Summary.model_validate(stored)
        name = "rounds.jsonl"
        if [own.round for own in rounds] != list(
            range(1, min(summary.rounds, len(rounds) + 1) + 1)
        ):
            raise ValueError(f"it does not hold rounds 1 to {summary.rounds}")
        name = "clients.csv"
        with (folder / name).open(encoding="utf-8-sig", newline="") as file:
            rows = ({k: v for k, v in row.items() if v} for row in csv.DictReader(file))
            clients = [Client.model_validate(row) for row in rows if row]
        name = "transform.json"
        transform = dict(json.loads(text())) if (folder / name).exists() else {}
    except Damaged:
        raise
    except (OSError, ValueError, TypeError, LookupError, RecursionError, csv.Error) as error:
        raise Damaged(f"{folder / name} is not as fedrt wrote it: {_cause(error)}.") from error
    return Run(folder, config, rounds, summary, clients, transform)


def find_runs(paths: Iterable[str | Path]) -> list[Path]:
    """Each run once, in or under these folders, with those that a sweep has yet to start."""
    found: dict[Path, Path] = {}
    for path in (Path(own).expanduser() for own in paths):
        if not path.is_dir():
            raise InputError(
                f"{path} is not a folder. Name run folders, or folders that hold them."
            )
        if not (inside := list(_walk(path, DEEPEST))):
            raise InputError(
                f"There is no run in {path}, or up to {DEEPEST} folders below it. "
                "Name a folder that `fedrt run` or `fedrt sweep` wrote."
            )
        for folder in inside:
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    if (folder / "config.toml").is_file() and any(
        (folder / name).exists() for name in ("rounds.jsonl", "summary.json", ".lock")
    ):
        yield folder
    elif depth:
        yield from (folder / Path(name).name for name in Manifest.read(folder).runs)
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _walk(child, depth - 1)


def _round(line: str) -> Round:
    record = json.loads(line)
    return Round.model_validate(record | {"cohort": len(record["clients"])})


def _refuse_later(folder: Path, stored: dict[str, Any]) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise Damaged(f"{folder} was written by a later fedrt. Upgrade fedrt to read it.")


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")
