"""Arranges runs as settings, each with a row a method, each over its seeds."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import is_reference
from fedrt.launcher.settings import under
from fedrt.results.versions import RENAMED
from fedrt.studies.criteria import Criteria
from fedrt.studies.figures import Entry, Measure
from fedrt.studies.keys import (
    CONDITIONS,
    INCIDENTAL,
    assignment,
    is_tunable,
    method_title,
    shapes_experiment,
    show,
)
from fedrt.studies.manifest import Manifest, remembered
from fedrt.studies.rows import Row, Search, Setting
from fedrt.studies.runs import RECORDED, Run

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# Without a target of the user's, it falls short of the best federated method's last score by this.
TARGET_SHORTFALL = 0.1
VERSION = "data, split or model"
# The tasks know these, but a report imports no torch.
DEFAULT_LOSSES = {"values": "mse", "binary": "bce", "multilabel": "bce"}


@dataclass(frozen=True)
class Comparison:
    settings: list[Setting]
    criteria: Criteria
    selected: list[str]
    varied: list[str]
    """The keys that tell rows of one method apart."""
    repeats: list[Run]
    """Runs that are left out, because another has the same configuration and seed."""

    @property
    def protocols(self) -> list[list[Setting]]:
        """Tests by class and on a client's own mix can disagree, as can two metrics."""
        ordered = sorted(self.settings, key=lambda own: own.by_class)
        return list(_group(ordered, lambda own: (own.by_class, own.ranking.figure)).values())


def average_ranks_in(settings: Sequence[Setting]) -> dict[str, float]:
    ranks = [{row.label: row.rank for row in own.rows if row.rank} for own in settings]
    return average_ranks([own for own in ranks if own])


def compare(
    entries: list[Entry],
    sweeps: Mapping[Path, Manifest],
    select: Sequence[str],
    metric: str | None,
    target: float | str | None,
    baseline: str | None,
) -> Comparison:
    _unify_paths(entries)
    _unify_losses(entries)
    keys = list(dict.fromkeys(key for entry in entries for key in entry.config))
    chosen, selector = _selection(entries, keys, select)
    if selector and not chosen:
        chosen = _selection(entries, keys, remembered(sweeps.values()))[0] or _tunable(
            entries, keys
        )
    leads = [name for sweep in sweeps.values() for name in sweep.metrics]
    criteria = Criteria(entries, metric, selector, leads)
    apart = {folder: sweep.apart for folder, sweep in sweeps.items()}
    keys = [key for key in keys if key not in (*chosen, "seed")]

    # A key makes settings where one method was run with several values of it. Where it differs
    # only from method to method, as a preset's budget for Local does, that is a warning.
    stated = list(dict.fromkeys(k for own in CONDITIONS for k in keys if under(k, (own,))))
    datasets = ["data.name"] * (len(_group(entries, _values(["data.name"]))) > 1)
    conditions = _telling(entries, stated, lambda e: (e.method, *_values(datasets)(e)), datasets)
    where = _values(conditions)

    variants: dict[str, list[str]] = {}
    for method, own in _group(entries, lambda entry: entry.method).items():
        # Runs that neither stop nor keep a round lack a stop.metric, and do not differ by that.
        several = len({entry.config.get("stop.metric") for entry in own} - {None}) > 1
        idle = INCIDENTAL if several else (*INCIDENTAL, "stop.metric")
        variant = _telling(own, [key for key in keys if not under(key, idle)], where)
        # The number of workers, say, makes rows only where it is all that tells two runs apart.
        twins = _values([*conditions, *variant, *chosen, "seed"])
        incidental = [key for key in keys if under(key, INCIDENTAL)]
        variants[method] = variant + _telling(own, incidental, twins)

    settings, repeats = [], []
    experiments = [
        experiment
        for members in _sorted_groups(entries, conditions)
        for experiment in _experiments(members, conditions, chosen, apart)
    ]
    for name, members in experiments:
        setting = Setting(name, criteria.ranking(members), [], [])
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
                    setting.searches.append(_search(label, candidates, criteria.selecting(members)))
                    candidates = [setting.searches[-1].chosen]
                setting.rows.append(Row(label, candidates[0].attempts, setting.ranking))
        setting.rank(method_title(baseline or "fedavg"))
        _mark(setting, [key for key in keys if shapes_experiment(key)])
        _aim(setting, target)
        settings.append(setting)
    if baseline and not any(setting.reference for setting in settings):
        labels = {row.label.lower() for setting in settings for row in setting.rows}
        raise unknown("baseline", baseline, labels)
    varied = list(dict.fromkeys(key for own in variants.values() for key in own))
    return Comparison(settings, criteria, chosen, varied, list(dict.fromkeys(repeats)))


