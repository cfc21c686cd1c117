"""The training loop. The sequential engine runs it on a stack of one."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedrt.data.dataset import Dataset
from fedrt.engine.architecture import Bound
from fedrt.engine.batch import StackBatch
from fedrt.engine.effort import Effort, Pass
from fedrt.engine.feed import Rows, Table
from fedrt.engine.optimizers import Optimizer
from fedrt.engine.plan import Draws, Plan, Shape, count_steps, draw
from fedrt.plugin.device import Trained
from fedrt.plugin.layout import Layout, intersection
from fedrt.plugin.local import Local
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Operand, Weights

if TYPE_CHECKING:
    from fedrt.engine.engine import Engine

# Stands beside the names of a rule's fields, and cannot be one.
MODEL = "the model"


@dataclass(frozen=True, eq=False)
class Training:
    """One client's call of `Device.train`."""

    model: Weights
    rule: Rule
    local: Local
    rows: Rows
    key: tuple[int | str, ...]
    only: Weights | None = None
    extras: Tensor | None = None
    resume: dict[str, Any] | None = None
    hide_labels: bool = False
    flip_labels: bool = False
    """Whether the client trains on `classes - 1 - label`, as an attacker might."""
    effort: Effort = field(default_factory=Effort)
    """Where the engine notes the passes that it runs."""

    @property
    def operands(self) -> dict[str, Any]:
        fields = dataclasses.fields(self.rule)
        return {MODEL: self.model} | {f.name: getattr(self.rule, f.name) for f in fields}

    @property
    def steps(self) -> int:
        nothing_to_train = self.only is not None and not self.only.parameters.size
        return 0 if nothing_to_train else count_steps(len(self.rows), self.local, self.rule.batches)

    @property
    def progress(self) -> dict[str, Any]:
        return self.resume or {"epochs": 0, "memory": {}}

    @property
    def kind(self) -> Hashable:
        """Trainings of one kind can share a stack."""
        extras = None if self.extras is None else self.extras.shape[1:]
        memory = tuple((name, *own) for name, own in self.progress["memory"].items())
        operands = tuple(map(_kind, (self.only, *self.operands.values())))
        local = tuple(value for name, value in self.local if name != "steps")
        rule: object = type(self.rule)
        return rule, local, operands, extras, memory, self.hide_labels, self.flip_labels

    def relabel(self, table: Table, classes: int) -> Table:
        labels = relabel(table.labels, classes, self.hide_labels, self.flip_labels)
        return table if labels is table.labels else dataclasses.replace(table, labels=labels)

    def trainable(self, layout: Layout) -> Layout:
        if self.only is None or self.only.architecture != layout.architecture:
            return layout.parameters
        return intersection(layout.parameters, self.only.layout)

    def draw(self, dataset: Dataset) -> Draws:
        epoch = self.progress["epochs"]
        return draw(dataset, len(self.rows), self.local, self.key, self.rule.batches, epoch)

    def finished(
        self, weights: Weights, rule: Rule, loss_sum: float, memory: dict[str, dict[str, Tensor]]
    ) -> Trained[Rule]:
        if self.only is not None:
            weights.copy_(self.model.without(self.only))
        progress = {"epochs": self.progress["epochs"] + self.local.epochs, "memory": memory}
        steps = self.steps
        reach = self.local.step_weight(steps)
        return Trained(self.model, weights, rule, steps, reach, loss_sum / steps, progress)

    def untouched(self) -> Trained[Rule]:
        return Trained(self.model, self.model, self.rule, 0, 0.0, float("nan"), self.progress)


def relabel(labels: Tensor, classes: int, hide: bool, flip: bool) -> Tensor:
    if hide:
        return torch.zeros_like(labels)
    return classes - 1 - labels if flip else labels


