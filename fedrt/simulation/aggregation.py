"""Means that a minority of faulty clients cannot carry away. All clients count alike."""

import math
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedrt.base.options import Part

ITERATIONS, SMOOTHING, TOLERANCE = 100, 1e-8, 1e-6


class Aggregation(Part):
    """The weighted mean that the method asks for."""

    name: Any = "mean"


class Robust(Aggregation):
    def combine(self, rows: Tensor, measured: int) -> Tensor:
        """From a row for each client to one. Distances count the first `measured` columns."""
        raise NotImplementedError


class TrimmedMean(Robust):
    """For each coordinate, the mean without the extremes (Yin et al., 2018)."""

    trim: float = Field(0.2, ge=0, lt=0.5)
    """The share of the values that is left out at each end."""

    def combine(self, rows: Tensor, measured: int) -> Tensor:
        return _trimmed(rows, math.floor(self.trim * len(rows) + 1e-9))


class Median(Robust):
    """The median of each coordinate (Yin et al., 2018)."""

    def combine(self, rows: Tensor, measured: int) -> Tensor:
        return _trimmed(rows, (len(rows) - 1) // 2)


class Krum(Robust):
    """The update that lies closest to its nearest neighbours (Blanchard et al., 2017)."""

    faulty: float = Field(0.2, ge=0, lt=0.5)
    """The share of a cohort that may be faulty."""
    keep: int = Field(1, ge=1)
    """Average this many of the best updates (Multi-Krum)."""

    def combine(self, rows: Tensor, measured: int) -> Tensor:
        points = rows[:, :measured].double()
        neighbours = max(len(rows) - math.floor(self.faulty * len(rows) + 1e-9) - 2, 1)
        # A row's nearest point is itself.
        nearest = torch.cdist(points, points).square().sort().values[:, 1 : neighbours + 1]
        return rows[nearest.sum(1).argsort(stable=True)[: self.keep]].mean(0)


class GeometricMedian(Robust):
    """The point of least total distance, by Weiszfeld's iteration (Pillutla et al., 2022)."""

    def combine(self, rows: Tensor, measured: int) -> Tensor:
        points = rows[:, :measured].double()
        shares = torch.full_like(points[:, 0], 1 / len(rows))
        for _ in range(ITERATIONS):
            nearness = 1 / _norms(points - shares @ points).clamp(min=SMOOTHING)
            shares, before = nearness / nearness.sum(), shares
            if (shares - before).abs().max() < TOLERANCE:
                break
        return shares.to(rows) @ rows


class Clip(Robust):
    """The mean of the updates, each cut to a largest norm (Sun et al., 2019)."""

    norm: PositiveFloat | None = None
    """By default, the median of the round's norms."""

    def combine(self, rows: Tensor, measured: int) -> Tensor:
        norms = _norms(rows[:, :measured].double())
        factors = ((self.norm or norms.median()) / norms).nan_to_num(1).clamp(max=1)
        return factors.to(rows) @ rows / len(rows)


KINDS: dict[str, type[Part]] = {
    "mean": Aggregation,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
    "geometric_median": GeometricMedian,
    "clip": Clip,
}


def _trimmed(rows: Tensor, each_end: int) -> Tensor:
    return rows.sort(0).values[each_end : len(rows) - each_end].mean(0)


def _norms(rows: Tensor) -> Tensor:
    return rows.square().sum(1).sqrt()
