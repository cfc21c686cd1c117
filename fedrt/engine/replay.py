"""Trains on a GPU in buffers that outlast the stack, so that its graphs serve every later round.

A replay runs no Python, so only fedrt's own rules, models and losses come here. Steps are padded
to a few shapes. That happens with or without graphs, which therefore change no bit.
"""

import dataclasses
import gc
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedrt.engine.graphs import CudaGraphs
from fedrt.engine.plan import Plan, Shape
from fedrt.engine.stack import Outcome, Stack, results
from fedrt.engine.stacked import Stacked
from fedrt.engine.supply import FixedSupply, Supply
from fedrt.engine.training import Training
from fedrt.plugin.device import Trained
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights

if TYPE_CHECKING:
    from fedrt.engine.engine import Engine

# So many kinds mean that most are past, so all benches are cleared.
MOST_BENCHES = 64
# Of the GPU's memory. A kind that finds no room has its bench only for a stack, and no graphs.
LARGEST_SHARE = 0.125
# A shape takes a step to warm up and one to capture.
STEPS_TO_CAPTURE = 2
# Any other `local.*` field must have its default.
# fmt: off
SUPPORTS = frozenset({
    "epochs", "steps", "batch_size", "drop_last", "label_smoothing", "clip",
    "optimizer", "lr", "momentum", "nesterov", "betas", "weight_decay",
    "schedule", "decay", "decay_every", "warmup",
})
# fmt: on
_PLAIN = (bool, int, float, str, type(None))


