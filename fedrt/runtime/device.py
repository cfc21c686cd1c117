"""A simulated device: some rows of the data and a stored state, for the length of one visit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedrt.base.streams import stream
from fedrt.engine.engine import Engine
from fedrt.engine.feed import Rows
from fedrt.engine.training import Training, relabel
from fedrt.partitions import Split
from fedrt.plugin.device import Device, Predictions, Trained
from fedrt.plugin.layout import Layout
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights
from fedrt.runtime.driver import wait_for
from fedrt.runtime.job import Job
from fedrt.transport.packing import Packet, unpack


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
        self.budget: int | None = None
        """The most steps of the whole visit."""
        self.flip_labels = False

    @property
    def key(self) -> tuple[int | str, ...]:
        return self._config.seed, self.round, self.id, self.role

    async def train(self, model: Weights, rule: Rule | None = None, **options: Any) -> Trained[Any]:
        trained = await wait_for(self._training(model, rule or Rule(), **options))
        self.local_model = trained.weights
        if trained.steps:
            self.steps += trained.steps
            self.loss_sum += trained.loss * trained.steps
        return trained

    async def predict(self, model: Weights, split: Split = "train") -> Predictions:
        predictions = self.score(model, self._open(split))
        if self._hide_labels:
            blank = predictions.labels * 0
            return Predictions(predictions.logits, predictions.losses * 0, blank)
        return predictions

    def score(self, model: Weights, split: Split) -> Predictions:
        """For the runtime, which alone may ask for the test split."""
        feed = self._engine.test_data if split == "test" else self._engine.training_data
        return self._engine.predict(model, feed, self._rows(split))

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
        return self._engine.architecture(model.architecture).instantiate(model)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, labels in self._engine.batches(self._training(self._site.initial, Rule())):
            yield inputs, self._relabel(labels)

    def _relabel(self, labels: Tensor) -> Tensor:
        return relabel(labels, self._engine.dataset.outputs, self._hide_labels, self.flip_labels)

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
        if self.budget is not None:
            left = self.budget - self.steps
            local = local.replace(steps=left if local.steps is None else min(local.steps, left))
        labels = self._hide_labels, self.flip_labels
        return Training(model, rule, local, self._train_rows, key, only, extras, resume, *labels)

    @staticmethod
    def _open(split: Split) -> Split:
        if split not in ("train", "validation"):
            raise ValueError(
                f"A method may read the splits 'train' and 'validation', not '{split}'."
            )
        return split
