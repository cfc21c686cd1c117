"""Arranges runs as settings, each with a row a method, each over its seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fedrt.base.errors import InputError, unknown
from fedrt.launcher.settings import under
from fedrt.studies.figures import VALIDATION, Entry
from fedrt.studies.keys import (
    CONDITIONS,
    INCIDENTAL,
    assignment,
    method_title,
    shapes_experiment,
    show,
)
from fedrt.studies.rows import Row, Search, Setting
from fedrt.studies.runs import Run, keeps_secret

K = TypeVar("K", bound=Hashable)

METRICS = ("global", "personalized")
# Without a target of the user's, it is this share of the best federated method's last accuracy.
TARGET_SHARE = 0.9
VERSION = "data, split or model"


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
    def protocols(self) -> list[list[Setting]]:
        """Tests by class and tests on a client's own mix can disagree, so nothing joins them."""
        kinds = ([own for own in self.settings if own.by_class == kind] for kind in (False, True))
        return [settings for settings in kinds if settings]


def average_ranks_in(settings: Sequence[Setting]) -> dict[str, float]:
    ranks = [{row.label: row.rank for row in own.rows if row.rank} for own in settings]
    return average_ranks([own for own in ranks if own])


def compare(
    entries: list[Entry],
    apart: Mapping[Path, Sequence[str]],
    select: Sequence[str],
    metric: str | None,
    target: float | None,
    baseline: str | None,
) -> Comparison:
    """`apart` has, for each sweep's folder, the keys in which its methods are meant to differ."""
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
    experiments = [
        experiment
        for members in _sorted_groups(entries, conditions)
        for experiment in _experiments(members, conditions, chosen, apart)
    ]
    for name, members in experiments:
        setting = Setting(name, [], [])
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
                setting.rows.append(Row(label, candidates[0].attempts, figure))
        setting.rank(figure, method_title(baseline or "fedavg"))
        _mark(setting, [key for key in keys if shapes_experiment(key)])
        _aim(setting, figure, target)
        settings.append(setting)
    if baseline and not any(setting.reference for setting in settings):
        labels = {row.label.lower() for setting in settings for row in setting.rows}
        raise unknown("baseline", baseline, labels)
    varied = list(dict.fromkeys(key for own in variants.values() for key in own))
    return Comparison(settings, figure, chosen, varied, list(dict.fromkeys(repeats)))


def average_ranks(columns: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Rounded half up to one decimal, for those that are in every column."""
    everywhere = [n for n in (columns[0] if columns else ()) if all(n in own for own in columns)]
    count = len(columns)
    return {
        n: (20 * sum(own[n] for own in columns) + count) // (2 * count) / 10 for n in everywhere
    }


def _experiments(
    entries: list[Entry], stated: list[str], chosen: list[str], apart: Mapping[Path, Sequence[str]]
) -> Iterator[tuple[str, list[Entry]]]:
    """Parts what differs in its model or split without being meant to, and names each part."""
    folders = {entry.run.folder.parent for entry in entries}

    def meant(key: str) -> bool:
        spared = (tuple(k.removesuffix(".name") for k in apart.get(own, ())) for own in folders)
        return key != "partition.local_test" and (
            key in chosen or all(under(key, s) for s in spared)
        )

    keys = list(dict.fromkeys(k for entry in entries for k in entry.config if shapes_experiment(k)))
    telling = _telling(entries, [key for key in keys if not meant(key)], lambda _: None)
    for members in _sorted_groups(entries, telling):
        label = _label(members[0], [*stated, *telling])
        kinds = _by_digests(members, _values([*filter(meant, keys), "seed"]))
        for number, kind in enumerate(kinds, 1):
            version = f"{VERSION} {number}" if len(kinds) > 1 else ""
            yield ", ".join(filter(None, [label, version])), kind


def _by_digests(entries: list[Entry], twins: Callable[[Entry], Any]) -> list[list[Entry]]:
    """Equal settings may still have met other data or code. What a run lacks fits anything."""
    kinds: list[tuple[dict[Any, Any], list[Entry]]] = []
    for entry in sorted(entries, key=lambda entry: entry.method):
        own = entry.summary
        digests = enumerate((own.identity.get("data"), own.split_sha256, own.model_code))
        marks = {(twins(entry), place): mark for place, mark in digests if mark}
        fits = (kind for kind in kinds if all(kind[0].get(k, v) == v for k, v in marks.items()))
        if not (kind := next(fits, None)):
            kinds.append(kind := ({}, []))
        kind[0].update(marks)
        kind[1].append(entry)
    return [members for _, members in kinds]


def _mark(setting: Setting, keys: list[str]) -> None:
    for key, usual in zip(keys, map(setting.usual, keys), strict=True):
        for row in setting.rows:
            if row.config.get(key) != usual:
                row.departures.append(assignment(key, row.config.get(key)))


def _aim(setting: Setting, figure: str, target: float | None) -> None:
    """One kind of curve serves all rows, so that their costs to the target can be compared."""
    kinds = ["personalized_accuracy", "validation_accuracy", "accuracy"]
    for kind in kinds if figure.startswith("personalized") else ["accuracy"]:
        ends = [
            (not row.baseline, statistics.fmean(curve[max(curve)] for curve in curves))
            for row in setting.rows
            if (curves := [entry.curve(kind) for entry in row.entries]) and all(curves)
        ]
        if ends:
            setting.curve = kind
            setting.target = math.floor(TARGET_SHARE * max(ends)[1]) if target is None else target
            break
    for row in setting.rows:
        for entry, figures in row.figures.items():
            figures |= entry.to_target(setting.curve, setting.target)


def _search(method: str, candidates: list[Row]) -> Search:
    """A value that failed under some seed is not chosen."""
    if not (most := max(len(row.entries) for row in candidates)):
        return Search(method, next(iter(VALIDATION)), candidates, candidates[0])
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
    if all(entry.stopped or keeps_secret(entry.config) for entry in entries):
        return f"{kinds[0]}_accuracy"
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
        first, *others = sorted(twins, key=lambda entry: (bool(entry.stopped), entry.borrowed))
        kept.append(first)
        repeats += [entry.run for entry in others if not (entry.borrowed or entry.stopped)]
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
