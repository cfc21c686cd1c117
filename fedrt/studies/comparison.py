"""Arranges runs as settings, each with a row a method, each over its seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from fedrt.base.errors import InputError, unknown
from fedrt.launcher.settings import under
from fedrt.studies.figures import MEASURES, VALIDATION, Entry, Figures
from fedrt.studies.keys import BASELINES, CONDITIONS, INCIDENTAL, assignment, show
from fedrt.studies.runs import Run

K = TypeVar("K", bound=Hashable)

METRICS = ("global", "personalized")
# Without a target of the user's, it is this share of the best final accuracy.
TARGET_SHARE = 0.9


class Spread(NamedTuple):
    mean: float
    std: float
    """The population's, as in FedZoo-Bench."""
    seeds: int


@dataclass
class Row:
    label: str
    entries: list[Entry]
    """One a seed."""
    figures: list[Figures] = field(default_factory=list)
    rank: int | None = None

    def __post_init__(self) -> None:
        self.figures = [dict(entry.figures) for entry in self.entries]

    @property
    def baseline(self) -> bool:
        return self.entries[0].config["algorithm.name"] in BASELINES

    @property
    def seeds(self) -> list[int]:
        return [entry.seed for entry in self.entries]

    def spread(self, figure: str) -> Spread | None:
        """Only where every seed has the figure, since a mean of the lucky ones would mislead."""
        values = [value for own in self.figures if (value := own.get(figure)) is not None]
        if len(values) < len(self.entries):
            return None
        return Spread(statistics.fmean(values), statistics.pstdev(values), len(values))


@dataclass(frozen=True)
class Search:
    """The values that were tried for one row, each as a row of its own."""

    method: str
    figure: str
    candidates: list[Row]
    chosen: Row


@dataclass
class Setting:
    label: str
    rows: list[Row]
    searches: list[Search]
    curve: str = "accuracy"
    target: float | None = None

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    def usual(self, key: str) -> Any:
        """The value that most rows have."""
        values = [row.entries[0].config.get(key) for row in self.rows]
        return max(values, key=values.count)


@dataclass(frozen=True)
class Comparison:
    settings: list[Setting]
    metric: str
    """The figure that ranks the rows."""
    selected: list[str]
    varied: list[str]
    """The keys that tell rows of one method apart."""
    repeats: list[Run]
    """Runs that are left out, because another has the same configuration and seed."""

    @property
    def average_ranks(self) -> dict[str, float]:
        ranks = [{row.label: row.rank for row in own.rows if row.rank} for own in self.settings]
        return average_ranks([own for own in ranks if own])


def compare(
    runs: Sequence[Run], select: Sequence[str], metric: str | None, target: float | None
) -> Comparison:
    entries = [entry for run in runs for entry in Entry.all_of(run)]
    _unify_paths(entries)
    keys = list(dict.fromkeys(key for entry in entries for key in entry.config))
    chosen = [f"{key}.name" if f"{key}.name" in keys else key for key in select]
    keys = [key for key in keys if key not in (*chosen, "seed")]

    # A key makes settings where one method was run with several values of it. Where it differs
    # only from method to method, as a preset's budget for Local does, that is a warning.
    stated = list(dict.fromkeys(k for own in CONDITIONS for k in keys if under(k, (own,))))
    datasets = ["data.name"] * (len(_group(entries, _values(["data.name"]))) > 1)
    conditions = _telling(entries, stated, lambda e: (e.method, *_values(datasets)(e)), datasets)
    where = _values(conditions)

    variants: dict[str, list[str]] = {}
    for method, own in _group(entries, lambda entry: entry.method).items():
        variant = _telling(own, [key for key in keys if not under(key, INCIDENTAL)], where)
        # The number of workers, say, makes rows only where it is all that tells two runs apart.
        twins = _values([*conditions, *variant, *chosen, "seed"])
        incidental = [key for key in keys if under(key, INCIDENTAL)]
        variants[method] = variant + _telling(own, incidental, twins)

    figure, settings, repeats = _metric(entries, metric), [], []
    for members in _sorted_groups(entries, conditions):
        setting = Setting(_label(members[0], conditions), [], [])
        for method, own in _group(members, lambda entry: entry.method).items():
            for group in _sorted_groups(own, variants[method]):
                # A wrapper that is off goes without saying.
                named = [key for key in variants[method] if not _is_off(group[0], key)]
                variant_label = _label(group[0], named)
                label = f"{method} ({variant_label})" if variant_label else method
                candidates = []
                for tried in _sorted_groups(group, chosen):
                    kept, repeated = _one_a_seed(tried)
                    candidates.append(Row(_label(tried[0], chosen), kept))
                    repeats += repeated
                if len(candidates) > 1:
                    setting.searches.append(_search(label, candidates))
                    candidates = [setting.searches[-1].chosen]
                setting.rows.append(Row(label, candidates[0].entries))
        _rank(setting, figure)
        _aim(setting, figure, target)
        settings.append(setting)
    varied = list(dict.fromkeys(key for own in variants.values() for key in own))
    return Comparison(settings, figure, chosen, varied, list(dict.fromkeys(repeats)))


def ranks(scores: Mapping[str, float]) -> dict[str, int]:
    """FedBench's rule: the highest is first, and ties all take the best rank (1, 1, 3)."""
    return {name: 1 + sum(other > own for other in scores.values()) for name, own in scores.items()}


