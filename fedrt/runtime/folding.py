"""Turns uploads into the means and sums that a method asked for, in the order of their arrival."""

from typing import Any

import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.plugin.messages import Mean, Sum, Upload
from fedrt.plugin.weights import Weights
from fedrt.runtime.config import Config
from fedrt.simulation.aggregation import Clip, Median, Robust
from fedrt.simulation.privacy import UPLOAD, Gaussian, unprotected

Marks = dict[str, float | None]
"""The uploads that are summed: a mean's weight, or None for a plain sum."""


def split_marks(upload: Upload, size: int) -> tuple[Upload, Marks]:
    """Parts the values, which are payload, from the weights, which are control."""
    values, marks = dict(upload), Marks()
    for name, item in upload.items():
        if isinstance(item, Mean):
            marks[name] = float(size if item.weight is None else item.weight)
        elif isinstance(item, Sum):
            marks[name] = None
        if name in marks:
            values[name] = item.value
    return values, marks


class Fold:
    """Running sums. A mean is held as its weighted sum, so folds can be merged."""

    def __init__(self) -> None:
        self.totals: dict[str, Any] = {}
        self.marks: Marks = {}

    def add(self, values: Upload, marks: Marks) -> None:
        """One client's upload."""
        for name, weight in marks.items():
            if self._count(name, weight):
                self.totals[name] = _add(name, self.totals.get(name), values[name], weight or 1)

    def merge(self, totals: Upload, marks: Marks) -> None:
        """Another fold's totals, or only some of them."""
        for name, weight in marks.items():
            self._count(name, weight)
        for name, total in totals.items():
            self.totals[name] = _add(name, self.totals.get(name), total, 1)

    def values(self) -> Upload:
        return {
            name: self.totals[name] / weight if weight else self.totals[name]
            for name, weight in self.marks.items()
        }

    def _count(self, name: str, weight: float | None) -> bool:
        if name in self.marks and (self.marks[name] is None) != (weight is None):
            raise ValueError(f"'{name}' is a Mean from some clients and a Sum from others.")
        if weight != 0:
            self.marks[name] = weight and weight + (self.marks.get(name) or 0)
        return weight != 0


class ClippedFold(Fold):
    """The plain sum of the clipped updates, to which the server adds the noise."""

    def __init__(self, privacy: Gaussian) -> None:
        super().__init__()
        self.privacy = privacy

    def add(self, values: Upload, marks: Marks) -> None:
        if values.keys() != {UPLOAD}:
            raise unprotected(f"its clients upload {', '.join(values) or 'nothing'}")
        if marks.get(UPLOAD) is None or not isinstance(values[UPLOAD], Weights):
            raise unprotected(f"its {UPLOAD} is not a Mean of weights")
        super().add({UPLOAD: self.privacy.clipped(values[UPLOAD])}, {UPLOAD: None})


class RobustFold(Fold):
    """Holds every upload. A sum is the robust mean times the count."""

    def __init__(self, rule: Robust) -> None:
        super().__init__()
        self.rule = rule

    def add(self, values: Upload, marks: Marks) -> None:
        for name in values.keys() - marks.keys():
            if isinstance(values[name], Weights | Tensor):
                raise InputError(
                    f"aggregation={self.rule.name} replaces a method's Mean, but this one uses "
                    f"each client's '{name}' by itself. Choose another method, or aggregation=mean."
                )
        for name, weight in marks.items():
            if self._count(name, weight):
                self.totals.setdefault(name, []).append(_summable(name, values[name]))

    def values(self) -> Upload:
        return {
            name: self._combine(uploads) * (1 if self.marks[name] else len(uploads))
            for name, uploads in self.totals.items()
        }

    def _combine(self, uploads: list[Any]) -> Any:
        first = uploads[0]
        if isinstance(first, Weights):
            rows = torch.stack([upload.flat for upload in uploads])
            return first.like(self.rule.combine(rows, first.layout.parameters.size or first.size))
        rows = torch.stack([torch.as_tensor(own, dtype=torch.float64).flatten() for own in uploads])
        if not isinstance(first, Tensor):
            # A norm is meant for updates, not for a number such as FedNova's steps.
            return (Median() if isinstance(self.rule, Clip) else self.rule).combine(rows, 1).item()
        combined = self.rule.combine(rows, rows.shape[1])
        return combined.view_as(first).to(first.dtype if first.is_floating_point() else rows.dtype)


def new_fold(config: Config, wrapped: bool) -> Fold:
    if wrapped and isinstance(config.privacy, Gaussian):
        return ClippedFold(config.privacy)
    if wrapped and isinstance(config.aggregation, Robust):
        return RobustFold(config.aggregation)
    return Fold()


def _summable(name: str, value: Any) -> Any:
    if not isinstance(value, Weights | Tensor | int | float):
        kind = type(value).__name__
        raise TypeError(
            f"'{name}' is a {kind}; a Mean or a Sum takes Weights, a tensor or a number."
        )
    return value


def _add(name: str, total: Any, value: Any, weight: float) -> Any:
    if isinstance(_summable(name, value), Tensor) and not value.is_floating_point():
        value = value.to(torch.int64 if isinstance(weight, int) else torch.float64)
    if total is None:
        return value * weight
    if isinstance(value, Weights):
        if value.layout is not total.layout:
            raise ValueError(f"Clients upload different parts of the model as '{name}'.")
        return total.add_(value, weight)
    return total + value * weight
