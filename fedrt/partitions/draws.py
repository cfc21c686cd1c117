"""Dealing, cutting and redrawing: the arithmetic that the partitions share."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedrt.base.errors import InputError
from fedrt.partitions.groups import Groups, Ints

Floats = NDArray[np.float64]

MAX_ATTEMPTS = 1000
# A count of random numbers rather than of seconds, so that every machine stops at the same draw.
MAX_DRAWN = 60_000_000


@dataclass
class Table:
    """What a partition deals from."""

    labels: Ints
    """Numbered from 0 over the classes that occur."""
    clients: int
    rng: np.random.Generator
    notes: list[str] = field(default_factory=list)

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


def even_sizes(items: int, pieces: int) -> Ints:
    """Sizes that differ by at most one, larger first."""
    sizes: Ints = items // pieces + (np.arange(pieces) < items % pieces)
    return sizes


def cut(items: int, weights: Floats) -> Ints:
    """The sizes of pieces whose boundaries are floor(items * cumulative share)."""
    cumulative = weights.cumsum()
    # Dividing by the last sum makes it exactly 1, so rounding gives nothing to a weight of 0.
    sizes: Ints = (cumulative / cumulative[-1] * items).astype(np.int64)
    sizes[1:] -= sizes[:-1].copy()
    return sizes


def owners_of(sizes: Ints) -> Ints:
    return np.repeat(np.arange(len(sizes)), sizes)


def log_gamma(alpha: float, shape: int | tuple[int, int], rng: np.random.Generator) -> Floats:
    """Logarithms of unnormalised Dirichlet weights, which at a tiny alpha would underflow."""
    logs: Floats = np.log(rng.standard_gamma(alpha + 1, shape))
    return logs - rng.standard_exponential(shape) / alpha


def weights_from(logs: Floats) -> Floats:
    weights: Floats = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights


def attempts(cost: int) -> int:
    """How often a draw of `cost` random numbers may be repeated."""
    return max(1, min(MAX_ATTEMPTS, MAX_DRAWN // cost))


def redraw(
    table: Table,
    sizes_of: Callable[[np.random.Generator], Ints],
    cost: int,
    least: int,
    repair: bool,
    parameter: str,
) -> int:
    """The seed of the first draw that gives each client `least` examples.

    Failing that, and if it may be repaired, the seed of the draw that came closest.
    """
    if table.clients * least > table.examples:
        raise InputError(
            f"{table.clients:,} clients of at least {least} examples need "
            f"{table.clients * least:,}, and there are {table.examples:,}. "
            "Lower clients or partition.min_size."
        )
    shortfalls: dict[int, int] = {}
    seeds: list[int] = table.rng.integers(2**63, size=attempts(cost)).tolist()
    for seed in seeds:
        shortfalls[seed] = np.maximum(least - sizes_of(np.random.default_rng(seed)), 0).sum()
        if shortfalls[seed] == 0:
            return seed
    if not repair:
        raise InputError(
            f"None of {len(seeds):,} draws gave all {table.clients:,} clients at least {least} "
            "examples. Set partition.repair=true to top up the short clients from the largest, "
            f"or raise partition.{parameter}, or lower clients or partition.min_size."
        )
    return min(shortfalls, key=shortfalls.__getitem__)


def top_up(table: Table, owners: Ints, least: int) -> Ints:
    """Brings each client to `least` examples with random ones from the currently largest."""
    sizes = np.bincount(owners, minlength=table.clients)
    short = np.flatnonzero(sizes < least)
    if not len(short):
        return owners
    shuffled = table.rng.permutation(len(owners))
    held = Groups.from_owners(owners[shuffled], table.clients, shuffled)
    donors = [(-size, client) for client, size in enumerate(sizes.tolist()) if size > least]
    heapq.heapify(donors)
    repaired = owners.copy()
    for client in short:
        need = least - int(sizes[client])
        while need:
            negated, donor = heapq.heappop(donors)
            size = -negated
            moved = min(need, size - least)
            repaired[held[donor][size - moved : size]] = client
            heapq.heappush(donors, (moved - size, donor))
            need -= moved
    table.notes.append(
        f"Repaired the partition: {np.count_nonzero(repaired != owners):,} examples moved from "
        f"the largest clients to bring {len(short):,} of {table.clients:,} up to {least}."
    )
    return repaired
