"""The options and the steps that all partitions share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.base.streams import stream
from fedrt.data.dataset import Dataset
from fedrt.partitions.draws import Table
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import ByClass, LocalTest, Whole, classes_of, matched
from fedrt.partitions.partition import Listed, Partition, RowsByClient

DEFAULT_CLIENTS = 10
MAX_CLIENTS = 10_000_000

Concentration = Annotated[float, Field(ge=1e-9, le=1e9)]


@dataclass
class Deal:
    """What a partition decides by itself. The options that all share settle the rest."""

    train: Groups
    unlabelled: Ints
    test: Groups | LocalTest | None = None
    """Its own test sets, or the rule that stands in for them."""
    validation: Groups | None = None
    names: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    test_sample: Ints | None = None


class Partitioner(Part):
    local_test: LocalTest = "matched"
    """A client's test set: a matching share, all of its classes, the whole set, or its own."""
    validation: float = Field(0.0, ge=0, lt=1)
    """The fraction of each client's examples that is held out for validation."""
    unlabelled: NonNegativeInt = 0
    """The number of training examples that are set aside as a public, unlabelled pool."""

    @abstractmethod
    def split(self, dataset: Dataset, clients: int | None, seed: int) -> Partition:
        """Without `clients`, there are as many as the data or the file has, or else ten."""

    @property
    def by_label(self) -> bool:
        """Whether it needs a class for each example."""
        return False

    @property
    def _training_share(self) -> Fraction:
        return 1 - Fraction(str(self.validation))

    def _require_stored(self, dataset: Dataset) -> None:
        if dataset.devices:
            raise InputError(
                f"partition={self.name} divides stored examples, but synthetic data is made for "
                "each device. Use partition=natural, with data.iid=true for devices that are alike."
            )

    def _require_classes(self, dataset: Dataset) -> None:
        if dataset.classes is None:
            raise InputError(
                f"The partition '{self.name}' divides by class, but these targets make no classes. "
                "Use partition=iid, quantity or natural, or set task=values to divide by quantile."
            )

    def _set_aside(self, rows: Ints, rng: np.random.Generator) -> Ints:
        """The unlabelled pool, drawn from `rows`."""
        if self.unlabelled and self.unlabelled >= len(rows):
            raise InputError(
                f"partition.unlabelled={self.unlabelled} leaves none of the {len(rows):,} "
                "training examples for the clients. Lower it."
            )
        return np.sort(rng.choice(rows, self.unlabelled, replace=False))


class Dealer(Partitioner):
    """A partition that lists every client's rows at the start."""

    def split(self, dataset: Dataset, clients: int | None, seed: int) -> Partition:
        self._require_stored(dataset)
        if clients is not None and not 1 <= clients <= MAX_CLIENTS:
            raise InputError(
                f"clients={clients} is out of range. Use 1 to {MAX_CLIENTS:,}, "
                "or partition=resample for more."
            )
        deal = self._deal(dataset, clients, stream(seed, "partition"))
        if not len(deal.train.rows):
            raise InputError("No client has any training examples. Check the data.")
        test = self._local_tests(dataset, deal, stream(seed, "local test"))
        train, validation = deal.train, deal.validation
        if self.validation and validation is None:
            train, validation = self._hold_out(train, stream(seed, "validation"))
        if validation is not None and (lone := np.sum(train.sizes + validation.sizes == 1)):
            deal.notes.append(
                f"{lone:,} of {len(train):,} clients have one example, which trains "
                "and does not validate."
            )
        if empty := np.count_nonzero(train.sizes == 0):
            deal.notes.append(
                f"{empty:,} of {len(train):,} clients have no training data and are never sampled."
            )
        return Listed(
            train, test, validation, deal.unlabelled, deal.names, deal.notes, deal.test_sample
        )

    @abstractmethod
    def _deal(self, dataset: Dataset, clients: int | None, rng: np.random.Generator) -> Deal: ...

    def _local_tests(self, dataset: Dataset, deal: Deal, rng: np.random.Generator) -> RowsByClient:
        match deal.test if self.local_test == "own" else self.local_test:
            case Groups() as own:
                return own
            case "whole":
                return Whole(dataset)
            case "by_class":
                held = filter(None, (deal.train, deal.validation))
                return ByClass(dataset, *(groups.__getitem__ for groups in held))
            case "matched":
                return matched(dataset, deal.train, rng)
        raise InputError(
            f"The partition '{self.name}' has no test sets of its own. "
            "Set partition.local_test to matched, by_class or whole."
        )

    def _hold_out(self, held: Groups, rng: np.random.Generator) -> tuple[Groups, Groups]:
        kept = np.maximum(share_of(held.sizes, self._training_share), 1)
        trains = held.random_ranks(rng) < kept[held.owners()]
        return held.where(trains), held.where(~trains)


def share_of(sizes: Ints, share: Fraction) -> Ints:
    """floor(share * size) without rounding error: as floats, 0.7 * 90 is just under 63."""
    return np.array(sizes.astype(object) * share.numerator // share.denominator, dtype=np.int64)


class Pooled(Dealer):
    """A partition that deals pooled examples to made-up clients."""

    @property
    def by_label(self) -> bool:
        return True

    def _deal(self, dataset: Dataset, clients: int | None, rng: np.random.Generator) -> Deal:
        rows, pool, table = self._lay_table(dataset, np.arange(len(dataset.train)), clients, rng)
        train = Groups.from_owners(self._assign(table), table.clients, rows)
        return Deal(train, pool, notes=table.notes)

    @abstractmethod
    def _assign(self, table: Table) -> Ints:
        """The client of each example, or -1 for one that is dropped."""

    def _lay_table(
        self, dataset: Dataset, rows: Ints, clients: int | None, rng: np.random.Generator
    ) -> tuple[Ints, Ints, Table]:
        """The rows that are left to deal, the unlabelled pool, and the table of the former."""
        if self.by_label:
            self._require_classes(dataset)
        if not len(rows):
            raise InputError("There are no training examples to divide. Check the data.")
        pool = self._set_aside(rows, rng)
        rows = rows[~np.isin(rows, pool)]
        _, labels = np.unique(classes_of(dataset.train, dataset)[rows], return_inverse=True)
        return rows, pool, Table(labels, clients or DEFAULT_CLIENTS, rng)
