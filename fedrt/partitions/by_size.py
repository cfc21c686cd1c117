"""Partitions that ignore the labels."""

import numpy as np
from pydantic import NonNegativeInt

from fedrt.partitions import draws
from fedrt.partitions.draws import Table
from fedrt.partitions.groups import Ints
from fedrt.partitions.local_tests import LocalTest
from fedrt.partitions.partitioner import Concentration, Pooled


class Iid(Pooled):
    local_test: LocalTest = "whole"
    """A client's test set: the whole set, all of its classes, or a matching share."""

    @property
    def by_label(self) -> bool:
        return False

    def _assign(self, table: Table) -> Ints:
        sizes = draws.even_sizes(table.examples, table.clients)
        return table.rng.permutation(draws.owners_of(sizes))


class Quantity(Iid):
    beta: Concentration = 0.5
    """The Dirichlet concentration of the sizes. Smaller is more unequal."""
    min_size: NonNegativeInt = 10
    """The sizes are drawn again while a client has fewer examples than this."""
    repair: bool = False
    """Whether to top up short clients from the largest when no draw meets min_size."""

    def _assign(self, table: Table) -> Ints:
        def sizes(rng: np.random.Generator) -> Ints:
            logs = draws.log_gamma(self.beta, table.clients, rng)
            return draws.cut(table.examples, draws.weights_from(logs))

        seed = draws.redraw(table, sizes, table.clients, self.min_size, self.repair, "beta")
        owners = table.rng.permutation(draws.owners_of(sizes(np.random.default_rng(seed))))
        return draws.top_up(table, owners, self.min_size)
