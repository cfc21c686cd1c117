"""A simulated device: some rows of the data and a stored state, for the length of one visit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from fedrt.base.streams import stream
from fedrt.engine.direct import is_affine
from fedrt.engine.effort import Effort, Pass
from fedrt.engine.engine import Engine
from fedrt.engine.feed import Rows
from fedrt.engine.judge import Verdict
from fedrt.engine.training import Training, relabel
from fedrt.partitions import Split
from fedrt.plugin.device import Device, Predictions, Trained
from fedrt.plugin.layout import Layout
from fedrt.plugin.messages import Mixture
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights
from fedrt.runtime.driver import wait_for
from fedrt.runtime.job import Job
from fedrt.transport.packing import Packet, unpack

Scored = Literal["validation", "test"]


@dataclass
class Site:
    """What the devices in one process share."""

    job: Job
    engine: Engine
    initial: Weights

    def layout(self, architecture: str) -> Layout:
        return self.engine.architecture(architecture).layout

    def unpack(self, packet: Packet) -> Any:
        return unpack(packet, self.layout, self.engine.device)

    def start(self, client: int) -> Weights:
        if self.job.config.personal_init == "shared":
            return self.initial.clone()
        return self.engine.new_model("", "client", client)


class SimulatedDevice(Device):
    def __init__(
        self,
        site: Site,
        id: int,
        round: int,
        rows: Callable[[Split], Rows],
        role: str,
        hide_labels: bool = False,
    ) -> None:
        self._site, self._engine, self._config = site, site.engine, site.job.config
        self._rows, self._hide_labels = rows, hide_labels
        self._train_rows = rows("train")
        self.id, self.round, self.role, self.size = id, round, role, len(self._train_rows)
        self.state = {}
        self.local = self._config.local.in_round(round, self._config.rounds)
        self.local_model = None
        self.steps = 0
        self.loss_sum = 0.0
        self.effort = Effort()
        self.budget: float | None = None
        """The most that the clock may charge the whole visit for, in plain steps."""
        self.flip_labels = False

    @property
    def key(self) -> tuple[int | str, ...]:
        return self._config.seed, self.round, self.id, self.role

    async def train(self, model: Weights, rule: Rule | None = None, **options: Any) -> Trained[Any]:
        training = self._training(model, rule or Rule(), **options)
        if self.budget is not None:
            training = self._within_budget(training, await self._charge_a_step(training))
        trained = await wait_for(training)
        self.local_model = trained.weights
        if trained.steps:
            self.steps += trained.steps
            self.loss_sum += trained.loss * trained.steps
        return trained

    async def predict(self, model: Weights, split: Split = "train") -> Predictions:
        rows = self._rows(self._open(split))
        predictions = self._engine.predict(model, self._engine.training_data, rows)
        batches, rest = divmod(len(predictions.labels), self.local.batch_size)
        self.effort.add(Pass(model.architecture, False), [self.local.batch_size] * batches + [rest])
        if self._hide_labels:
            blank = predictions.labels * 0
            return Predictions(predictions.logits, predictions.losses * 0, blank)
        return predictions

    def score(self, model: Weights | Mixture, split: Scored) -> Verdict:
        """For the runtime, which alone may ask for the test split."""
        engine = self._engine
        if split == "test":
            return engine.judge.verdict(engine.tally(model, engine.test_data, self._rows(split)))
        rows = self._site.job.validation_rows(self.id)
        return engine.judge.verdict(engine.tally(model, engine.training_data, rows))

    @property
    def initial(self) -> Weights:
        return self._site.start(self.id)

    def new_model(self, architecture: str = "") -> Weights:
        return self._engine.new_model(architecture, "client", self.id)

    def random(self, purpose: str) -> np.random.Generator:
        return stream(*self.key, "method", purpose)

    def examples(self, split: Split = "train") -> tuple[Tensor, Tensor]:
        inputs, labels = self._engine.training_data.read(self._rows(self._open(split)))
        return inputs, self._relabel(labels)

    def module(self, model: Weights) -> nn.Module:
        architecture = self._engine.architecture(model.architecture)
        return self.effort.follow(architecture.instantiate(model), architecture.layout)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        training = self._training(self._site.initial, Rule())
        training = self._within_budget(training, self.local.accumulate)
        for inputs, labels in self._engine.batches(training):
            yield inputs, self._relabel(labels)

    def costs(self) -> dict[str, Any]:
        """Of all that the method has run on this device so far."""
        flops = self._engine.flops.of(self.effort)
        return {"flops": flops, "passes": self._passes, "seconds": self.effort.seconds}

    @property
    def _passes(self) -> float:
        """For the clock, to which no step is less than a plain one."""
        return max(self.effort.passes, self.steps)

    async def _charge_a_step(self, training: Training) -> float:
        """Only a step shows what a rule of its own runs, so one is tried and thrown away."""
        is_plain = is_affine(training.rule) and training.local.accumulate == 1
        if is_plain or self._site.job.charges_steps:
            return 1
        trial = replace(training, local=training.local.replace(steps=1), effort=Effort())
        await wait_for(trial)
        return max(trial.effort.passes, 1)

    def _within_budget(self, training: Training, charge: float) -> Training:
        """A visit takes at least one step."""
        if self.budget is None:
            return training
        spent = self.steps if self._site.job.charges_steps else self._passes
        fit = max(math.floor((self.budget - spent) / charge + 1e-9), 0 if self.steps else 1)
        return replace(training, local=training.local.replace(steps=min(training.steps, fit)))

    def _relabel(self, labels: Tensor) -> Tensor:
        classes = self._engine.dataset.classes or 0
        return relabel(labels, classes, self._hide_labels, self.flip_labels)

    def _training(
        self,
        model: Weights,
        rule: Rule,
        only: Weights | None = None,
        extras: Tensor | None = None,
        resume: dict[str, Any] | None = None,
        role: str = "",
        **changes: Any,
    ) -> Training:
        if extras is not None and len(extras) != self.size:
            raise ValueError(f"extras has {len(extras)} rows for {self.size} training examples.")
        local, key = self.local.replace(**changes), (*self.key, "batches", role)
        rows, labels = self._train_rows, (self._hide_labels, self.flip_labels)
        return Training(model, rule, local, rows, key, only, extras, resume, *labels, self.effort)

    @staticmethod
    def _open(split: Split) -> Split:
        if split not in ("train", "validation"):
            raise ValueError(
                f"A method may read the splits 'train' and 'validation', not '{split}'."
            )
        return split
