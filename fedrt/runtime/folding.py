"""Adds uploads to running sums, in the order in which they are given."""

from typing import Any

import torch
from torch import Tensor

from fedrt.plugin.messages import Mean, Sum, Upload
from fedrt.plugin.weights import Weights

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
    def __init__(self) -> None:
        self.totals: dict[str, Any] = {}
        self.marks: Marks = {}

    def add(self, values: Upload, marks: Marks) -> None:
        for name, weight in marks.items():
            if name in self.marks and (self.marks[name] is None) != (weight is None):
                raise ValueError(f"'{name}' is a Mean from some clients and a Sum from others.")
            if weight == 0:
                continue
            self.totals[name] = _add(name, self.totals.get(name), values[name], weight or 1)
            self.marks[name] = weight and weight + (self.marks.get(name) or 0)

    def values(self) -> Upload:
        """With `marks`, they can be added to another fold."""
        return {
            name: total / weight if (weight := self.marks[name]) else total
            for name, total in self.totals.items()
        }


def _add(name: str, total: Any, value: Any, weight: float) -> Any:
    if not isinstance(value, Weights | Tensor | int | float):
        kind = type(value).__name__
        raise TypeError(
            f"'{name}' is a {kind}; a Mean or a Sum takes Weights, a tensor or a number."
        )
    if isinstance(value, Tensor) and not value.is_floating_point():
        value = value.to(torch.int64 if isinstance(weight, int) else torch.float64)
    if total is None:
        return value * weight
    if isinstance(value, Weights):
        if value.layout is not total.layout:
            raise ValueError(f"Clients upload different parts of the model as '{name}'.")
        return total.add_(value, weight)
    return total + value * weight
