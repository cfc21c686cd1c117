"""Scores outputs by the run's loss and metrics, batch by batch."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrt.data.dataset import Dataset
from fedrt.engine.feed import Rows
from fedrt.engine.losses import Loss
from fedrt.scoring import Score, Scorer, Tally, join, metric_name

LOSS = "loss"


class Verdict(NamedTuple):
    scores: dict[str, Score]
    """By the names of the metrics, and `loss`."""
    undefined: dict[str, str]
    """Why a metric has no value on these examples."""


class Judge:
    def __init__(self, loss: Loss, dataset: Dataset, asked: Sequence[Any]) -> None:
        self.loss, self.task, self.dataset = loss, loss.task, dataset
        classes = dataset.classes or dataset.outputs
        if self.task.kind == "positions":
            # The model's, since a private run must not show the largest label that a client has.
            classes = self.task.view(loss.criterion.outputs, loss.criterion.targets)[0].shape[1]
        self.scorer = Scorer([*asked, *self.task.metrics], self.task.kind, classes)
        self.described = self.scorer.described.copy()
        self.described[LOSS] = {"higher": False, "unit": ""}
        self.usual = metric_name(self.task.metrics[0]) if self.task.metrics else LOSS
        """The task's own first metric, whatever was asked for."""
        self.by_example = self.scorer.by_example and loss.criterion.by_example
        """Whether a tally can answer for any of its examples."""

    def tally(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Tally:
        """From outputs and targets, of which only a few numbers an example are kept."""
        return join([self._tally(*batch) for batch in batches])

    def verdict(self, tally: Tally, rows: Rows | None = None) -> Verdict:
        tally = tally if rows is None else self.scorer.select(tally, rows)
        scores, undefined = self.scorer.scores(tally)
        if not tally:
            return Verdict(scores | {LOSS: None}, {})
        losses = tally["losses"].numpy()
        if "weights" not in tally:
            return Verdict(scores | {LOSS: float(losses.mean(dtype=np.float64))}, undefined)
        weights = tally["weights"].numpy()
        # A mean over no positions is NaN, which a weight of 0 would not undo.
        total = np.sum(losses.astype(np.float64) * weights, where=weights > 0)
        mean = float(total / weights.sum()) if weights.any() else None
        return Verdict(scores | {LOSS: mean}, undefined)

    def _tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        # Copies, since a user's loss may change what it is given.
        given = (outputs, targets) if self.loss.built_in else (outputs.clone(), targets.clone())
        tally = {"losses": self.loss.of_batch(*given).cpu()}
        if (weights := self.loss.weights(targets)) is not None:
            tally["weights"] = weights.cpu()
        outputs, targets = (in_own_units(own, self.dataset.transform) for own in (outputs, targets))
        if self.task.kind == "values":
            targets = targets.reshape(outputs.shape)
        return tally | self.scorer.tally(outputs, targets, *self.task.view(outputs, targets))


def in_own_units(values: Tensor, transform: dict[str, Any]) -> Tensor:
    """Undoes the standardising of a table's target."""
    target = transform.get("target", {})
    if "mean" not in target:
        return values
    centre, spread = (
        values.new_tensor(target[key], dtype=torch.float64) for key in ("mean", "std")
    )
    return values.double() * spread + centre
