"""Label skew from Dirichlet draws, per class or per client."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from pydantic import Field, NonNegativeInt

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset, Examples
from fedrt.partitions import draws
from fedrt.partitions.draws import Floats, Table
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import LocalTest, classes_of
from fedrt.partitions.partitioner import Concentration, Deal, Pooled, share_of

MAX_PAIRS = 50_000_000
# The fixed cost of dividing one class, in random numbers.
_CLASS_COST = 500
# FedBench's code draws the clients' sizes with this concentration.
_SIZE_CONCENTRATION = 10.0


class _Skewed(Pooled):
    alpha: Concentration = 0.5
    """The Dirichlet concentration. Smaller is more skewed."""

    def _check_pairs(self, table: Table) -> None:
        if table.clients * table.classes > MAX_PAIRS:
            raise InputError(
                f"{table.clients:,} clients and {table.classes:,} classes need more than "
                f"{MAX_PAIRS:,} Dirichlet weights. Lower clients, or use partition=shards."
            )


class Dirichlet(_Skewed):
    """Each class is cut among the clients by its own draw, as in FedZoo-Bench's code."""

    balance: bool = True
    """Whether a client that has reached its share of the data gets none of the later classes."""
    min_size: NonNegativeInt = 15
    """Everything is drawn again while a client has fewer examples than this."""
    repair: bool = False
    """Whether to top up short clients from the largest when no draw meets min_size."""

    def _assign(self, table: Table) -> Ints:
        caps = np.full(table.clients, table.examples / table.clients)
        return self._divide(table, table.labels, caps)[0]

    def _divide(self, table: Table, labels: Ints, caps: Floats) -> tuple[Ints, int]:
        """The owners, and the seed of the weights that chose them."""
        self._check_pairs(table)
        counts = np.bincount(labels)

        def sizes(rng: np.random.Generator) -> Ints:
            total = np.zeros(table.clients, dtype=np.int64)
            for pieces in self._pieces(counts, caps, rng):
                total += pieces
            return total

        cost = len(counts) * (table.clients + _CLASS_COST)
        seed = draws.redraw(table, sizes, cost, self.min_size, self.repair, "alpha")
        return draws.top_up(table, self._owners(table, labels, caps, seed), self.min_size), seed

    def _owners(self, table: Table, labels: Ints, caps: Floats, seed: int) -> Ints:
        members = Groups.from_owners(labels, 0)
        pieces = self._pieces(members.sizes, caps, np.random.default_rng(seed))
        owners = np.empty(len(labels), dtype=np.int64)
        for rows, sizes in zip(members, pieces, strict=True):
            owners[table.rng.permutation(rows)] = draws.owners_of(sizes)
        return owners

    def _pieces(self, counts: Ints, caps: Floats, rng: np.random.Generator) -> Iterator[Ints]:
        """For each class in turn, how many of its examples each client gets."""
        held = np.zeros(len(caps), dtype=np.int64)
        for count in counts.tolist():
            logs = draws.log_gamma(self.alpha, len(caps), rng)
            # The caps add up to the data, so some client has room while examples remain.
            if self.balance and count:
                logs[held >= caps] = -np.inf
            pieces = draws.cut(count, draws.weights_from(logs))
            held += pieces
            yield pieces


class FbDirichlet(Dirichlet):
    """FedBench: unequal shares, and each class's draw cuts its training and its test examples."""

    local_test: LocalTest = "own"
    """A client's test set: its own cut, a matching share, all of its classes, or the whole set."""
    min_size: NonNegativeInt = 10
    """The classes are drawn again while a client has fewer training examples than this."""
    fraction: float = Field(1.0, gt=0, le=1)
    """The fraction of each class that is used, in both the training and the test set."""

    def _deal(self, dataset: Dataset, clients: int | None, rng: np.random.Generator) -> Deal:
        rows, test_rows = (self._thin(part, dataset, rng) for part in (dataset.train, dataset.test))
        if not len(rows):
            raise InputError(f"partition.fraction={self.fraction} keeps no examples. Raise it.")
        rows, pool, table = self._lay_table(dataset, rows, clients, rng)
        shares = rng.dirichlet(np.full(table.clients, _SIZE_CONCENTRATION))

        def caps(total: int) -> Floats:
            floors = np.floor(shares * total)
            floors[-1] += total - floors.sum()
            return floors

        # The data's own class numbers, which both sides share even if one lacks a class.
        labels = classes_of(dataset.train, dataset)[rows]
        owners, seed = self._divide(table, labels, caps(len(rows)))
        test_labels = classes_of(dataset.test, dataset)[test_rows]
        test_owners = self._owners(table, test_labels, caps(len(test_rows)), seed)
        train = Groups.from_owners(owners, table.clients, rows)
        test = Groups.from_owners(test_owners, table.clients, test_rows)
        return Deal(train, pool, test, notes=table.notes)

    def _thin(self, examples: Examples, dataset: Dataset, rng: np.random.Generator) -> Ints:
        members = Groups.from_owners(classes_of(examples, dataset), 0)
        kept = share_of(members.sizes, Fraction(str(self.fraction)))
        return np.sort(members.rows[members.random_ranks(rng) < kept[members.owners()]])


class DirichletClient(_Skewed):
    """Clients of equal size take turns to draw from their own class mix (Hsu et al., 2019)."""

    def _assign(self, table: Table) -> Ints:
        self._check_pairs(table)
        rng = table.rng
        sizes = draws.even_sizes(table.examples, table.clients)
        logs = draws.log_gamma(self.alpha, (table.clients, table.classes), rng)
        weights = draws.weights_from(logs)
        counts = rng.multinomial(sizes, weights / weights.sum(axis=1, keepdims=True))
        wishes = Groups(draws.owners_of(counts.ravel()) % table.classes, sizes)
        clients = wishes.owners()
        wished = wishes.rows[wishes.starts[clients] + wishes.random_ranks(rng)]

        # Clocks that tick at random pick uniformly among the clients that are not yet full.
        ticks = np.concatenate(([0.0], rng.standard_exponential(table.examples).cumsum()))
        turns = np.argsort(ticks[1:] - ticks[wishes.starts[clients]], kind="stable")

        members = Groups.from_owners(table.labels, table.classes)
        stock = [rng.permutation(rows).tolist() for rows in members]
        left = np.arange(table.classes)
        owners = np.empty(table.examples, dtype=np.int64)
        for client, label in zip(clients[turns].tolist(), wished[turns].tolist(), strict=True):
            if not stock[label]:
                # The largest of log weight plus Gumbel noise is a draw by those weights.
                label = left[np.argmax(logs[client, left] + rng.gumbel(size=len(left)))]
            owners[stock[label].pop()] = client
            if not stock[label]:
                left = left[left != label]
        return owners
