"""The base class of every task."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.data.dataset import Dataset
from fedrt.data.labels import are_measurements
from fedrt.data.raw import Array
from fedrt.data.targets import Form
from fedrt.scoring import Kind
from fedrt.tasks import losses


@dataclass(frozen=True)
class Trial:
    """A model's pass over a few training examples."""

    model: str
    """How messages call it."""
    inputs: Any
    outputs: Tensor
    targets: Tensor
    sizes_itself: bool
    """True for a built-in model, whose outputs say nothing about the task."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one example's outputs."""
        return tuple(self.outputs.shape[1:])

    def misfit(self, targets: str, *needed: object, remedy: str = "") -> InputError:
        return InputError(
            f"The {self.model} gives {list(self.outputs.shape)} for {len(self.targets)} examples, "
            f"but the data has {targets} and needs [{', '.join(map(str, needed))}] for each. "
            + (remedy or "Change the model's sizes, or choose a built-in one, which sizes itself.")
        )


class Task(Part):
    """Targets of any shape, as they are. A task of your own overrides `loss` and `metrics`."""

    recode: bool | None = None
    """Number the classes from 0, and standardise a table's target, even where they fit your own
    model or loss as they are."""

    metrics: ClassVar[tuple[Any, ...]] = ()
    """Those that are always reported: names, functions or torchmetrics objects."""
    kind: ClassVar[Kind] = "own"
    form: ClassVar[Form] = "given"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {
        "mse": losses.mse,
        "mae": losses.mae,
        "cross_entropy": losses.cross_entropy,
    }
    """Functions of what `view` gives. The first is the default."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A value for each example, or the batch's."""
        raise NotImplementedError

    def encode(self, dataset: Dataset) -> Dataset:
        """The data with this task's targets. It raises `InputError` if they are of another form."""
        if dataset.outlined:
            return dataset
        return relabelled(dataset, lambda labels: labels.reshape(-1, *target_shape(dataset)))

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        """Both, settled for this model. It raises `InputError` if the outputs do not fit."""
        return self, dataset

    def view(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The form that built-in losses and metrics take."""
        return outputs, targets

    def counted(self, targets: Tensor) -> Tensor | None:
        """How much each example weighs in a mean loss; None if all weigh alike."""
        return None

    def strata(self, train: Array, test: Array) -> tuple[Array, Array] | None:
        """A class from 0 for each example of both splits, by which partitions can divide them."""
        both = np.concatenate([train, test])
        if both.size > len(both) or (both != np.floor(both)).any() or are_measurements(both):
            return None
        classes = np.unique(both.reshape(-1), return_inverse=True)[1]
        return classes[: len(train)], classes[len(train) :]

    def mix(self, members: list[Tensor], shares: Tensor) -> Tensor:
        """The outputs of a mixture, from those of its members."""
        return torch.stack(members, dim=-1) @ shares

    def divergence(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """How far each example's outputs are from a teacher's."""
        return losses.mse(outputs, teacher)

    def chance(self, targets: Array, rows: Array) -> dict[str, float]:
        """What the best constant answer scores on the rows, by metric or built-in loss."""
        return {}


def relabelled(dataset: Dataset, change: Callable[[Array], Array], **fields: Any) -> Dataset:
    train, test = (replace(own, labels=change(own.labels)) for own in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test, **fields)


def stratified(task: Task, dataset: Dataset) -> Dataset:
    """The data with a class for each example, if it has any or the task can give it some."""
    if dataset.classes or not (strata := task.strata(dataset.train.labels, dataset.test.labels)):
        return dataset
    splits = zip((dataset.train, dataset.test), strata, strict=True)
    train, test = (replace(own, labels=np.asarray(labels, np.int64)) for own, labels in splits)
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    return replace(dataset, train=train, test=test, classes=classes, width=None)


def target_shape(dataset: Dataset) -> tuple[int, ...]:
    """The one that each label was given in, unless reading made a class of it."""
    stored = dataset.train.labels.shape[1:]
    return dataset.target_shape if math.prod(dataset.target_shape) == math.prod(stored) else stored
