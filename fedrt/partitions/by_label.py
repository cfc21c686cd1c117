"""Partitions that give each client a few classes."""

import numpy as np
from pydantic import PositiveInt

from fedrt.base.errors import InputError
from fedrt.partitions import draws
from fedrt.partitions.draws import Table
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.partitioner import Pooled

# The most random numbers that are held at once while clients draw their classes.
_BLOCK = 1_000_000


class LabelSkew(Pooled):
    classes: PositiveInt = 2
    """The number of classes that each client holds."""

    def _assign(self, table: Table) -> Ints:
        self._check(table)
        owned = self._covering_classes(table)
        clients = np.repeat(np.arange(table.clients), self.classes)
        holders = Groups.from_owners(owned.ravel(), table.classes, clients)
        members = Groups.from_owners(table.labels, table.classes)
        owners = np.empty(table.examples, dtype=np.int64)
        for rows, its_holders in zip(members, holders, strict=True):
            sizes = draws.even_sizes(len(rows), len(its_holders))
            owners[table.rng.permutation(rows)] = np.repeat(its_holders, sizes)
        if scarce := np.count_nonzero(members.sizes < holders.sizes):
            table.notes.append(
                f"{scarce:,} of {table.classes:,} classes have fewer examples than clients that "
                f"drew them, so some clients hold fewer than {self.classes} classes."
            )
        return owners

    def _check(self, table: Table) -> None:
        places = table.clients * self.classes
        asked = f"{table.clients:,} clients with partition.classes={self.classes}"
        if self.classes >= table.classes:
            raise InputError(
                f"partition.classes={self.classes} must be less than the {table.classes} classes "
                "in the training data. Lower it, or use partition=iid to give every client all."
            )
        if places < table.classes:
            raise InputError(
                f"{asked} cannot cover {table.classes} classes. Raise clients or partition.classes."
            )
        if places > table.examples:
            raise InputError(
                f"{asked} need at least {places:,} examples, and there are {table.examples:,}. "
                "Lower clients or partition.classes."
            )

    def _covering_classes(self, table: Table) -> Ints:
        """Each client's classes, as [clients, classes], such that every class has a holder."""
        total = table.classes
        for _ in range(draws.attempts(table.clients * total)):
            owned = self._draw_classes(table, total)
            holders = np.bincount(owned.ravel(), minlength=total)
            if holders.all():
                return owned
        # With barely enough places a covering draw never comes, so trade duplicates for gaps.
        missing = table.rng.permutation(np.flatnonzero(holders == 0)).tolist()
        table.notes.append(
            f"No draw gave every class a client, so {len(missing):,} classes took the places "
            "of ones that several clients had drawn."
        )
        drawn = owned[:, 1:].flat
        for place in table.rng.permutation(len(drawn)).tolist():
            if missing and holders[drawn[place]] > 1:
                holders[drawn[place]] -= 1
                drawn[place] = missing.pop()
        return owned

    def _draw_classes(self, table: Table, total: int) -> Ints:
        owned = np.empty((table.clients, self.classes), dtype=np.int64)
        owned[:, 0] = np.arange(table.clients) % total
        for block in np.array_split(owned, 1 + table.clients * total // _BLOCK):
            steps = np.tile(np.arange(1, total), (len(block), 1))
            chosen = table.rng.permuted(steps, axis=1)[:, : self.classes - 1]
            block[:, 1:] = (block[:, :1] + chosen) % total
        return owned


class Shards(Pooled):
    """McMahan et al. (2017)."""

    shards: PositiveInt = 2
    """The number of shards that each client gets."""

    def _assign(self, table: Table) -> Ints:
        count = self.shards * table.clients
        if count > table.examples:
            raise InputError(
                f"{table.clients:,} clients with partition.shards={self.shards} need at least "
                f"{count:,} examples, and there are {table.examples:,}. "
                "Lower clients or partition.shards."
            )
        size, dropped = divmod(table.examples, count)
        if dropped:
            table.notes.append(
                f"The last {dropped:,} examples in label order fill no shard and are not used."
            )
        holders = table.rng.permutation(count) // self.shards
        owners = np.full(table.examples, -1)
        owners[np.argsort(table.labels, kind="stable")[: count * size]] = np.repeat(holders, size)
        return owners
