"""Many lists of rows in one array, so that a client costs two integers rather than an object."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


class Groups:
    def __init__(self, rows: Ints, sizes: Ints) -> None:
        self.rows = rows
        self.sizes = sizes
        self.starts = np.cumsum(sizes) - sizes

    @classmethod
    def from_lists(cls, lists: Iterable[ArrayLike]) -> Self:
        arrays = [np.asarray(rows, dtype=np.int64) for rows in lists]
        sizes = np.array([len(rows) for rows in arrays], dtype=np.int64)
        return cls(np.concatenate([sizes[:0], *arrays]), sizes)

    @classmethod
    def from_owners(cls, owners: Ints, count: int, rows: Ints | None = None) -> Self:
        """Groups `rows`, by default 0, 1, ..., by owner. An owner of -1 is nobody."""
        owned = np.flatnonzero(owners >= 0)
        order = owned[np.argsort(owners[owned], kind="stable")]
        sizes = np.bincount(owners[owned], minlength=count)
        return cls(order if rows is None else rows[order], sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, group: int) -> Ints:
        start = self.starts[group]
        return self.rows[start : start + self.sizes[group]]

    def __iter__(self) -> Iterator[Ints]:
        return (self[group] for group in range(len(self)))

    def owners(self) -> Ints:
        """The group of each entry in `rows`."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def where(self, keep: NDArray[np.bool_]) -> "Groups":
        return Groups(self.rows[keep], np.bincount(self.owners()[keep], minlength=len(self)))

    def random_ranks(self, rng: np.random.Generator) -> Ints:
        """For each entry in `rows`, its place in a shuffle of its group."""
        owners = self.owners()
        shuffled = rng.permutation(len(owners))
        return shuffled[np.argsort(owners[shuffled], kind="stable")] - self.starts[owners]
