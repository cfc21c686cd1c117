"""A method's row over its seeds, and the rows of one setting."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedrt.base.toml import Layer
from fedrt.studies.criteria import MODELS, Ranking
from fedrt.studies.failures import failure_of
from fedrt.studies.figures import COST, Entry, Measure
from fedrt.studies.keys import BASELINES
from fedrt.studies.pairs import Difference, difference
from fedrt.studies.runs import Figures


class Spread(NamedTuple):
    mean: float
    std: float
    """The population's, as in FedZoo-Bench."""
    seeds: int


@dataclass(eq=False)
class Row:
    label: str
    attempts: list[Entry]
    """One a seed, whatever came of it."""
    judged_by: Ranking | None = None
    """The figure in which a seed can collapse. A choice on validation data must not ask that."""
    rank: int | None = None
    difference: Difference | None = None
    """From the setting's reference."""
    departures: list[str] = field(default_factory=list)
    """Its settings of the model and the split that most rows do not have."""

    def __post_init__(self) -> None:
        ranking = self.judged_by

        def failure(entry: Entry, kind: str) -> str | None:
            return failure_of(entry, kind, ranking.metric) if ranking else entry.stopped

        causes = {own: failure(own, ranking.kind if ranking else "") for own in self.attempts}
        self.failures = {entry: cause for entry, cause in causes.items() if cause}
        self.entries = [entry for entry in self.attempts if entry not in self.failures]
        # The kind of model that does not rank may have collapsed under some seeds too.
        self._uneven = tuple(
            kind for kind in MODELS if len({not failure(own, kind) for own in self.entries}) > 1
        )
        self.figures: dict[Entry, Figures] = {
            entry: dict(entry.figures) for entry in self.attempts if not entry.stopped
        }

    @property
    def config(self) -> Layer:
        return self.attempts[0].config

    @property
    def baseline(self) -> bool:
        return self.config["algorithm.name"] in BASELINES

    @property
    def seeds(self) -> list[int]:
        return [entry.seed for entry in self.attempts]

    def by_seed(self, figure: str) -> dict[int, float]:
        """Only where every seed that counts has it, since a mean of the lucky would mislead."""
        # A method that learned nothing has still paid.
        entries = self.entries or (list(self.figures) if figure in COST else [])
        values = {e.seed: v for e in entries if (v := self.figures[e].get(figure)) is not None}
        if figure.startswith(self._uneven):
            return {}
        return values if len(values) == len(entries) else {}

    def spread(self, figure: str) -> Spread | None:
        if not (values := list(self.by_seed(figure).values())):
            return None
        return Spread(statistics.fmean(values), statistics.pstdev(values), len(values))


@dataclass(frozen=True)
class Search:
    """The values that were tried for one row, each as a row of its own."""

    method: str
    figure: str
    measure: Measure
    candidates: list[Row]
    chosen: Row


@dataclass
class Setting:
    label: str
    ranking: Ranking
    rows: list[Row]
    searches: list[Search]
    reference: Row | None = None
    """The row that the others are paired with."""
    curve: str = ""
    """The figure that is to reach the target."""
    target: float | None = None

    @property
    def entries(self) -> list[Entry]:
        """Those with results."""
        return [entry for row in self.rows for entry in row.figures]

    @property
    def by_class(self) -> bool:
        return bool(self.usual("partition.local_test") == "by_class")

    @property
    def metrics(self) -> list[str]:
        """Those to show, the one that is followed first. The loss is shown only as that."""
        scored = (own for entry in self.entries for own in entry.summary.scored.items())
        names = (name for name, own in scored if not own.per_class and name != "loss")
        return list(dict.fromkeys([self.ranking.metric, *names]))

    def usual(self, key: str) -> Any:
        """The value that most rows have, or in a tie the reference."""
        rows = sorted(self.rows, key=lambda row: row is not self.reference)
        values = [row.config.get(key) for row in rows]
        return max(values, key=values.count)

    def rank(self, reference: str) -> None:
        """Down the rows, a new rank starts at one that is behind some row of the rank above."""
        figure, better = self.ranking.figure, self.ranking.measure.better
        values = {row: own for row in self.rows if (own := row.by_seed(figure))}
        scores = {row: better * statistics.fmean(own.values()) for row, own in values.items()}
        self.rows.sort(
            key=lambda r: (r.baseline, bool(r.failures), -scores.get(r, -math.inf), r.label)
        )

        def ahead(other: Row, row: Row) -> bool:
            if bool(other.failures) != bool(row.failures):
                return not other.failures
            gap = difference(values[other], values[row])
            # Rounding alone can put one a hair ahead under every seed.
            return bool(gap and min(better * (end or 0) for end in (gap.low, gap.high)) > 1e-9)

        rivals, first = [row for row in self.rows if row in values and not row.baseline], 0
        for place, row in enumerate(rivals):
            if any(ahead(other, row) for other in rivals[first:place]):
                first = place
            row.rank = first + 1
        # Of a method's several variants, the best flatters the others least.
        named = [row for row in self.rows if _plain(row.label) == _plain(reference)]
        named += [row for row in self.rows if _plain(row.attempts[0].method) == _plain(reference)]
        self.reference = named[0] if named else None
        if self.reference in values:
            for row, own in values.items():
                row.difference = difference(own, values[named[0]])


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace(" ", "")
