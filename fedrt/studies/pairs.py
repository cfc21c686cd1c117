"""Compares two methods seed by seed, since under one seed they share a split and the cohorts."""

import functools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

CONFIDENCE = 0.95


class Difference(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    """The paired t interval, which one pair does not have."""
    pairs: int


def difference(own: Mapping[int, float], other: Mapping[int, float]) -> Difference | None:
    """Over the seeds that both have."""
    if not (gaps := [value - other[seed] for seed, value in own.items() if seed in other]):
        return None
    mean, pairs = statistics.fmean(gaps), len(gaps)
    if pairs == 1:
        return Difference(mean, None, None, pairs)
    variance = math.fsum((gap - mean) ** 2 for gap in gaps) / (pairs - 1)
    reach = _quantile(pairs - 1) * math.sqrt(variance / pairs)
    return Difference(mean, mean - reach, mean + reach, pairs)


@functools.cache
def _quantile(freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))
