"""Populations that are never listed: a client's rows follow from its id."""

from abc import abstractmethod
from fractions import Fraction

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.synthetic import MAX_DEVICES, MAX_EXAMPLES, Devices
from fedrt.partitions.groups import Ints
from fedrt.partitions.partition import Partition, Split

PAPER_DEVICES = 30


class OnDemand(Partition):
    empty = frozenset()

    def __init__(self, clients: int, training_share: Fraction) -> None:
        if not 1 <= clients <= MAX_DEVICES:
            raise InputError(f"clients={clients} is out of range. Use 1 to {MAX_DEVICES:,}.")
        self.clients, self._share = clients, training_share

    def rows(self, client: int, split: Split) -> Ints:
        if not 0 <= client < self.clients:
            raise IndexError(f"There is no client {client} among {self.clients}.")
        if split == "test":
            return self._test(client)
        if split == "validation" and self._share == 1:
            return np.zeros(0, np.int64)
        held, kept = self._held(client), self.size(client)
        return held[:kept] if split == "train" else held[kept:]

    def size(self, client: int) -> int:
        return max(self._count(client) * self._share.numerator // self._share.denominator, 1)

    @abstractmethod
    def _count(self, client: int) -> int:
        """The length of `_held`, which the coordinator needs without drawing the rows."""

    @abstractmethod
    def _held(self, client: int) -> Ints:
        """The rows for training and validation, in random order."""

    @abstractmethod
    def _test(self, client: int) -> Ints: ...


class Generated(OnDemand):
    """The devices of synthetic data."""

    def __init__(
        self, devices: Devices, clients: int | None, training_share: Fraction, unlabelled: int
    ) -> None:
        super().__init__(clients or PAPER_DEVICES, training_share)
        if unlabelled > MAX_EXAMPLES:
            raise InputError(f"partition.unlabelled is over {MAX_EXAMPLES:,}. Lower it.")
        self._devices = devices
        # The first example of each of the next devices, which take no part.
        self.unlabelled = (self.clients + np.arange(unlabelled)) * MAX_EXAMPLES
        # Devices are drawn independently, so the first ones are a fair sample.
        tested = min(self.clients, devices.test_devices)
        self.test_sample = np.concatenate([self._test(device) for device in range(tested)])
        self.notes = (
            f"The global model is tested on the {len(self.test_sample):,} test examples of "
            f"{tested:,} of the {self.clients:,} devices.",
        )

    def _count(self, client: int) -> int:
        return self._devices.size(client, "train")

    def _held(self, client: int) -> Ints:
        return self._devices.rows(client, "train")

    def _test(self, client: int) -> Ints:
        return self._devices.rows(client, "test")