def _kind(value: Any) -> Hashable:
    if isinstance(value, Weights):
        return value.layout
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    try:
        hash(value)
    except TypeError:
        return id(value)
    return (value,)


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
    """Trainings of one kind, in falling order of steps."""

    def __init__(self, engine: "Engine", trainings: Sequence[Training]) -> None:
        first = trainings[0]
        self.engine, self.trainings, self.local = engine, trainings, first.local
        table, self.rows = engine.training_data.open(np.concatenate([t.rows for t in trainings]))
        self.table = first.relabel(table, engine.dataset.outputs)
        extras = [t.extras.to(engine.device) for t in trainings if t.extras is not None]
        self.extras = torch.cat(extras) if extras else None

        draws = [training.draw(engine.dataset) for training in trainings]
        starts = [0, *itertools.accumulate(len(t.rows) for t in trainings[:-1])]
        self.plan = Plan(draws, starts, engine.device)
        self.shares = self.plan.shares.to(engine.dtype)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=engine.device)
        self.loss_sums = torch.zeros(len(trainings), dtype=engine.dtype, device=engine.device)

        self.operands = self._join([t.operands for t in trainings])
        self.optimizers = {
            name: self._optimizer(self._join([t.progress["memory"][name] for t in trainings]))
            for name in first.progress["memory"]
        }
        self.active: dict[int, tuple[Weights, Rule]] = {}
        self.names: dict[Weights, str] = {}
        self.bound: dict[Weights, Bound] = {}
        self.passes: list[tuple[Pass, int]] = []
        """Those of the present step, each with the index of its batch."""
        self._logs: dict[Shape, list[list[tuple[Pass, int]]]] = defaultdict(list)

    def step(self, shape: Shape) -> None:
        self.passes = []
        self._logs[shape].append(self.passes)
        model, rule = self._first(shape.clients)
        batches = [StackBatch(self, shape, index) for index in range(len(shape.widths))]
        batches[0].following = batches[1:]
        rule.step(batches[0], model)
        if output := next((batch.first for batch in batches if batch.first), None):
            losses = output.loss.detach().view_as(output.shares)
            self.loss_sums[: shape.clients].add_((losses * output.shares).sum(1))
        self.cursor.add_(1)

    def trainable(self, layout: Layout) -> Layout:
        return self.trainings[0].trainable(layout)

    def bind(self, model: Weights) -> Bound:
        if model in self.bound:
            return self.bound[model]
        architecture = self.engine.architecture(model.architecture)
        bound = architecture.bind(model, self.trainable(model.layout))
        if model in self.names:
            self.bound[model] = bound
        return bound

    def optimizer(self, model: Weights) -> Optimizer:
        if model not in self.names:
            raise ValueError("batch.descend moves the model in training or a field of the rule.")
        return self.optimizers.setdefault(self.names[model], self._optimizer({}))

    def _optimizer(self, memory: dict[str, Any]) -> Optimizer:
        return Optimizer(self.local, memory, self.engine.compiled)

    def results(self) -> list[Trained[Rule]]:
        self._note_passes()
        results = []
        # The only time that the host waits for the device.
        for client, loss_sum in enumerate(self.loss_sums.tolist()):
            memory = {
                name: {key: tensor[client] for key, tensor in optimizer.memory.items()}
                for name, optimizer in self.optimizers.items()
            }
            results.append(self.trainings[client].finished(*self._pick(client), loss_sum, memory))
        return results

    def _note_passes(self) -> None:
        # A step that a GPU replays runs no Python, and has the passes of the one that it repeats.
        logs = {s: itertools.chain(log, itertools.repeat(log[-1])) for s, log in self._logs.items()}
        steps = defaultdict(list)
        for step, shape in enumerate(self.plan.shapes):
            for own in next(logs[shape]):
                steps[own].append(step)
        for (kind, index), taken in steps.items():
            by_client = self.plan.sizes[taken, index].T.tolist()
            for training, sizes in zip(self.trainings, by_client, strict=True):
                training.effort.add(kind, sizes)

    def _first(self, clients: int) -> tuple[Weights, Rule]:
        """The model and the rule of the clients that are still training."""
        if clients not in self.active:
            model, rule = self.active[clients] = self._pick(slice(clients))
            fields = {MODEL: model} | vars(rule)
            self.names |= {own: name for name, own in fields.items() if isinstance(own, Weights)}
        return self.active[clients]

    def _pick(self, clients: int | slice) -> tuple[Weights, Rule]:
        def pick(value: Any) -> Any:
            if isinstance(value, Weights):
                kind = Moving if isinstance(clients, slice) else Weights
                return kind(value.layout, value.flat[clients])
            return value[clients] if isinstance(value, Tensor) else value

        fields = {name: pick(value) for name, value in self.operands.items()}
        return fields.pop(MODEL), dataclasses.replace(self.trainings[0].rule, **fields)

    def _join(self, by_client: Sequence[dict[str, Any]]) -> dict[str, Any]:
        def join(values: list[Any]) -> Any:
            if isinstance(values[0], Weights):
                return values[0].like(join([value.flat for value in values]))
            if isinstance(values[0], Tensor):
                return torch.stack(values).detach().to(self.engine.device)
            return values[0]

        return {name: join([own[name] for own in by_client]) for name in by_client[0]}