def average_ranks(columns: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Rounded half up to one decimal, for those that are in every column."""
    everywhere = [n for n in (columns[0] if columns else ()) if all(n in own for own in columns)]
    count = len(columns)
    return {
        n: (20 * sum(own[n] for own in columns) + count) // (2 * count) / 10 for n in everywhere
    }


def _selection(
    entries: list[Entry], keys: list[str], words: Sequence[str]
) -> tuple[list[str], str | None]:
    """The keys among `select`'s words, and the figure. `loss` or `precision` may be either."""
    metrics = {name for entry in entries for name in entry.summary.scored}
    chosen, figures = [], []
    for word in words:
        key = next((k for k in (f"{word}.name", word, RENAMED.get(word)) if k in keys), None)
        is_metric = word in metrics and len(_group(entries, _values([key or word]))) == 1
        if ":" in word or is_metric or not (key or "." in word):
            figures.append(word)
        else:
            chosen.append(key or word)
    if len(figures) > 1:
        raise InputError(f"select goes by one figure, not by {' and '.join(figures)}. Name one.")
    return chosen, next(iter(figures), None)


def _tunable(entries: list[Entry], keys: list[str]) -> list[str]:
    """Those with several values for one method, under the same conditions."""
    where = _values([key for key in keys if under(key, CONDITIONS)])
    tunable = filter(is_tunable, keys)
    if found := [k for k in tunable if _telling(entries, [k], lambda e: (e.method, where(e)))]:
        return found
    raise InputError("select has nothing to choose from. Name a key too: select=KEY,METRIC.")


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


def _aim(setting: Setting, target: float | str | None) -> None:
    """One kind of curve serves all rows, so that their costs to the target can be compared."""
    ranking, better = setting.ranking, setting.ranking.measure.better
    aim = None if target is None else _as_target(target, ranking.measure)
    stand_ins = () if ranking.kind in ("global", RECORDED) else ("validation", "global")
    for figure in (f"{kind}_{ranking.name}" for kind in (ranking.kind, *stand_ins)):
        ends = [
            (not row.baseline, better * statistics.fmean(curve[max(curve)] for curve in curves))
            for row in setting.rows
            if (curves := [entry.curve(figure) for entry in row.entries]) and all(curves)
        ]
        if ends:
            setting.curve = figure
            setting.target = _short_of(max(ends)[1], ranking.measure) if aim is None else aim
            break
    followed = ranking.measures["worst_tenth"].better
    for row in setting.rows:
        for entry, figures in row.figures.items():
            figures |= entry.to_target(setting.curve, setting.target, better)
            figures |= entry.fairness(ranking.metric, followed)


def _short_of(merit: float, measure: Measure) -> float:
    """A round figure that is a little worse. `merit` is the score, negated if lower is better."""
    merit *= 1 - math.copysign(TARGET_SHORTFALL, merit)
    if measure.sign or not merit:
        return measure.better * math.floor(merit)
    digits = 1 - math.floor(math.log10(abs(merit)))
    return round(measure.better * math.floor(merit * 10.0**digits) / 10.0**digits, digits)


def _as_target(given: float | str, measure: Measure) -> float:
    try:
        target = float(str(given).removesuffix(measure.sign))
    except ValueError:
        example = "80.5" if measure.sign else f"0.8, in the units of {measure.phrase}"
        raise InputError(f"target={given} is no number. Write, say, target={example}.") from None
    if not (0 <= target <= 100 if measure.sign else math.isfinite(target)):
        unit = " in percent" * bool(measure.sign)
        raise InputError(f"target={given} is impossible. Give a {measure.phrase}{unit}.")
    if measure.sign and 0 < target < 1 and isinstance(given, str) and not given.endswith("%"):
        raise InputError(f"target is in percent. Write target={100 * target:g}, or {given}%.")
    return target


def _search(method: str, candidates: list[Row], figures: dict[str, Measure]) -> Search:
    """A value that failed under some seed is not chosen."""
    first, measure = next(iter(figures.items()))
    if not (most := max(len(row.entries) for row in candidates)):
        return Search(method, first, measure, candidates, candidates[0])
    for figure, measure in figures.items():
        scored = [
            (measure.better * spread.mean, row)
            for row in candidates
            if len(row.entries) == most and (spread := row.spread(figure))
        ]
        if scored:
            best = max(scored, key=lambda pair: pair[0])[1]
            return Search(method, figure, measure, candidates, best)
    entries = [entry for row in candidates for entry in row.entries]
    if first.startswith(RECORDED) or any(entry.scores("validation_loss") for entry in entries):
        raise InputError(
            f"The runs of {method} have no {measure.phrase} to select by. Name another figure in "
            "select, or only the keys."
        )
    raise InputError(
        f"select chooses on validation data, never on test data, and the runs of {method} have "
        "none. Run them with partition.validation=0.2."
    )


def _unify_paths(entries: list[Entry]) -> None:
    """The same data in two places is the same data."""
    places: dict[str, Any] = {}
    for entry in entries:
        if (mark := entry.summary.identity.get("data")) and "data.path" in entry.config:
            entry.config["data.path"] = places.setdefault(mark, entry.config["data.path"])


def _unify_losses(entries: list[Entry]) -> None:
    """To name the task's default loss changes nothing. A failed run has the others' task."""
    plain = (own for own in entries if not is_reference(own.config.get("task.name", "auto")))
    for members in _group(plain, _values(["data.name", "data.path", "data.label"])).values():
        kinds = {entry.summary.task for entry in members} - {None}
        if len(kinds) == 1 and any(entry.config.get("loss") == "auto" for entry in members):
            default = DEFAULT_LOSSES.get(kinds.pop() or "", "auto")
            for entry in members:
                if entry.config.get("loss") == default:
                    entry.config["loss"] = "auto"


def _one_a_seed(entries: list[Entry]) -> tuple[list[Entry], list[Run]]:
    kept, repeats = [], []
    for _, twins in sorted(_group(entries, lambda entry: entry.seed).items()):
        first, *others = sorted(
            twins, key=lambda own: (bool(own.stopped), own.borrowed, -len(own.summary.scored))
        )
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


def _group(entries: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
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
        assignment(re.sub(r"^(algorithm|stop)\.(?!name$)", "", key), value)
        for key, value in ((key, entry.config[key]) for key in keys if key in entry.config)
    )
