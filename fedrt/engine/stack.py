"""The training loop. The sequential engine runs it on a stack of one."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedrt.engine.accumulation import Accumulation
from fedrt.engine.architecture import Bound
from fedrt.engine.batch import StackBatch
from fedrt.engine.effort import Pass
from fedrt.engine.optimizers import Optimizer
from fedrt.engine.plan import Plan, Shape
from fedrt.engine.supply import Supply
from fedrt.engine.training import MODEL, Training
from fedrt.plugin.device import Trained
from fedrt.plugin.layout import Layout
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Operand, Weights

if TYPE_CHECKING:
    from fedrt.engine.engine import Engine

Passes = list[tuple[Pass, int]]
"""Those of a step, each with the index of its batch."""
Outcome = tuple[Weights, Rule, dict[str, dict[str, Tensor]]]
"""A client's model, its rule, and its optimizers' memory."""


def train(engine: "Engine", trainings: Sequence[Training]) -> list[Trained[Rule]]:
    """Trainings of one kind, in falling order of steps."""
    with closing(engine.supply(trainings)) as supply:
        stack, passes = Stack(engine, trainings, supply), []
        for step, shape in enumerate(supply.plan.shapes):
            supply.step = step
            stack.step(shape)
            passes.append(stack.passes)
    outcomes = [stack.outcome(client) for client in range(len(trainings))]
    return results(trainings, supply.plan, passes, outcomes, stack.loss_sums)


def results(
    trainings: Sequence[Training],
    plan: Plan,
    passes: Sequence[Passes],
    outcomes: Sequence[Outcome],
    loss_sums: Tensor,
) -> list[Trained[Rule]]:
    steps = defaultdict(list)
    for step, taken in enumerate(passes):
        for own in taken:
            steps[own].append(step)
    for (kind, index), when in steps.items():
        by_client = plan.sizes[when, index, : len(trainings)].T.tolist()
        for training, sizes in zip(trainings, by_client, strict=True):
            training.effort.add(kind, sizes)
    # The only time that the host waits for the device.
    finished = zip(trainings, outcomes, loss_sums.tolist(), strict=True)
    return [
        own.finished(model, rule, loss, memory) for own, (model, rule, memory), loss in finished
    ]


class Moving(Weights):
    """What a rule steps. A new object would be lost, so `-=` and its like act in place here."""

    def __iadd__(self, other: Operand) -> Weights:
        return self.copy_(self + other)

    def __isub__(self, other: Operand) -> Weights:
        return self.copy_(self - other)

    def __imul__(self, other: Operand) -> Weights:
        return self.copy_(self * other)

    def __itruediv__(self, other: Operand) -> Weights:
        return self.copy_(self / other)


class Stack:
    """The weights, the rule's fields and the optimizers' memory of clients that step together."""

    def __init__(self, engine: "Engine", trainings: Sequence[Training], supply: Supply) -> None:
        self.engine, self.supply, self.first = engine, supply, trainings[0]
        self.lr: Any = self.first.local.lr
        self.descent: Any = -self.lr
        self.loss_sums = torch.zeros(len(trainings), dtype=engine.dtype, device=engine.device)
        self.operands = self._join([training.operands for training in trainings])
        self.optimizers = {
            name: self._optimizer(memory) for name, memory in self._memories(trainings).items()
        }
        self.active: dict[int, tuple[Weights, Rule]] = {}
        self.names: dict[Weights, str] = {}
        self.bound: dict[Weights, Bound] = {}
        self.passes: Passes = []

    def step(self, shape: Shape) -> None:
        self.passes = []
        model, rule = self._leading(shape.clients)
        if self.first.local.accumulate > 1:
            rule.step(Accumulation(self, shape), model)
            return
        batch = StackBatch.leading(self, shape, range(len(shape.widths)))
        rule.step(batch, model)
        if output := batch.first_output():
            self.add_losses(output.loss.detach().view_as(output.shares), output.shares)

    def add_losses(self, losses: Tensor, shares: Tensor) -> None:
        self.loss_sums[: len(losses)].add_((losses * shares).sum(1))

    def trainable(self, layout: Layout) -> Layout:
        return self.first.trainable(layout)

    def bind(self, model: Weights) -> Bound:
        if model in self.bound:
            return self.bound[model]
        architecture = self.engine.architecture(model.architecture)
        bound = architecture.bind(model, self.trainable(model.layout))
        if model in self.names:
            self.bound[model] = bound
        return bound

    def descend(self, model: Weights, gradient: Weights) -> None:
        if model not in self.names:
            raise ValueError("batch.descend moves the model in training or a field of the rule.")
        name = self.names[model]
        if name not in self.optimizers:
            self.optimizers[name] = self._optimizer({})
        self.optimizers[name].descend(model, gradient, self.descent)

    def outcome(self, client: int) -> Outcome:
        def take(tensor: Tensor) -> Tensor:
            return self._release(tensor[client])

        memory = {
            name: {key: take(tensor) for key, tensor in optimizer.memory.items()}
            for name, optimizer in self.optimizers.items()
        }
        return *self._pick(take, Weights), memory

    def _release(self, tensor: Tensor) -> Tensor:
        return tensor

    def _optimizer(self, memory: dict[str, Any]) -> Optimizer:
        return Optimizer(self.first.local, memory, len(self.loss_sums), self.engine.compiled)

    def _memories(self, trainings: Sequence[Training]) -> dict[str, dict[str, Any]]:
        return {
            name: self._join([training.progress["memory"][name] for training in trainings])
            for name in self.first.progress["memory"]
        }

    def _leading(self, clients: int) -> tuple[Weights, Rule]:
        """The model and the rule of the clients that are still training."""
        if clients not in self.active:
            model, rule = self.active[clients] = self._pick(lambda own: own[:clients], Moving)
            fields = {MODEL: model} | vars(rule)
            self.names |= {own: name for name, own in fields.items() if isinstance(own, Weights)}
        return self.active[clients]

    def _pick(self, take: Callable[[Tensor], Tensor], kind: type[Weights]) -> tuple[Weights, Rule]:
        def pick(value: Any) -> Any:
            if isinstance(value, Weights):
                return kind(value.layout, take(value.flat))
            return take(value) if isinstance(value, Tensor) else value

        fields = {name: pick(value) for name, value in self.operands.items()}
        return fields.pop(MODEL), dataclasses.replace(self.first.rule, **fields)

    def _join(self, by_client: Sequence[dict[str, Any]]) -> dict[str, Any]:
        def join(values: list[Any]) -> Any:
            if isinstance(values[0], Weights):
                return values[0].like(join([value.flat for value in values]))
            if isinstance(values[0], Tensor):
                return torch.stack(values).detach().to(self.engine.device)
            return values[0]

        return {name: join([own[name] for own in by_client]) for name in by_client[0]}