def average_ranks(columns: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Rounded half up to one decimal, for those that are in every column."""
    everywhere = [n for n in (columns[0] if columns else ()) if all(n in own for own in columns)]
    count = len(columns)
    return {
        n: (20 * sum(own[n] for own in columns) + count) // (2 * count) / 10 for n in everywhere
    }


def _rank(setting: Setting, figure: str) -> None:
    measure = MEASURES[figure]
    # Accuracies that print the same are tied.
    digits = 2 if measure.unit == "percent" else 12
    scores = {
        row.label: measure.better * round(spread.mean, digits)
        for row in setting.rows
        if (spread := row.spread(figure))
    }
    federated = {row.label for row in setting.rows if not row.baseline}
    places = ranks({label: score for label, score in scores.items() if label in federated})
    for row in setting.rows:
        row.rank = places.get(row.label)
    setting.rows.sort(key=lambda row: (row.baseline, -scores.get(row.label, -math.inf), row.label))


def _aim(setting: Setting, figure: str, target: float | None) -> None:
    """One kind of curve serves all rows, so that their costs to the target can be compared."""
    kinds = ["personalized_accuracy", "validation_accuracy", "accuracy"]
    for kind in kinds if figure.startswith("personalized") else ["accuracy"]:
        ends = [
            statistics.fmean(curve[max(curve)] for curve in curves)
            for row in setting.rows
            if all(curves := [entry.curve(kind) for entry in row.entries])
        ]
        if ends:
            setting.curve = kind
            setting.target = math.floor(TARGET_SHARE * max(ends)) if target is None else target
            break
    for row in setting.rows:
        for entry, figures in zip(row.entries, row.figures, strict=True):
            figures |= entry.to_target(setting.curve, setting.target)


def _search(method: str, candidates: list[Row]) -> Search:
    """A value that failed under some seed is not chosen."""
    most = max(len(row.entries) for row in candidates)
    for figure, measure in VALIDATION.items():
        scored = [
            (measure.better * spread.mean, row)
            for row in candidates
            if len(row.entries) == most and (spread := row.spread(figure))
        ]
        if scored:
            return Search(method, figure, candidates, max(scored, key=lambda pair: pair[0])[1])
    raise InputError(
        f"select chooses on validation data, never on test data, and the runs of {method} have "
        "none. Run them with partition.validation=0.2."
    )


def _metric(entries: list[Entry], asked: str | None) -> str:
    kinds: Sequence[str]
    if asked is None:
        personal = any(entry.tuned or entry.summary.personalizes for entry in entries)
        kinds = METRICS[::-1] if personal else METRICS
    elif (name := asked.lower().removesuffix("_accuracy")) in METRICS:
        kinds = (name,)
    else:
        raise unknown("metric", asked, METRICS)
    for figure in (f"{kind}_{unit}" for unit in ("accuracy", "loss") for kind in kinds):
        if any(entry.figures[figure] is not None for entry in entries):
            return figure
    raise InputError(f"No run has a {' or '.join(kinds)} score. Check that they have test data.")


def _unify_paths(entries: list[Entry]) -> None:
    """The same data in two places is the same data."""
    places: dict[str, Any] = {}
    for entry in entries:
        if (mark := entry.summary.identity.get("data")) and "data.path" in entry.config:
            entry.config["data.path"] = places.setdefault(mark, entry.config["data.path"])


def _one_a_seed(entries: list[Entry]) -> tuple[list[Entry], list[Run]]:
    kept, repeats = [], []
    for _, twins in sorted(_group(entries, lambda entry: entry.seed).items()):
        first, *others = sorted(twins, key=lambda entry: entry.borrowed)
        kept.append(first)
        repeats += [entry.run for entry in others if not entry.borrowed]
    return kept, repeats


def _telling(
    entries: list[Entry], keys: list[str], cell: Callable[[Entry], Any], known: Sequence[str] = ()
) -> list[str]:
    """Those of `keys` that each tell apart entries that `cell` and the keys before do not."""
    groups, telling = list(_group(entries, cell).values()), list(known)
    for key in keys:
        split = [part for group in groups for part in _group(group, _values([key])).values()]
        if len(split) > len(groups):
            groups = split
            telling.append(key)
    return telling


def _values(keys: Sequence[str]) -> Callable[[Entry], tuple[str, ...]]:
    return lambda entry: tuple(show(entry.config.get(key)) for key in keys)


def _group(entries: Iterable[Entry], by: Callable[[Entry], K]) -> dict[K, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[by(entry)].append(entry)
    return groups


def _sorted_groups(entries: list[Entry], keys: Sequence[str]) -> list[list[Entry]]:
    def order(group: list[Entry]) -> list[tuple[float, str]]:
        values = (group[0].config.get(key) for key in keys)
        return [(v, "") if isinstance(v, int | float) else (math.inf, show(v)) for v in values]

    return sorted(_group(entries, _values(keys)).values(), key=order)


def _is_off(entry: Entry, key: str) -> bool:
    return key.endswith(".name") and entry.config.get(key) == "none"


def _label(entry: Entry, keys: Sequence[str]) -> str:
    return ", ".join(
        assignment(key.removeprefix("algorithm.") if key != "algorithm.name" else key, value)
        for key, value in ((key, entry.config[key]) for key in keys if key in entry.config)
    )
