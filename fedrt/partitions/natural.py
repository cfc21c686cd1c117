"""The clients that the data comes with."""

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import LocalTest
from fedrt.partitions.on_demand import Generated
from fedrt.partitions.partition import Partition
from fedrt.partitions.partitioner import Deal, Dealer


class Natural(Dealer):
    local_test: LocalTest = "own"
    """A client's test set: its own, a matching share, all of its classes, or the whole set."""

    def split(self, dataset: Dataset, clients: int | None, seed: int) -> Partition:
        if dataset.devices is None:
            return super().split(dataset, clients, seed)
        if self.local_test != "own":
            raise InputError(
                "A synthetic device is tested on its own examples. Set partition.local_test=own."
            )
        return Generated(dataset.devices, clients, self._training_share, self.unlabelled)

    def _deal(self, dataset: Dataset, clients: int | None, rng: np.random.Generator) -> Deal:
        if dataset.train.owners is None:
            raise InputError(
                "The data has no clients of its own. Name a table's client column with "
                "data.client, or use a partition such as iid or dirichlet."
            )
        total = len(dataset.client_names)
        chosen = _draw_clients(dataset.train.owners, total, clients or total, rng)
        numbers = np.full(total, -1)
        numbers[chosen] = np.arange(len(chosen))
        owners = numbers[dataset.train.owners]

        notes = []
        pool = np.flatnonzero(owners < 0)
        if len(pool) >= self.unlabelled:
            pool = np.sort(rng.choice(pool, self.unlabelled, replace=False))
        else:
            pool = self._set_aside(np.arange(len(owners)), rng)
            notes.append(
                "Too few examples lie outside the clients that take part, so the unlabelled "
                f"pool took {np.count_nonzero(owners[pool] >= 0):,} of theirs."
            )
            owners[pool] = -1

        names = [dataset.client_names[client] for client in chosen]
        deal = Deal(Groups.from_owners(owners, len(chosen)), pool, names=names, notes=notes)
        if dataset.test.owners is not None:
            own = Groups.from_owners(numbers[dataset.test.owners], len(chosen))
            deal.test = own if own.sizes[deal.train.sizes > 0].any() else None
            if deal.test and self.local_test == "own" and len(own.rows) < len(dataset.test):
                deal.test_sample = np.sort(own.rows)
                notes.append(
                    f"The global model is tested on the {len(own.rows):,} test examples of the "
                    f"{len(chosen):,} clients that were drawn."
                )
        if deal.test is None and self.local_test == "own":
            deal.test = "matched"
            notes.append(
                "No client that trains has test data of its own, so each gets a share of the "
                "test set that matches its labels."
            )
        return deal


def _draw_clients(owners: Ints, total: int, count: int, rng: np.random.Generator) -> Ints:
    """A uniform draw, in which clients with only test data come last."""
    if count > total:
        raise InputError(
            f"clients={count}, but the data has only {total:,} of its own. Lower it, leave it "
            "out to use them all, or pool the data with a partition such as iid."
        )
    idle = np.bincount(owners, minlength=total) == 0
    return np.sort(np.lexsort((rng.permutation(total), idle))[:count])
