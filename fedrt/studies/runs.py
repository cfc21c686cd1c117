"""Finds run folders, and checks what they hold against the types that a report relies on."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictStr

from fedrt.base.errors import InputError
from fedrt.base.toml import Layer, read_toml
from fedrt.results.disclosure import released
from fedrt.results.metrics import ALWAYS, METRIC_COLUMNS
from fedrt.results.stored import StoredRun
from fedrt.studies.manifest import Manifest

# A report compares these of a private run too, and never shows them.
DIGESTS = ("identity", "split_sha256", "model_code")
DEEPEST = 4
RECORDED = "recorded"
# Where a metric's name goes in the summary's keys.
# fmt: off
IN_SUMMARY = (
    "global_{}", "final_{}", "personalized_{}", "validation_{}", "newcomer_{}", "chance_{}",
)
# fmt: on

Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0)]
Figures = dict[str, float | None]


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Traffic(Stored):
    payload_down: Count = 0
    payload_up: Count = 0

    @property
    def payload(self) -> int:
        return self.payload_down + self.payload_up


class Closing(Traffic):
    """What is spent on the evaluated clients' own models after the last round."""

    client_flops: Amount
    seconds: float
    simulated_seconds: Amount | None


class Spent(Stored):
    client_flops: Amount | None = None
    server_flops: Amount | None = None
    bytes: Traffic = Field(default_factory=Traffic)
    seconds: dict[str, float] = Field(default_factory=dict)

    @property
    def payload(self) -> int:
        return self.bytes.payload

    @property
    def training_seconds(self) -> float:
        """Without tests and checkpoints, which are the simulator's costs."""
        apart = self.seconds.get("evaluate", 0) + self.seconds.get("checkpoint", 0)
        return self.seconds.get("total", 0) - apart


class Round(Spent):
    round: Count
    cohort: Count | None = None
    train_loss: float | None = None
    simulated_seconds: float | None = None
    figures: Figures
    """Such as `global_auc`, and `recorded_drift` for what a method has recorded."""


class Client(Stored):
    client: Count
    train_size: Count
    test_size: Count
    rounds: Count
    newcomer: bool
    name: str = ""
    class_counts: list[Count] | None = None
    scores: Figures


class Scored(Stored):
    higher: bool | None
    unit: str
    per_class: bool = False

    @property
    def better(self) -> int:
        return {True: 1, False: -1, None: 0}[self.higher]


class Summary(Stored):
    rounds: Count
    scored: dict[str, Scored]
    """The lead metric first, and the loss last. Empty where the scores are withheld."""
    scores: Figures = Field(default_factory=dict)
    task: str | None = None
    fairness_metric: str = "loss"
    """The task's own first metric."""
    keep: str = "last"
    best_round: Count | None = None
    epsilon: float | None = None
    parameters: Count | None = None
    personalizes: bool = True
    setup: Spent = Field(default_factory=Spent)
    personalization: Closing | None = None
    finetuning: Closing | None = None
    split_sha256: str | None = None
    model_code: str | None = None
    nondeterministic_operators: list[str] | None = None
    shared_machine: bool | None = None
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
    diverged: int | None
    """The round in which that stopped it."""

    @cached_property
    def recorded(self) -> set[str]:
        figures = {figure.partition("_") for own in self.rounds for figure in own.figures}
        return {name for kind, _, name in figures if kind == RECORDED}

    @cached_property
    def kept_rounds(self) -> list[Round]:
        """Those that led to its final model."""
        summary = self.summary
        return self.rounds[: summary.best_round if summary and summary.keep == "best" else None]


def keeps_secret(config: Layer) -> bool:
    return config.get("privacy.name") == "gaussian" and config.get("privacy.seed") in (None, "none")


def read_run(folder: Path) -> Run:
    """Of a private run, it holds only what has been released, so no report can show more."""
    stored = StoredRun(folder)
    with stored.reading("config.toml") as path:
        _Essentials.model_validate(config := stored.settings)
        if read_toml(path)["format_version"] == 1:
            # Nobody chose it then. Where it matters, the data's digest shows it.
            config.pop("data.lazy", None)
    secret, finished = keeps_secret(config), stored.finished
    figures = stored.summary if finished else {}
    public_test = bool(figures.get("public_test"))
    with stored.reading("rounds.jsonl"):
        records = [
            released(own, public_test) if secret else own | {"cohort": len(own["clients"])}
            for own in stored.rounds
        ]
        rounds = [Round.model_validate(own | {"figures": _figures(own, config)}) for own in records]
    # Seconds depend on whatever ran beside it, and only a summary says that nothing did.
    if not finished or figures.get("shared_machine"):
        rounds = [own.model_copy(update={"seconds": {}}) for own in rounds]
    if not finished:
        return Run(folder, config, rounds, None, [], {}, stored.diverged)
    if secret:
        digests = {key: own for key, own in figures.items() if key in DIGESTS}
        figures = {"scored": {}} | digests | released(figures, public_test)
    with stored.reading("summary.json"):
        summary = _summary(figures)
    with stored.reading("rounds.jsonl"):
        numbers = [own.round for own in rounds]
        if numbers != list(range(1, min(summary.rounds, len(rounds) + 1) + 1)):
            raise ValueError(f"it does not hold rounds 1 to {summary.rounds}")
    with stored.reading("clients.csv"):
        clients = [
            Client.model_validate(own | {"scores": _scores(own, METRIC_COLUMNS, summary.scored)})
            for own in ([] if secret else stored.clients)
        ]
    return Run(folder, config, rounds, summary, clients, stored.transform, None)


def _summary(figures: dict[str, Any]) -> Summary:
    scored = {
        name: own
        | {"per_class": any(type(figures.get(k.format(name))) is list for k in IN_SUMMARY)}
        for name, own in figures["scored"].items()
    }
    scores = _scores(figures, IN_SUMMARY, scored)
    return Summary.model_validate(figures | {"scored": scored, "scores": scores})


def _scores(found: dict[str, Any], patterns: Iterable[str], names: Iterable[str]) -> Figures:
    keys = (pattern.format(name) for pattern in patterns for name in names)
    return {key: own for key in keys if not isinstance(own := found.get(key), list | dict)}


def _figures(record: dict[str, Any], config: Layer) -> Figures:
    """What fedrt has not put there, the method has."""
    record = dict(record)
    scores = record.pop("metrics", {})
    scores = {ALWAYS: record.pop(ALWAYS, None), **scores, "loss": record.pop("test_loss", None)}
    curves = {"personalized_": "eval.personal_every", "validation_": "eval.convergence"}
    ours = tuple(prefix for prefix, key in curves.items() if config.get(key))
    figures = {f"global_{name}": value for name, value in scores.items()} | {
        key if key.startswith(ours) else f"{RECORDED}_{key}": value
        for key, value in record.items()
        if key == "train_loss" or key not in Round.model_fields
    }
    return {key: own for key, own in figures.items() if isinstance(own, int | float | None)}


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
        sweep = Manifest.read(folder)
        yield from (folder / Path(name).name for name in (*sweep.runs, *sweep.failures))
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _walk(child, depth - 1)
