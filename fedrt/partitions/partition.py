"""Which rows each client holds."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike

from fedrt.partitions.groups import Groups, Ints

Split = Literal["train", "validation", "test"]
_TELLING_CLIENTS = 16


class Partition(ABC):
    clients: int
    empty: frozenset[int]
    """The clients that have no training data."""
    unlabelled: Ints
    """Rows of the training set that no client holds, for methods that need public inputs."""
    notes: tuple[str, ...]
    """Repairs and other choices made for the user. They are printed and recorded."""
    test_sample: Ints | None = None
    """The test rows that score the global model, where that is not the whole test set."""

    @abstractmethod
    def rows(self, client: int, split: Split) -> Ints:
        """Rows of the test set for "test", and of the training set otherwise."""

    @abstractmethod
    def size(self, client: int) -> int:
        """The number of training examples."""

    def name(self, client: int) -> str:
        return str(client)

    def digest(self) -> str:
        """Of which client trains, validates and is tested on which rows."""
        digest = hashlib.sha256()
        sample = () if self.test_sample is None else self.test_sample
        for rows in ([self.clients], self.unlabelled, sample, *self._telling_rows()):
            array = np.ascontiguousarray(rows, "<i8")
            digest.update(len(array).to_bytes(8))
            digest.update(array.data)
        return digest.hexdigest()

    def _telling_rows(self) -> Iterator[ArrayLike]:
        """Where one rule gives all clients their rows, the first few show that rule."""
        for client in range(min(self.clients, _TELLING_CLIENTS)):
            yield from (self.rows(client, split) for split in get_args(Split))


class RowsByClient(Protocol):
    def __getitem__(self, client: int, /) -> ArrayLike: ...


class Listed(Partition):
    """A partition from each client's rows: `Listed([[0, 1], [2]], test=[[0], []])`."""

    def __init__(
        self,
        train: Groups | Iterable[ArrayLike],
        test: RowsByClient | None = None,
        validation: RowsByClient | None = None,
        unlabelled: ArrayLike = (),
        names: Sequence[str] = (),
        notes: Iterable[str] = (),
        test_sample: Ints | None = None,
    ) -> None:
        self.test_sample = test_sample
        self.train = train if isinstance(train, Groups) else Groups.from_lists(train)
        self.test = test
        self.validation = validation
        self.names = names
        self.clients = len(self.train)
        self.empty = frozenset(np.flatnonzero(self.train.sizes == 0).tolist())
        self.unlabelled = np.array(unlabelled, dtype=np.int64)
        self.notes = tuple(dict.fromkeys(notes))

    def rows(self, client: int, split: Split) -> Ints:
        if not 0 <= client < self.clients:
            raise IndexError(f"There is no client {client} among {self.clients}.")
        splits: dict[Split, RowsByClient | None] = {
            "train": self.train,
            "validation": self.validation,
            "test": self.test,
        }
        held = splits[split]
        # A copy, so that a caller who shuffles it does not change the partition.
        return np.array(() if held is None else held[client], dtype=np.int64)

    def size(self, client: int) -> int:
        return int(self.train.sizes[client])

    def name(self, client: int) -> str:
        return self.names[client] if self.names else str(client)

    def _telling_rows(self) -> Iterator[ArrayLike]:
        yield from super()._telling_rows()
        for held in (self.train, self.validation, self.test):
            yield from (held.rows, held.sizes) if isinstance(held, Groups) else ((), ())
