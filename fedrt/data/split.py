"""Holds out test examples from data that came without any."""

import numpy as np

from fedrt.data.raw import Array


def at_random(groups: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """Training and test rows. Each group trains on floor((1 - fraction) * size), at least one."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    rank = np.empty_like(shuffled)
    rank[shuffled] = _rank_in_group(groups[shuffled])
    trains = rank < _quota(groups, fraction)
    return np.flatnonzero(trains), np.flatnonzero(~trains)


def in_order(groups: Array, fraction: float, gap: int) -> tuple[Array, Array]:
    """The same, but each group's last rows are held out, after `gap` rows that are dropped."""
    rank, quota = _rank_in_group(groups), _quota(groups, fraction)
    return np.flatnonzero(rank < quota), np.flatnonzero(rank >= quota + gap)


def _rank_in_group(groups: Array) -> Array:
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups[order]]
    return rank


def _quota(groups: Array, fraction: float) -> Array:
    # Rounded first, because (1 - 0.3) * 90 is just under 63 in floating point.
    kept = np.floor(np.round((1 - fraction) * np.bincount(groups), 6))
    return np.asarray(np.maximum(kept, 1)[groups])
