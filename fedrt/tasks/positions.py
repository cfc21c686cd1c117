"""A class for each token or pixel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.data.arrays import pieces, squeezed
from fedrt.data.dataset import Dataset
from fedrt.data.raw import Array
from fedrt.data.unlabelled import NO_LABEL
from fedrt.scoring import Kind
from fedrt.tasks import losses
from fedrt.tasks.categorical import YesOrNo
from fedrt.tasks.task import Trial, target_shape

_AXES: dict[str | None, int] = {"first": 1, "last": -1}
_MOST_CLASSES = 1 << 20


class Positions(YesOrNo):
    """A class for each token or pixel. Positions labelled -100 do not count."""

    ignore: int = NO_LABEL
    """One more label that does not count, such as the 255 at the borders of many masks."""
    axis: Literal["first", "last"] | None = None
    """Where an example's outputs have their classes, if their shape does not tell."""
    shift: bool | None = None
    """Whether each output predicts the next position's label: by default, if the labels are the
    `input_ids`, as Hugging Face's language models have them."""

    metrics: ClassVar[tuple[Any, ...]] = ("accuracy",)
    kind: ClassVar[Kind] = "positions"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {
        "cross_entropy": losses.cross_entropy_of_positions,
        "bce": losses.cross_entropy_of_positions,
    }

    def encode(self, dataset: Dataset) -> Dataset:
        if not squeezed(target_shape(dataset)):
            raise InputError(
                "task=positions needs a class for each token or pixel, but each example has one "
                "label. Set task=classes."
            )
        splits = (dataset.train.labels, dataset.test.labels)
        found = np.unique(np.concatenate([np.unique(x) for own in splits for _, x in pieces(own)]))
        found = found[(found != NO_LABEL) & (found != self.ignore)]
        if len(odd := found[(found < 0) | (found != np.floor(found)) | (found > _MOST_CLASSES)]):
            raise InputError(
                f"The labels include {odd[0]:g}, which is no class. If it marks positions that do "
                f"not count, set task=positions task.ignore={odd[0]:g}. Else set task=values."
            )
        return replace(super().encode(dataset), width=int(found.max(initial=1)) + 1)

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        count, places, shape = dataset.outputs, tuple(trial.targets.shape[1:]), trial.shape
        cuts = {"first": (shape[:1], shape[1:]), "last": (shape[-1:], shape[:-1])}
        fitting = {
            axis: size
            for axis, (size, rest) in cuts.items()
            if squeezed(rest) == squeezed(places) and size > (1,) and self.axis in (None, axis)
        }
        if len(fitting) > 1:
            raise InputError(
                f"The {trial.model} gives {list(shape)} for an example, so its classes could come "
                "first or last. Set task=positions, and task.axis=first or task.axis=last."
            )
        single = squeezed(shape) == squeezed(places) and not trial.sizes_itself
        if not ((single and count == 2) or any(size[0] >= count for size in fitting.values())):
            remedy = "Give a model of your own with such outputs. For regression, set task=values."
            if fitting or single:
                remedy = (
                    "Number them from 0, so that a mask of one class has 0 and 1. If "
                    f"{count - 1} marks what does not count, set task=positions "
                    f"task.ignore={count - 1}. For regression, set task=values."
                )
            raise trial.misfit(f"{count} classes at each position", count, *places, remedy=remedy)
        shift = self.shift
        if shift is None and (shift := _are_the_inputs(trial)):
            note = "The labels are the input_ids, so each output predicts the next (task.shift)."
            dataset = replace(dataset, notes=(*dataset.notes, note))
        settled = self.model_copy(update={"axis": next(iter(fitting), None), "shift": shift})
        return settled._settled(trial), dataset

    def class_axis(self, outputs: Tensor) -> int | None:
        return _AXES.get(self.axis)

    def view(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """As [examples, classes, positions] and [examples, positions]."""
        logits, axis = self.logits(outputs), self.class_axis(outputs)
        if axis is None:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=1)
        logits = logits.movedim(axis or 1, 1).flatten(2)
        return logits[..., :-1] if self.shift else logits, self._labels(targets)

    def counted(self, targets: Tensor) -> Tensor:
        return (self._labels(targets) != NO_LABEL).sum(1)

    def strata(self, train: Array, test: Array) -> tuple[Array, Array]:
        """Each example's commonest class. A background that fills half of all comes last."""
        totals = np.zeros(1, np.int64)
        for _, piece in pieces(train):
            counts = np.bincount(self._counting(piece), minlength=len(totals))
            totals = counts + np.pad(totals, (0, len(counts) - len(totals)))
        usual = int(totals.argmax())
        background = usual if 2 * totals[usual] > totals.sum() else -1

        def commonest(labels: Array) -> int:
            found, counts = np.unique(self._counting(labels), return_counts=True)
            return int(found[(counts * (found != background)).argmax()]) if len(found) else usual

        train, test = (np.fromiter(map(commonest, own), np.int64) for own in (train, test))
        return train, test

    def _labels(self, targets: Tensor) -> Tensor:
        labels = targets.flatten(1)[:, bool(self.shift) :].long()
        return labels.masked_fill(labels == self.ignore, NO_LABEL)

    def _counting(self, labels: Array) -> Array:
        labels = labels.astype(np.int64)
        return np.asarray(labels[(labels != NO_LABEL) & (labels != self.ignore)])


def _are_the_inputs(trial: Trial) -> bool:
    tokens = trial.inputs.get("input_ids") if isinstance(trial.inputs, Mapping) else None
    if tokens is None or tokens.shape != trial.targets.shape:
        return False
    counts = trial.targets != NO_LABEL
    return bool(counts.any() and (tokens == trial.targets)[counts].all())
