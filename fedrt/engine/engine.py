"""A process's means to train and evaluate: the data, the architectures and the loss."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrt.base.errors import InputError
from fedrt.base.streams import derive, seed_torch, seeded
from fedrt.data.dataset import Dataset
from fedrt.engine import arithmetic, direct, kernels, stack
from fedrt.engine.architecture import PROBE_WIDTH, Architecture, Bound
from fedrt.engine.context import Context
from fedrt.engine.feed import Feed, Rows
from fedrt.engine.flops import Flops
from fedrt.engine.losses import Loss
from fedrt.engine.options import EngineOptions
from fedrt.engine.plan import draw
from fedrt.engine.replay import Replay
from fedrt.engine.tracing import Unstackable
from fedrt.engine.training import Training
from fedrt.plugin.device import Predictions, Trained
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights

CPU_TEST_BATCH = 125

Builder = Callable[[str], tuple[nn.Module, list[str]]]
"""From an architecture's name, empty for the run's model, to a new module and its head's layers."""


class Engine:
    def __init__(
        self,
        options: EngineOptions,
        dataset: Dataset,
        build: Builder,
        loss: Any,
        seed: int,
        device: torch.device,
        bfloat16: bool = False,
        test_batch: int | None = None,
        is_built_in: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.test_batch, self.is_built_in = test_batch or CPU_TEST_BATCH, is_built_in
        self.options, self.dataset, self.build = options, dataset, build
        self.seed, self.device, self.bfloat16 = seed, device, bfloat16
        self.obstacles: dict[str, str] = {}
        """For each architecture that runs sequentially against the options, why."""
        self._architectures = {"": self._construct("")}
        self._examined: set[str] = set()
        self.dtype = self._architectures[""].layout.entries[0].dtype
        self.kernel_obstacle: str | None = None
        """Why kernels that would have been used cannot be."""
        self.compiled = self._can_compile()
        self.training_data = Feed(dataset, dataset.train, device, self.dtype, self.compiled)
        self.replay = Replay(self) if device.type == "cuda" else None
        self.loss = Loss(loss, self.compiled, device)
        inputs, labels = self._sample()
        self.flops = Flops(self.architecture, inputs.clone())
        with torch.no_grad(), seeded("probe"):
            self.loss.fit(self.architecture("").module.eval()(inputs), labels)
        self.architecture("").module.train()

    @cached_property
    def test_data(self) -> Feed:
        return Feed(self.dataset, self.dataset.test, self.device, self.dtype, self.compiled)

    def architecture(self, name: str) -> Architecture:
        if name not in self._examined:
            self._architectures[name] = self._architectures.get(name) or self._construct(name)
            self._examined.add(name)
            if self.options.name != "sequential":
                self._stack(name)
        return self._architectures[name]

    def new_model(self, name: str, *key: int | str) -> Weights:
        module, _ = self._build(name, *key)
        layout = self.architecture(name).layout
        return Weights.of(module.to(self.device), layout)

    def train(self, trainings: Sequence[Training]) -> list[Trained[Rule]]:
        """Runs those of one kind together where their architectures allow it."""
        started = time.perf_counter()
        arithmetic.reassert()
        results = direct.train(self, trainings)
        stacks: dict[Hashable, list[Training]] = defaultdict(list)
        for training in sorted(trainings, key=lambda training: -training.steps):
            if not training.steps:
                results[training] = training.untouched()
            elif training not in results:
                stacks[training.kind if self._stacks(training) else training].append(training)
        for members in stacks.values():
            # For random operators other than dropout, which only the sequential network has.
            seed_torch(derive(*members[0].key, members[0].progress["epochs"], "operators"))
            results |= zip(members, self._train_together(members), strict=True)
        seconds = time.perf_counter() - started
        for training in trainings:
            training.effort.seconds += seconds / len(trainings)
        return [results[training] for training in trainings]

    @torch.no_grad()
    def predict(self, model: Weights, feed: Feed, rows: Rows) -> Predictions:
        arithmetic.reassert()
        stacked = model.like(model.flat.to(self.device).contiguous()[None])
        architecture = self.architecture(model.architecture)
        bound = architecture.bind(stacked, None)
        table, places = feed.open(rows)
        labels = table.labels[places]
        if not len(rows):
            empty = stacked.flat.new_empty(0, self.dataset.outputs)
            return Predictions(empty, empty[:, 0], labels)
        logits = direct.predict(self, stacked, table, places)
        if logits is None:
            batches = []
            for own in places.split(self.test_batch):
                inputs = table.inputs(own, None, architecture.channels_last)
                context = Context(1, len(own), False)
                batches.append(self.forward(architecture, bound, inputs, context)[0])
            logits = torch.cat(batches)
        return Predictions(logits, self.loss(logits, labels, Context(1, len(rows), False)), labels)

    def forward(
        self, architecture: Architecture, bound: Bound, inputs: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        if not self.bfloat16:
            return architecture.run(bound, inputs, context)
        # Autocast's cache would hold on to the weights of an earlier step.
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False):
            logits, features = architecture.run(bound, inputs, context)
        return logits.to(self.dtype), features.to(self.dtype)

    def batches(self, training: Training) -> Iterator[tuple[Tensor, Tensor]]:
        if not training.steps:
            return
        table, places = self.training_data.open(training.rows)
        draws = draw(self.dataset, len(places), training.local, training.key, 1, 0)
        for step, size in enumerate(draws.sizes[:, 0]):
            rows = places[draws.examples[step, 0, :size]]
            jitter = None if draws.jitter is None else draws.jitter[step, 0, :size]
            moves = None if jitter is None else torch.from_numpy(jitter).to(self.device)
            yield table.inputs(rows, moves), table.labels[rows]

    def _train_together(self, members: Sequence[Training]) -> list[Trained[Rule]]:
        if self.replay and self._stacks(members[0]) and self.replay.takes(members[0]):
            return self.replay.train(members)
        return stack.train(self, members)

    def _build(self, name: str, *key: int | str) -> tuple[nn.Module, list[str]]:
        with seeded(self.seed, "model", name, *key):
            built = self.build(name)
        arithmetic.reassert()
        return built

    def _can_compile(self) -> bool:
        suits = self.device.type == "cpu" and self.dtype == torch.float32 and not self.bfloat16
        if not suits or self.options.kernel == "torch" or self.options.name == "sequential":
            return False
        self.kernel_obstacle = kernels.obstacle()
        if self.kernel_obstacle and self.options.kernel == "c":
            raise InputError(
                f"engine.kernel=c, but {self.kernel_obstacle}. Or set engine.kernel=torch, which "
                "is slower and rounds differently."
            )
        return not self.kernel_obstacle

    def _construct(self, name: str) -> Architecture:
        module, head = self._build(name)
        types = {p.dtype for p in module.parameters() if p.requires_grad}
        if types not in ({torch.float32}, {torch.float64}):
            found = ", ".join(sorted(map(str, types))) or "none"
            raise InputError(
                f"A model needs trainable parameters, all float32 or all float64; it has {found}."
            )
        return Architecture(module.to(self.device), name, head)

    def _stack(self, name: str) -> None:
        try:
            self._architectures[name].stack(self._sample()[0], self.compiled)
        except Unstackable as reason:
            self.obstacles[name] = str(reason)
            # The launcher has said so already, but it tries only the run's model, and on a CPU.
            if name or self.device.type == "cuda":
                who = name or "The model"
                warnings.warn(f"{who} runs sequentially, because it {reason}.", stacklevel=1)

    def _stacks(self, training: Training) -> bool:
        return all(self.architecture(name).stacks for name in sorted(training.architectures))

    def _sample(self) -> tuple[Tensor, Tensor]:
        rows = np.linspace(0, len(self.dataset.train) - 1, 2 * PROBE_WIDTH).astype(np.int64)
        return self.training_data.read(rows)
