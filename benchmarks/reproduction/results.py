"""The compact results that are committed, and the published figures in the same terms.

published.csv has FedZoo-Bench's Tables IV to VI and FedBench's Tables 3 to 7, as printed.
"""

import csv
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.results.files import atomic

FORMAT_VERSION = 1
ACCURACIES = ("global_accuracy", "personalized_accuracy", "fairness_std", "newcomer_accuracy")
Record = dict[str, Any]


class NotRun(LookupError):
    pass


@dataclass(frozen=True)
class Results:
    """A record is one method under one seed. In the published ones, it is the mean over seeds."""

    records: list[Record]

    def where(self, **wanted: Any) -> "Results":
        return Results([r for r in self.records if all(r.get(k) == v for k, v in wanted.items())])

    def values(self, name: str) -> list[Any]:
        return [record[name] for record in self.records if record.get(name) is not None]

    @property
    def always_diverged(self) -> bool:
        return 0 < len(self.values("diverged")) == len(self.records)

    def distinct(self, name: str) -> list[Any]:
        return list(dict.fromkeys(self.values(name)))

    def mean(self, figure: str, **wanted: Any) -> float:
        if not (values := self.where(**wanted).values(figure)):
            raise NotRun
        return statistics.fmean(values)

    def by_method(self, figure: str, methods: Iterable[str]) -> dict[str, float]:
        return {method: self.mean(figure, method=method) for method in methods}


def published() -> Results:
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        return Results(
            [
                {
                    "table": row["table"],
                    "preset": row["preset"],
                    "level": float(row["level"]) if row["level"] else None,
                    "method": row["method"],
                    row["figure"]: float(row["mean"]),
                    "std": float(row["std"]) if row["std"] else None,
                }
                for row in csv.DictReader(file)
            ]
        )


def path_of(folder: Path, study: str) -> Path:
    return folder / f"reproduction-{study}.json"


def read_study(path: Path) -> dict[str, Any]:
    study: dict[str, Any] = json.loads(path.read_bytes())
    if study["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path} has format {study['format_version']}, not {FORMAT_VERSION}.")
    return study


def write_study(path: Path, study: dict[str, Any]) -> None:
    """A line a record, so that a commit shows which runs are new."""
    head = {"format_version": FORMAT_VERSION} | {k: v for k, v in study.items() if k != "records"}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    records = ",\n".join(json.dumps(record) for record in study["records"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(("{\n" + ",\n".join([*lines, f'"records": [\n{records}\n]']) + "\n}\n").encode())


def read_all(folder: Path) -> list[dict[str, Any]]:
    return [read_study(path) for path in sorted(folder.glob(path_of(Path(), "*").name))]


def pooled(studies: Iterable[dict[str, Any]]) -> Results:
    """Each record with what its study says of all of its records."""
    shared = ("study", "table", "preset", "scale", "variant")
    records = [{k: own[k] for k in shared} | r for own in studies for r in own["records"]]
    dead = {own["run"] for own in records if own["scale"] == "full" and _at_chance(own)}
    return Results([_as_diverged(own) if own.get("run") in dead else own for own in records])


def _at_chance(record: Record) -> bool:
    """A dead network scores exactly one class's share of CIFAR-10's or CIFAR-100's test set."""
    return "run" in record and record.get("global_accuracy") in (10.0, 1.0)


def _as_diverged(record: Record) -> Record:
    """A run whose global model died is in no mean, before or after fine-tuning."""
    return {key: own for key, own in record.items() if key not in ACCURACIES} | {"diverged": True}