class Bench(Stack):
    """A stack whose slots take one set of clients after another."""

    supply: FixedSupply

    def __init__(
        self, engine: "Engine", trainings: Sequence[Training], supply: Supply, masks: bool
    ) -> None:
        _, self.batches, self.slots, self.width = supply.plan.examples.shape
        super().__init__(engine, self._padded(trainings), FixedSupply(supply))
        self.masks, self.used = masks, False
        self.loss_sums = self.loss_sums.new_zeros(self.slots, self.width)
        self.lr, self.descent = self.loss_sums.new_zeros(()), self.loss_sums.new_zeros(())

    @property
    def shapes(self) -> list[Shape]:
        """All that it can meet. The largest come first, so that the others reuse their memory."""
        every = (
            self._shape(clients, ragged)
            for clients in range(self.slots, 0, -1)
            for ragged in (True, False)
        )
        return list(dict.fromkeys(every))

    @property
    def bytes(self) -> int:
        memories = (optimizer.memory for optimizer in self.optimizers.values())
        tables = (self.operands, self.supply.planned, *memories)
        return sum(tensor.nbytes for table in tables for tensor in _tensors(table))

    def load(self, trainings: Sequence[Training]) -> None:
        padded = self._padded(trainings)
        _assign(self.operands, self._join([training.operands for training in padded]))
        memories = self._memories(padded)
        for name, optimizer in self.optimizers.items():
            for key, tensor in optimizer.memory.items():
                kept = memories.get(name, {}).get(key)
                tensor.zero_() if kept is None else tensor.copy_(kept)
        self.loss_sums.zero_()
        self.lr.fill_(trainings[0].local.lr)
        self.descent.fill_(-trainings[0].local.lr)

    def run(
        self, trainings: Sequence[Training], supply: Supply, graphs: dict[Shape, Any]
    ) -> list[Trained[Rule]]:
        """A slot may step on after its client has finished, whose outcome is taken before."""
        self.load(trainings)
        plan, outcomes, losses = supply.plan, list[Outcome](), list[Tensor]()
        active = [*(shape.clients for shape in plan.shapes), 0]
        steps = zip(self._planned(plan), self.supply.steps(supply), strict=True)
        for step, (shape, _) in enumerate(steps):
            if graphs:
                graphs[shape].replay()
            else:
                self.step(shape)
            if done := range(active[step + 1], active[step]):
                outcomes[:0] = map(self.outcome, done)
                losses.insert(0, self.loss_sums[done.start : done.stop].sum(1))
        self.used = True
        passes = [self.passes] * len(plan.shapes)
        return results(trainings, plan, passes, outcomes, torch.cat(losses))

    def _planned(self, plan: Plan) -> Iterator[Shape]:
        short: Any = ((plan.sizes > 0) & (plan.sizes < self.width)).any((1, 2))
        for shape, ragged in zip(plan.shapes, short.tolist(), strict=True):
            yield self._shape(shape.clients, ragged)

    def _shape(self, clients: int, ragged: bool) -> Shape:
        rung = min(round_up(clients), self.slots)
        return Shape(rung, (self.width,) * self.batches, (ragged and self.masks,) * self.batches)

    def _padded(self, trainings: Sequence[Training]) -> list[Training]:
        return [*trainings, *[trainings[0]] * (self.slots - len(trainings))]

    def _release(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def add_losses(self, losses: Tensor, shares: Tensor) -> None:
        self.loss_sums[: len(losses)].addcmul_(losses, shares)


class Replay:
    def __init__(self, engine: "Engine") -> None:
        self.engine, self.graphs = engine, CudaGraphs(engine.device)
        self.benches: dict[Hashable, Bench] = {}
        self.room = torch.cuda.get_device_properties(engine.device).total_memory * LARGEST_SHARE

    def takes(self, training: Training) -> bool:
        return (
            training.local.sets_only(SUPPORTS)
            and training.has_built_in_rule
            and vars(training.rule).keys() <= training.operands.keys()
            and all(map(_is_data, training.operands.values()))
            and all(map(self.engine.is_built_in, training.architectures))
            and self.engine.loss.built_in
        )

    def train(self, trainings: Sequence[Training]) -> list[Trained[Rule]]:
        try:
            return self._train(trainings)
        except torch.OutOfMemoryError:
            if not self.room:
                raise
        # The graphs' pool and the benches hold memory that the steps could do without.
        self.room = 0
        self._clear()
        gc.collect()
        torch.cuda.empty_cache()
        return self._train(trainings)

    def _train(self, trainings: Sequence[Training]) -> list[Trained[Rule]]:
        engine, first = self.engine, trainings[0]
        slots = max(engine.options.stack or 0, len(trainings)) if len(trainings) > 1 else 1
        width = min(round_up(max(len(own.rows) for own in trainings)), first.local.batch_size)
        supply = Supply(engine.training_data, trainings, slots, width)
        any_rate = dataclasses.replace(first, local=first.local.replace(lr=0, epochs=0))
        kind = any_rate.kind, slots, width
        bench = self.benches.get(kind) or self._add(kind, trainings, supply)
        tried = kind in self.graphs.captured or kind in self.graphs.refused
        if engine.options.graphs and kind in self.benches and not tried:
            shapes = bench.shapes
            if bench.used or len(supply.plan.shapes) >= STEPS_TO_CAPTURE * len(shapes):
                bench.load(trainings)
                next(bench.supply.steps(supply))
                self.graphs.capture(kind, bench.step, shapes)
        return bench.run(trainings, supply, self.graphs.captured.get(kind, {}))

    def _add(self, kind: Hashable, trainings: Sequence[Training], supply: Supply) -> Bench:
        if len(self.benches) >= MOST_BENCHES:
            self._clear()
        networks = (self.engine.architecture(name).network for name in trainings[0].architectures)
        masks = any(isinstance(network, Stacked) and network.normalises for network in networks)
        bench = Bench(self.engine, trainings, supply, masks)
        if sum(own.bytes for own in (bench, *self.benches.values())) <= self.room:
            self.benches[kind] = bench
        return bench

    def _clear(self) -> None:
        self.graphs.drop()
        self.benches.clear()


def round_up(count: int) -> int:
    """To three significant bits: at most a quarter more, and 28 values up to 256."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


def _is_data(value: Any) -> bool:
    """An object of the user's could give another number at every step."""
    if isinstance(value, tuple):
        return all(type(item) in _PLAIN for item in value)
    return isinstance(value, Weights | Tensor) or type(value) in _PLAIN


def _tensors(table: dict[str, Any]) -> Iterator[Tensor]:
    for value in table.values():
        if isinstance(value, Weights | Tensor):
            yield value.flat if isinstance(value, Weights) else value


def _assign(targets: dict[str, Any], values: dict[str, Any]) -> None:
    for target, value in zip(_tensors(targets), _tensors(values), strict=True):
        target.copy_(value)
