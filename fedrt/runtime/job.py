"""A configuration with its data loaded and divided: all that a rank needs to start."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedrt
from fedrt.base.errors import InputError
from fedrt.base.references import is_reference, resolve
from fedrt.base.streams import stream
from fedrt.data import Dataset
from fedrt.engine.engine import Engine
from fedrt.engine.feed import Rows
from fedrt.partitions import Partition
from fedrt.partitions.scaling import scale_by_client
from fedrt.results import metrics
from fedrt.results.identity import CODE, Identity
from fedrt.runtime.building import build_engine, load_task
from fedrt.runtime.code import UserCode, digest
from fedrt.runtime.config import Config
from fedrt.scoring import metric_name
from fedrt.simulation.devices import Fleet, Timed
from fedrt.simulation.privacy import Gaussian
from fedrt.tasks import Task
from fedrt.tasks.task import stratified

# Up to this many clients, a run that names no cohort takes them all, and all are validated.
EVERYONE = 100_000
OF_CODE = ("identity", "code", "model_code", "metrics_code")


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    """The one that was chosen, settled for the data and the model."""
    dataset: Dataset
    labelled: Dataset
    """The data as the partition saw it, with the task's classes where it has none of its own."""
    partition: Partition
    notes: tuple[str, ...] = ()

    @staticmethod
    def load(
        config: Config, loaded: tuple[Task, Dataset] | None = None, notes: tuple[str, ...] = ()
    ) -> "Job":
        task, dataset = loaded or load_task(config)
        labelled = stratified(task, dataset) if config.partition.by_label else dataset
        partition = config.partition.split(labelled, config.clients, config.seed)
        notes = notes or (*labelled.notes, *partition.notes)
        return Job(config, task, dataset, labelled, partition, notes)

    def settled(self, config: Config, notes: Sequence[str]) -> "Job":
        """With choices pinned. Its code is the one that is loaded now, whatever is edited later."""
        job = replace(self, config=config, notes=(*self.notes, *notes))
        vars(job).update({name: getattr(self, name) for name in (*OF_CODE, "scaled")})
        return job

    @cached_property
    def scaled(self) -> Dataset:
        """The data as the model sees it."""
        if self.config.data.scale == "pooled":
            return self.dataset
        return scale_by_client(self.dataset, self.partition, self.tests_apart)

    @property
    def tests_apart(self) -> bool:
        """Scaled by clients, a public test set's scores would tell of their rows."""
        return self.privacy is not None and self.public_test

    @property
    def privacy(self) -> Gaussian | None:
        return self.config.privacy if isinstance(self.config.privacy, Gaussian) else None

    @property
    def public_test(self) -> bool:
        """Whether the test examples are no client's."""
        return self.dataset.test.owners is None

    @cached_property
    def members(self) -> int:
        """Clients below this id take part in training; the others are newcomers."""
        share = 1 - Fraction(str(self.config.eval.newcomers))
        return math.floor(share * self.partition.clients)

    def window(self, rounds: int) -> range:
        """The last of so many rounds, which `global_<metric>` averages."""
        return range(1, rounds + 1)[-metrics.window(self.config.eval.window, self.cohort, rounds) :]

    def tests(self, round: int) -> bool:
        """Whether the global model is tested after a round."""
        every = self.config.eval.every
        return round in self.window(self.config.rounds) or bool(every and round % every == 0)

    @cached_property
    def empty_members(self) -> list[int]:
        return sorted(client for client in self.partition.empty if client < self.members)

    @property
    def population(self) -> int:
        return self.members - len(self.empty_members)

    @property
    def cohort(self) -> int:
        config = self.config
        if not self.population:
            raise InputError("No client is left to train. Lower eval.newcomers, or add clients.")
        if config.cohort is None and config.sample_rate is None and self.members > EVERYONE:
            raise InputError(
                f"All {self.members:,} clients would train each round. Set cohort or sample_rate."
            )
        if config.cohort is None:
            share = Fraction(str(config.sample_rate or 1))
            return min(max(math.floor(share * self.members), 1), self.population)
        if config.cohort > self.members:
            raise InputError(
                f"cohort={config.cohort} is more than the {self.members:,} clients that train. "
                "Lower cohort, or raise clients."
            )
        return min(config.cohort, self.population)

    @cached_property
    def test_rows(self) -> Rows:
        """Those that score the global model."""
        sample = self.partition.test_sample
        return np.arange(len(self.dataset.test)) if sample is None else sample

    def validation_rows(self, client: int) -> Rows:
        """Those that score a client. Its method sees only its own."""
        rule = self.config.partition.local_test
        if self.config.eval.validation == "own" or rule not in ("whole", "by_class"):
            return self.partition.rows(client, "validation")
        rows = self._all_validation_rows
        if rule == "whole" or self.labelled.classes is None:
            return rows
        labels = self.labelled.train.labels
        held = [labels[self.partition.rows(client, split)] for split in ("train", "validation")]
        return rows[np.isin(labels[rows], np.concatenate(held))]

    @cached_property
    def _all_validation_rows(self) -> Rows:
        return self._validation_rows_of(range(min(self.members, self.config.eval.clients)))

    @cached_property
    def pooled_validation_rows(self) -> Rows:
        """Those that score the global model."""
        if self.members <= EVERYONE:
            return self._validation_rows_of(range(self.members))
        random = stream(self.config.seed, "validated")
        return self._validation_rows_of(self.draw(random, self.config.eval.clients or 1))

    def _validation_rows_of(self, clients: Sequence[int]) -> Rows:
        return np.concatenate([self.partition.rows(client, "validation") for client in clients])

    @cached_property
    def fleet(self) -> Fleet | None:
        devices = self.config.devices
        return (
            Fleet(devices, self.config.seed, self.members) if isinstance(devices, Timed) else None
        )

    @property
    def charges_steps(self) -> bool:
        return bool(self.fleet and self.fleet.options.charge == "steps")

    def sample(
        self, round: int, count: int, free: Callable[[int], bool] | None = None, draw: int = 0
    ) -> list[int]:
        return self.draw(stream(self.config.seed, round, f"cohort{draw or ''}"), count, free)

    def draw(
        self, random: np.random.Generator, count: int, free: Callable[[int], bool] | None = None
    ) -> list[int]:
        """Costs what the cohort costs, whatever the population. Only `free` clients are taken."""
        # The n-th client with data has the id n, plus the number of empty clients before it.
        gaps = np.array(self.empty_members, np.int64) - np.arange(len(self.empty_members))
        tried = count
        while True:
            drawn = random.choice(self.population, min(tried, self.population), False)
            clients = (drawn + np.searchsorted(gaps, drawn, side="right")).tolist()
            clients = list(filter(free, clients)) if free else clients
            if len(clients) >= count or tried >= self.population:
                return sorted(clients[:count])
            tried *= 2

    def engine(self, device: torch.device) -> Engine:
        engine = build_engine(self.config, self.task, self.scaled, device)
        metrics.require_free(engine.judge.described)
        return engine

    @cached_property
    def identity(self) -> Identity:
        """What must be the same on every host, and when a run is resumed."""
        config, dataset = self.config, self.dataset
        found = {"data": dataset.fingerprint, "split": self.partition.digest()}
        # It is applied to each batch, so the fingerprint of the stored examples misses it.
        found["normalisation"] = digest(np.array([*dataset.scale, *dataset.shift], "<f8").tobytes())
        if split := getattr(config.partition, "path", None):
            found["partition"] = digest(Path(split).expanduser().read_bytes())
        local = config.local
        if local.schedule == "cosine" or (local.schedule == "step" and not local.decay_every):
            found["rounds"] = str(config.rounds)
        if self.fleet:
            rows = [
                sorted(row.model_dump(exclude_none=True).items()) for row in self.fleet.profiles
            ]
            found["devices"] = digest(json.dumps(rows).encode())
        return found | self.code.identity

    @cached_property
    def code(self) -> UserCode:
        config = self.config
        users = _users(config.model.name, config.loss, config.task.name)
        return UserCode.of([type(config.algorithm), *users])

    @cached_property
    def model_code(self) -> str | None:
        """A digest of the code behind a user's model."""
        return _code_digest(self.config.model.name)

    @cached_property
    def metrics_code(self) -> dict[str, str | None]:
        """The same for each metric, in a run that compares its rounds by one."""
        listed = self.config.eval.metrics if self.config.validated_for else None
        return {metric_name(metric): _code_digest(metric) for metric in listed or ()}


def _code_digest(name: Any) -> str | None:
    marks = UserCode.of(_users(name)).identity
    found = {key: mark for key, mark in marks.items() if key.startswith(CODE)}
    return digest(json.dumps(found, sort_keys=True).encode()) if found else None


def _users(*names: Any) -> list[Any]:
    return [resolve(n) for n in names if is_reference(n) and "torchvision:" not in str(n)[:12]]


def versions() -> dict[str, str]:
    return {"fedrt": fedrt.__version__, "torch": str(torch.__version__), "numpy": np.__version__}
