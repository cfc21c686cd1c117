"""The generator of Li et al. (2020), "Federated Optimization in Heterogeneous Networks".

Device k draws u ~ N(0, alpha²) and B ~ N(0, beta²), a linear model with entries from N(u, 1), and
a centre with entries from N(B, 1). Its inputs scatter around that centre, feature j with variance
j^-1.2, and each is labelled with the model's best class.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.base.streams import stream

FEATURES, CLASSES = 60, 10
MAX_DEVICES = 10**10
MAX_EXAMPLES = 100_000
_SPREAD = (np.arange(1, FEATURES + 1) ** -0.6).astype(np.float32)

Rows = NDArray[np.int64]
Batch = tuple[NDArray[np.float32], NDArray[np.int64]]


@dataclass(frozen=True)
class Devices:
    """Nothing is stored. In either split, device k's examples start at row k * MAX_EXAMPLES."""

    alpha: float
    beta: float
    iid: bool
    examples: int | None
    test_fraction: float
    test_devices: int
    seed: int

    def size(self, device: int, split: str) -> int:
        if train := self.examples:
            odds = self.test_fraction / (1 - self.test_fraction)
            test = int(np.ceil(round(train * odds, 6)))
        else:
            drawn = stream(self.seed, "synthetic", device, "size").lognormal(4, 2)
            total = min(int(drawn) + 50, MAX_EXAMPLES)
            train = max(int(round(total * (1 - self.test_fraction), 6)), 1)
            test = total - train
        return min(max(test, 1), MAX_EXAMPLES) if split == "test" else train

    def rows(self, device: int, split: str) -> Rows:
        return device * MAX_EXAMPLES + np.arange(self.size(device, split))

    def model(self, device: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The device's centre, and its weights as [features + 1, classes] with the bias last."""
        rng = stream(self.seed, "synthetic", "all" if self.iid else device, "model")
        weights = rng.standard_normal((FEATURES + 1, CLASSES))
        if self.iid:
            return np.zeros(FEATURES), weights
        centre = rng.normal(rng.normal(0, self.beta), 1, FEATURES)
        return centre, weights + rng.normal(0, self.alpha)

    def make(self, device: int, split: str, count: int) -> Batch:
        """A device's first examples, which are the same however many are asked for."""
        centre, weights = self.model(device)
        rng = stream(self.seed, "synthetic", device, split)
        inputs = rng.standard_normal((count, FEATURES), np.float32)
        inputs *= _SPREAD
        inputs += centre.astype(np.float32)
        return inputs, (inputs @ weights[:-1] + weights[-1]).argmax(axis=1)


class Maker:
    """Makes one split's rows as they are read."""

    def __init__(self, devices: Devices, split: str) -> None:
        self.devices, self.split = devices, split
        # Inputs and labels are read one after the other, and the test sample in every round.
        self._last: tuple[Rows, Batch] | None = None

    def read(self, rows: Rows) -> Batch:
        if self._last is None or not np.array_equal(rows, self._last[0]):
            self._last = rows.copy(), self._make(rows)
        return self._last[1]

    def _make(self, rows: Rows) -> Batch:
        inputs = np.empty((len(rows), FEATURES), np.float32)
        labels = np.empty(len(rows), np.int64)
        owners, places = np.divmod(rows, MAX_EXAMPLES)
        order = np.argsort(owners, kind="stable")
        devices, starts = np.unique(owners[order], return_index=True)
        for device, own in zip(devices.tolist(), np.split(order, starts[1:]), strict=False):
            # Rows past a device's last example start over, so that any row can be probed.
            wanted = places[own] % self.devices.size(device, self.split)
            made = self.devices.make(device, self.split, int(wanted.max()) + 1)
            inputs[own], labels[own] = made[0][wanted], made[1][wanted]
        return inputs, labels


@dataclass(frozen=True)
class Column:
    """A split's inputs or labels, indexed by an array of rows."""

    maker: Maker
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> NDArray[Any]:
        inputs, labels = self.maker.read(rows)
        return (inputs if len(self.shape) > 1 else labels).copy()


def columns(devices: Devices, split: str) -> tuple[Any, Any]:
    maker, rows = Maker(devices, split), MAX_DEVICES * MAX_EXAMPLES
    return Column(maker, (rows, FEATURES)), Column(maker, (rows,))
