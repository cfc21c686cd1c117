import numpy as np
import pytest

from fedrt import partitions
from fedrt.data.dataset import Dataset, Examples


@pytest.fixture(scope="session")
def data():
    def make(counts, test_counts=None, owners=None, test_owners=None, names=None):
        """A dataset with so many examples of each class, in label order."""

        def examples(counts, owners):
            labels = np.repeat(np.arange(len(counts)), counts)
            inputs = np.arange(len(labels), dtype=np.float32)[:, None]
            return Examples(inputs, labels, None if owners is None else np.array(owners))

        if owners is not None and names is None:
            names = [f"user{n}" for n in range(max([*owners, *(test_owners or ())]) + 1)]
        test = examples(test_counts or [10] * len(counts), test_owners)
        return Dataset(examples(counts, owners), test, len(counts), tuple(names or ()))

    return make


@pytest.fixture(scope="session")
def split():
    def make(name, dataset, clients=None, seed=0, **options):
        return partitions.choose(name)(name=name, **options).split(dataset, clients, seed)

    return make


@pytest.fixture(scope="session")
def lists():
    def make(partition, split="train"):
        return [partition.rows(client, split).tolist() for client in range(partition.clients)]

    return make


@pytest.fixture(scope="session")
def counts(lists):
    def make(partition, dataset, split="train"):
        """Examples as [client, class]."""
        labels = (dataset.test if split == "test" else dataset.train).labels
        held = lists(partition, split)
        return np.array([np.bincount(labels[rows], minlength=dataset.classes) for rows in held])

    return make
