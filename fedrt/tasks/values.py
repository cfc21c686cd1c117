"""Regression."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.data.arrays import squeezed
from fedrt.data.dataset import Dataset
from fedrt.data.raw import Array
from fedrt.data.targets import Form
from fedrt.scoring import Kind
from fedrt.tasks import losses
from fedrt.tasks.task import Task, Trial, target_shape


class Values(Task):
    """One number for each example, or several."""

    quantiles: int = Field(10, ge=2, le=10_000)
    """Partitions by label see this many classes, cut at quantiles of each example's mean target."""

    metrics: ClassVar[tuple[Any, ...]] = ("mae", "r2")
    kind: ClassVar[Kind] = "values"
    form: ClassVar[Form] = "values"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {
        "mse": losses.mse,
        "mae": losses.mae,
    }

    def encode(self, dataset: Dataset) -> Dataset:
        if dataset.classes:
            raise InputError("task=values needs numbers, and this data has classes. Remove it.")
        return dataset

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        shapes = target_shape(dataset), (dataset.outputs,)
        if squeezed(trial.shape) not in map(squeezed, shapes):
            raise trial.misfit(f"{dataset.outputs} regression targets", *(shapes[0] or [1]))
        return self, dataset

    def view(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.reshape(len(targets), -1), targets.reshape(len(targets), -1)

    def strata(self, train: Array, test: Array) -> tuple[Array, Array]:
        means = [own.reshape(len(own), -1).mean(1, np.float64) for own in (train, test)]
        cuts = np.unique(np.quantile(means[0], np.arange(1, self.quantiles) / self.quantiles))
        return np.searchsorted(cuts, means[0]), np.searchsorted(cuts, means[1])

    def chance(self, targets: Array, rows: Array) -> dict[str, float]:
        return {"mse": float(targets[rows].var(0, np.float64).mean())}
