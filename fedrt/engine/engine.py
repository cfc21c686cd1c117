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
from fedrt.base.inputs import Inputs, by_row, call_model
from fedrt.base.streams import derive, seed_torch, seeded
from fedrt.data.dataset import Dataset
from fedrt.engine import arithmetic, direct, kernels, stack
from fedrt.engine.architecture import PROBE_WIDTH, Architecture, Bound
from fedrt.engine.context import Context
from fedrt.engine.feed import Feed, LazyFeed, Rows, feed_of
from fedrt.engine.flops import Flops
from fedrt.engine.judge import Judge
from fedrt.engine.losses import Loss
from fedrt.engine.options import EngineOptions
from fedrt.engine.plan import draw
from fedrt.engine.replay import Replay
from fedrt.engine.supply import LazySupply, Supply
from fedrt.engine.tracing import Unstackable
from fedrt.engine.training import Training
from fedrt.plugin.device import Predictions, Trained
from fedrt.plugin.messages import Mixture
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights
from fedrt.scoring import Tally, join
from fedrt.tasks import Classes, Task
from fedrt.tasks.criterion import Criterion

CPU_TEST_BATCH = 125
# The kernels give about this many outputs at a call.
OUTPUTS_AT_ONCE = 1 << 20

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
        task: Task | None = None,
        metrics: Sequence[Any] = (),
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
        self.training_data = feed_of(dataset, dataset.train, device, self.dtype, self.compiled)
        self.replay = Replay(self) if device.type == "cuda" and not dataset.lazy else None
        inputs, labels = self._sample()
        self.flops = Flops(self.architecture, lambda rows: self._sample(rows)[0])
        with torch.no_grad(), seeded("probe"):
            outputs = call_model(self.architecture("").module.eval(), inputs)
            criterion = Criterion(task or Classes(), loss, outputs, labels)
        self.architecture("").module.train()
        self.loss, self._metrics = Loss(criterion, labels, self.compiled), metrics

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.loss, self.dataset, self._metrics)

    @cached_property
    def test_data(self) -> Feed:
        return feed_of(self.dataset, self.dataset.test, self.device, self.dtype, self.compiled)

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
    def predict(self, model: Weights | Mixture, feed: Feed, rows: Rows) -> Predictions:
        """Holds all the outputs, which `tally` does not."""
        batches = list(self._outputs(model, feed, rows))
        if not batches:
            outputs, labels = self.loss.criterion.outputs[:0], self.loss.criterion.targets[:0]
            return Predictions(outputs, outputs.new_empty(0), labels)
        losses, weights = [], []
        for outputs, labels in batches:
            found = self.loss.of_batch(outputs, labels)
            losses.append(self.loss.apart(found, outputs, labels, Context(1, len(found), False)))
            weights += [] if (own := self.loss.weights(labels)) is None else [own]
        each = torch.cat(losses)
        if weights:
            counted = torch.cat(weights).to(each.dtype)
            each = each.where(counted > 0, 0) * counted * len(each) / counted.sum().clamp(min=1)
        whole = join([{"outputs": outputs, "targets": labels} for outputs, labels in batches])

        def scores() -> dict[str, Any]:
            return self.judge.verdict(self.judge.tally(batches)).scores

        return Predictions(whole["outputs"], each, whole["targets"], scores)

    @torch.no_grad()
    def tally(self, model: Weights | Mixture, feed: Feed, rows: Rows) -> Tally:
        at_once = isinstance(model, Weights) and self.loss.compiled and self.judge.by_example
        return self.judge.tally(self._outputs(model, feed, rows, at_once))

    def _outputs(
        self, model: Weights | Mixture, feed: Feed, rows: Rows, at_once: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """With their labels, by test batches. `at_once` allows more in one, where kernels run."""
        if isinstance(model, Mixture):
            for batch in zip(*(self._outputs(m, feed, rows) for m in model.members), strict=True):
                members = [outputs for outputs, _ in batch]
                yield self.loss.task.mix(members, members[0].new_tensor(model.shares)), batch[0][1]
            return
        arithmetic.reassert()
        stacked = model.like(model.flat.to(self.device).contiguous()[None])
        architecture, size = self.architecture(model.architecture), self.test_batch
        bound = architecture.bind(stacked, None)
        stride = size * max(OUTPUTS_AT_ONCE // (size * self.dataset.outputs), 1)
        for start in range(0, len(rows), stride):
            part = rows[start : start + stride]
            if feed.table.source and architecture.chain(training=False):
                table, places = feed.open(part)
                if (logits := direct.predict(self, stacked, table, places)) is not None:
                    step = stride if at_once else size
                    yield from zip(
                        logits.split(step), table.labels[places].split(step), strict=True
                    )
                    continue
            for inputs, truth in feed.batches(part, size, architecture.channels_last):
                context = Context(1, len(truth), False)
                yield self.forward(architecture, bound, inputs, context)[0], truth

    def forward(
        self, architecture: Architecture, bound: Bound, inputs: Inputs, context: Context
    ) -> tuple[Tensor, Tensor]:
        if self.bfloat16:
            # Autocast's cache would hold on to the weights of an earlier step.
            with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False):
                logits, features = architecture.run(bound, inputs, context)
            logits, features = logits.to(self.dtype), features.to(self.dtype)
        else:
            logits, features = architecture.run(bound, inputs, context)
        return by_row(logits, context.clients * context.width), features

    def batches(self, training: Training) -> Iterator[tuple[Inputs, Tensor]]:
        if not training.steps:
            return
        draws = draw(self.dataset, len(training.rows), training.local, training.key, 1, 0)
        for step, batch in np.argwhere(draws.sizes):
            real = step, batch, slice(draws.sizes[step, batch])
            rows = training.rows[draws.examples[real]]
            jitter = None if draws.jitter is None else draws.jitter[real]
            moves = None if jitter is None else torch.from_numpy(jitter).to(self.device)
            yield self.training_data.read(rows, [int(draws.keys[step, batch])] * len(rows), moves)

    def supply(self, trainings: Sequence[Training]) -> Supply:
        feed, first = self.training_data, trainings[0]
        if not isinstance(feed, LazyFeed):
            return Supply(feed, trainings)
        # Only then is it certain that the steps draw nothing from the global generators.
        ahead = first.has_built_in_rule and self._stacks(first) and self.loss.criterion.built_in
        return LazySupply(feed, trainings, ahead)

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
            if self.dataset.lazy and self.dataset.lazy.collated:
                raise Unstackable("gets batches from a collate_fn, whose shapes may differ")
            self._architectures[name].stack(self._sample()[0], self.compiled)
        except Unstackable as reason:
            self.obstacles[name] = str(reason)
            # The launcher has said so already, but it tries only the run's model, and on a CPU.
            if name or self.device.type == "cuda":
                who = name or "The model"
                warnings.warn(f"{who} runs sequentially, because it {reason}.", stacklevel=1)

    def _stacks(self, training: Training) -> bool:
        return all(self.architecture(name).stacks for name in sorted(training.architectures))

    def _sample(self, count: int = 2 * PROBE_WIDTH) -> tuple[Inputs, Tensor]:
        rows = np.linspace(0, len(self.dataset.train) - 1, 2 * PROBE_WIDTH).astype(np.int64)
        return self.training_data.read(np.resize(rows, count))
