"""Spreads stored data over any number of clients, who all draw from the same examples."""

import numpy as np
from pydantic import Field

from fedrt.base.errors import InputError
from fedrt.base.streams import stream
from fedrt.data.dataset import Dataset
from fedrt.partitions import draws
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import ByClass, LocalTest, Whole, classes_of
from fedrt.partitions.on_demand import OnDemand
from fedrt.partitions.partition import Partition, RowsByClient
from fedrt.partitions.partitioner import DEFAULT_CLIENTS, Concentration, Partitioner


class Resample(Partitioner):
    examples: int = Field(100, ge=1, le=1_000_000)
    """The number of examples that each client draws. It draws a quarter as many for its test."""
    alpha: Concentration | None = None
    """If set, each client draws its mix of classes from a Dirichlet of this concentration."""
    local_test: LocalTest = "matched"
    """A client's test set: a draw from its own mix, all of its classes, or the whole set."""

    @property
    def by_label(self) -> bool:
        return self.alpha is not None

    def split(self, dataset: Dataset, clients: int | None, seed: int) -> Partition:
        self._require_stored(dataset)
        if self.by_label:
            self._require_classes(dataset)
        if not len(dataset.train):
            raise InputError("There are no training examples to draw from. Check the data.")
        pool = self._set_aside(np.arange(len(dataset.train)), stream(seed, "partition"))
        return _Resampled(
            self, dataset, DEFAULT_CLIENTS if clients is None else clients, seed, pool
        )


class _Resampled(OnDemand):
    def __init__(
        self, options: Resample, dataset: Dataset, clients: int, seed: int, unlabelled: Ints
    ) -> None:
        super().__init__(clients, options._training_share)
        self._options, self._seed, self.unlabelled = options, seed, unlabelled
        # Without a mix of classes, all examples lie in one urn.
        train, test = (
            classes_of(part, dataset) * (options.alpha is not None)
            for part in (dataset.train, dataset.test)
        )
        train[unlabelled] = -1
        urns = int(max(train.max(), test.max(initial=0))) + 1
        self._urns = {"train": Groups.from_owners(train, urns)}
        self._urns["test"] = Groups.from_owners(test, urns)
        self._tests: RowsByClient | None = None
        if options.local_test == "whole":
            self._tests = Whole(dataset)
        elif options.local_test == "by_class":
            self._tests = ByClass(dataset, self._held)
        self.notes = (
            f"Each client draws {options.examples:,} of the same "
            f"{len(train) - len(unlabelled):,} training examples, so clients overlap.",
        )

    def _count(self, client: int) -> int:
        return self._options.examples

    def _held(self, client: int) -> Ints:
        return self._draw(client, "train", self._options.examples)

    def _test(self, client: int) -> Ints:
        if self._tests is not None:
            return np.asarray(self._tests[client], np.int64)
        return self._draw(client, "test", -(-self._options.examples // 4))

    def _draw(self, client: int, split: str, count: int) -> Ints:
        urns, alpha = self._urns[split], self._options.alpha
        filled = np.flatnonzero((urns.sizes > 0) & (self._urns["train"].sizes > 0))
        if not len(filled):
            return filled
        rng, counts = stream(self._seed, "partition", client, split), np.array([count])
        if alpha is not None:
            mix = draws.log_gamma(alpha, len(urns), stream(self._seed, "partition", client, "mix"))
            weights = draws.weights_from(mix[filled])
            counts = rng.multinomial(count, weights / weights.sum())
        # Within a client an example repeats only if it must, so validation does not see training.
        drawn = [
            rng.choice(urns[urn], wanted, replace=wanted > urns.sizes[urn])
            for urn, wanted in zip(filled[counts > 0], counts[counts > 0], strict=True)
        ]
        return rng.permutation(np.concatenate(drawn))
