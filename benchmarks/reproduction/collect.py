"""Boils a finished run down to the few figures that are committed."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedrt
from fedrt.base.toml import Layer
from fedrt.launcher.prepare import load_job
from fedrt.launcher.start import saved_layers
from fedrt.results.stored import StoredRun
from fedrt.studies.figures import Entry
from fedrt.studies.runs import read_run

from .results import ACCURACIES, Record

LEVELS = {"clients": "clients", "data_ratio": "partition.fraction", "alpha": "partition.alpha"}
TEST_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
BYTES_A_PARAMETER = 4


def records_of(folder: Path, table: str) -> list[Record]:
    return [_rounded(_record(entry, table)) for entry in Entry.all_of(read_run(folder))]


def records_of_failure(folder: Path, table: str) -> list[Record]:
    """A run that diverges would do so again, so that is its result. Other failures have none."""
    if not StoredRun(folder).diverged:
        return []
    run = read_run(folder)
    cases = (_case(entry.method, entry.config, table) for entry in Entry.all_of(run))
    return [_rounded(case) | {"diverged": run.diverged} for case in cases]


def machine_of(folder: Path) -> str:
    summary = fedrt.load(folder).summary
    hardware, versions = summary["hardware"], summary["versions"]
    processor = f"{hardware['cores']} cores of {hardware['cpu']} with {hardware['instructions']}"
    parts = [processor, *hardware["gpus"]]
    return ", ".join([*parts, f"fedrt {versions['fedrt']}", f"torch {versions['torch']}"])


def _case(method: str, config: Layer, table: str) -> Record:
    record: Record = {"method": method, "seed": config["seed"]}
    if table in LEVELS:
        record["level"] = config[LEVELS[table]]
    elif table in ("thresholds", "sample_rate", "metric"):
        record["partition"] = config["partition.name"]
        record["level"] = config.get("partition.alpha", config.get("partition.classes"))
        record["epochs"] = config["local.epochs"]
        if table == "sample_rate":
            record["sample_rate"] = config["cohort"] / config["clients"]
    return record


def _record(entry: Entry, table: str) -> Record:
    record = _case(entry.method, entry.config, table)
    if table in ("cost", "one_round"):
        # After so few rounds, or on random data, accuracy says nothing.
        last = entry.run.rounds[-1]
        record["seconds"] = last.training_seconds
        if last.payload:
            record["traffic_params"] = last.payload / last.cohort / BYTES_A_PARAMETER
        return record
    record |= {figure: entry.figures[figure] for figure in ACCURACIES}
    if table == "metric":
        record["last_rounds"] = list(entry.curve("global_accuracy").values())[-10:] or None
        record["partial_test"] = _partial_test(entry)
    if table == "main" and (curve := list(entry.curve("validation_accuracy").values())):
        record["rounds_to_settle"] = next(
            n for n, v in enumerate(curve, 1) if v >= 0.95 * curve[-1]
        )
        record["largest_fall"] = float(np.max(np.maximum.accumulate(curve) - curve))
    return record


def _partial_test(entry: Entry) -> list[float]:
    """The accuracy on the first part of the test data, for each of TEST_SHARES."""
    result, job = fedrt.load(entry.run.folder), load_job(saved_layers(entry.run.folder, {}))
    dataset = job.dataset

    def accuracies(model: torch.nn.Module, rows: Any) -> list[float]:
        inputs = torch.tensor(dataset.test.inputs[rows], dtype=torch.float32)
        if dataset.scale:
            scale, shift = (torch.tensor(v).view(-1, 1, 1) for v in (dataset.scale, dataset.shift))
            inputs = inputs * scale + shift
        with torch.no_grad():
            guesses = torch.cat([model(batch).argmax(1) for batch in inputs.split(500)])
        hits = guesses.numpy() == dataset.test.labels[rows]
        return [100 * float(hits[: max(int(s * len(hits)), 1)].mean()) for s in TEST_SHARES]

    if not entry.tuned:
        return accuracies(result.model(), np.arange(len(dataset.test)))
    clients = [
        accuracies(result.personal_model(client), np.sort(job.partition.rows(client, "test")))
        for client in range(job.partition.clients)
    ]
    return [statistics.fmean(column) for column in zip(*clients, strict=True)]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(own) for key, own in value.items() if own is not None}
    if isinstance(value, list):
        return [_rounded(own) for own in value]
    return round(value, 3) if isinstance(value, float) else value
