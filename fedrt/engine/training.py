"""What a device asks of the engine."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedrt.data.dataset import Dataset
from fedrt.engine.effort import Effort
from fedrt.engine.feed import Rows, Table
from fedrt.engine.plan import Draws, count_gradients, count_steps, draw
from fedrt.plugin.device import Trained
from fedrt.plugin.layout import Layout, intersection
from fedrt.plugin.local import Local
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights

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
    def has_built_in_rule(self) -> bool:
        return type(self.rule).__module__.startswith(("fedrt.plugin.", "fedrt.algorithms."))

    @property
    def architectures(self) -> set[str]:
        return {own.architecture for own in self.operands.values() if isinstance(own, Weights)}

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
        extras = None if self.extras is None else (self.extras.shape[1:], self.extras.dtype)
        memory = tuple((name, *own) for name, own in self.progress["memory"].items())
        operands = tuple(map(_kind, (self.only, *self.operands.values())))
        local = tuple(value for name, value in self.local if name != "steps")
        rule: object = type(self.rule)
        labels = self.hide_labels, self.flip_labels
        return rule, local, operands, extras, memory, labels, self._uneven_epoch

    @property
    def _uneven_epoch(self) -> int | None:
        """An epoch's gradients, if its last step accumulates fewer than the others.

        A stack cannot sit out a batch for one client: its statistics and its rule would move.
        """
        gradients = count_gradients(len(self.rows), self.local, self.rule.batches)
        return gradients if gradients % self.local.accumulate else None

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
        # Checkpoints of earlier releases lack the count.
        steps, earlier = self.steps, self.progress.get("steps", 0)
        epochs = self.progress["epochs"] + self.local.epochs
        progress = {"epochs": epochs, "steps": earlier + steps, "memory": memory}
        reach = self.local.step_weight(steps, earlier)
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
