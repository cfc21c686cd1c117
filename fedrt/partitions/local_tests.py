"""Clients' test sets, where the partition or the data does not bring its own."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from fedrt.data.dataset import Dataset, Examples
from fedrt.partitions.groups import Groups, Ints

LocalTest = Literal["by_class", "whole", "matched", "own"]


class Whole:
    def __init__(self, dataset: Dataset) -> None:
        self._examples = len(dataset.test)

    def __getitem__(self, client: int) -> Ints:
        return np.arange(self._examples)


class ByClass:
    """All test examples of each class that a client holds. They overlap, so none is stored."""

    def __init__(self, dataset: Dataset, *held: Callable[[int], Ints]) -> None:
        self._held = held
        self._train = classes_of(dataset.train, dataset)
        self._test = Groups.from_owners(classes_of(dataset.test, dataset), dataset.classes or 1)

    def __getitem__(self, client: int) -> Ints:
        rows = np.concatenate([rows_of(client) for rows_of in self._held])
        classes = np.unique(self._train[rows])
        return np.sort(np.concatenate([rows[:0], *(self._test[label] for label in classes)]))


def matched(dataset: Dataset, train: Groups, rng: np.random.Generator) -> Groups:
    """Disjoint sets: each class's test examples are shared as its training examples are."""
    count = dataset.classes or 1
    labels = classes_of(dataset.train, dataset)[train.rows]
    holders = Groups.from_owners(labels, count, train.owners())
    tests = Groups.from_owners(classes_of(dataset.test, dataset), count)
    owners = np.full(len(dataset.test), -1)
    for clients, rows in zip(holders, tests, strict=True):
        if len(clients) and len(rows):
            # Evenly spaced picks. A random start keeps rounding from always favouring one client.
            picks = (np.arange(len(rows)) * len(clients) + rng.integers(len(clients))) // len(rows)
            owners[rng.permutation(rows)] = clients[picks]
    return Groups.from_owners(owners, len(train))


def classes_of(examples: Examples, dataset: Dataset) -> Ints:
    """The labels, or one class for all examples where they are no classes."""
    if dataset.classes is None:
        return np.zeros(len(examples), dtype=np.int64)
    return np.asarray(examples.labels, dtype=np.int64)
