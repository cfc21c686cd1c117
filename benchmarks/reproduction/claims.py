"""The papers' 19 claims, each as parts that are computed from results.

Where a claim is in words, its parts say how it is read. Only the claims on traffic and time go by
runs that were cut down.
"""

import itertools
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from fedrt.studies.comparison import average_ranks
from fedrt.studies.recipe import THRESHOLDS

from .results import NotRun, Results, published
from .studies import FEDBENCH, LEVELS, RATES

Finding = tuple[bool, str]
"""Whether a part holds, and the figures that say so."""
Part = Callable[[Results], Finding]

HELD, NOT_HELD, NOT_RUN = "held", "not held", "not run"
GLOBAL, PERSONAL, FAIRNESS = "global_accuracy", "personalized_accuracy", "fairness_std"
NEWCOMERS, TUNED = "newcomer_accuracy", "FedAvg+FT"
BASELINES = ("Local", "Centralized", "Centralized+FT")
PAIR = ("fb_mnist", "fb_cifar10")
PAPER = published()


@dataclass(frozen=True)
class Verdict:
    claim: str
    status: str
    parts: list[tuple[str, str, str]]
    """Each part's reading, status and evidence."""


def judge(results: Results) -> list[Verdict]:
    """A claim is held if all its parts are, and not held if any that was run is not."""
    records = results.where(variant="definition").records
    usable = Results([r for r in records if r["scale"] == "full" or r["table"] == "cost"])
    verdicts = []
    for claim, parts in CLAIMS.items():
        found = [(reading, *_attempt(part, usable)) for reading, part in parts.items()]
        statuses = {status for _, status, _ in found}
        status = next(own for own in (NOT_HELD, NOT_RUN, HELD) if own in statuses)
        verdicts.append(Verdict(claim, status, found))
    return verdicts


def study_figure(method: str) -> str:
    """FedZoo-Bench's studies set FedAvg's global accuracy against the others' personalized one."""
    return GLOBAL if method == "FedAvg" else PERSONAL


def _attempt(part: Part, results: Results) -> tuple[str, str]:
    try:
        holds, evidence = part(results)
    except NotRun:
        return NOT_RUN, ""
    return HELD if holds else NOT_HELD, evidence


def _each(check: Callable[..., Finding], reading: str, cases: Iterable[str]) -> dict[str, Part]:
    return {f"{case}: {reading}": partial(check, case) for case in cases}


def ranks(scores: dict[str, float]) -> dict[str, int]:
    """FedBench's rule: the highest is first, and ties all take the best rank (1, 1, 3)."""
    return {name: 1 + sum(other > own for other in scores.values()) for name, own in scores.items()}


# FedZoo-Bench's studies.


def _last_rounds(measure: Callable[[list[float]], float], about: float, r: Results) -> Finding:
    if not (curves := r.where(table="metric", method="FedAvg").values("last_rounds")):
        raise NotRun
    found = statistics.fmean(map(measure, curves))
    return abs(found - about) <= about / 2, f"{found:.1f}"


def _partial_test(method: str, results: Results) -> Finding:
    if not (runs := results.where(table="metric", method=method).values("partial_test")):
        raise NotRun
    shift = statistics.fmean(max(abs(value - own[-1]) for value in own) for own in runs)
    return shift >= 0.5, f"up to {shift:.1f}"


def _study(results: Results, method: str, partition: str, level: float | None, e: int) -> float:
    wanted = {"partition": partition, "level": level, "epochs": e, "method": method}
    return results.mean(study_figure(method), table="thresholds", **wanted)


def _epochs(results: Results) -> list[int]:
    epochs = sorted(results.where(table="thresholds").distinct("epochs"))
    if len(epochs) < 2:
        raise NotRun
    return epochs


def _levels(results: Results, partition: str) -> list[float]:
    """A level at which FedAvg diverged, under any E, compares nothing."""
    own = results.where(table="thresholds", partition=partition, method="FedAvg")
    return [
        level
        for level in LEVELS[partition]
        if not any(own.where(level=level, epochs=e).always_diverged for e in own.distinct("epochs"))
    ]


def _tuning_wins(results: Results, partition: str, epochs: int) -> list[float]:
    return [
        level
        for level in _levels(results, partition)
        if _study(results, TUNED, partition, level, epochs)
        > _study(results, "FedAvg", partition, level, epochs)
    ]


def _sides(partition: str, results: Results) -> Finding:
    wrong = []
    for epochs in _epochs(results):
        wins = _tuning_wins(results, partition, epochs)
        threshold = round(
            THRESHOLDS[partition][epochs] * (10 if partition == "label_skew" else 1), 6
        )
        wrong += [
            f"{level:g} at E={epochs}"
            for level in _levels(results, partition)
            if level != threshold and (level in wins) != (level < threshold)
        ]
    return not wrong, f"wrong side: {', '.join(wrong)}" if wrong else f"E in {_epochs(results)}"


def _thresholds_rise(results: Results) -> Finding:
    fewest, *_, most = _epochs(results)
    edges = {
        partition: [max(_tuning_wins(results, partition, e), default=0) for e in (fewest, most)]
        for partition in LEVELS
    }
    changes = [high - low for low, high in edges.values()]
    evidence = ", ".join(f"{name} {low:g} to {high:g}" for name, (low, high) in edges.items())
    return min(changes) >= 0 and max(changes) > 0, evidence


def _local_competes(results: Results) -> Finding:
    local, *rest = (_study(results, m, "dirichlet", 0.05, 10) for m in ("Local", "FedAvg", TUNED))
    return local >= max(rest) - 5, f"{local:.1f} against {max(rest):.1f}"


def _near_iid(results: Results) -> Finding:
    weak = (alpha for alpha in _levels(results, "dirichlet") if alpha >= 0.8)
    worst = min((_study(results, "FedAvg", "dirichlet", alpha, 10) for alpha in weak), default=0)
    iid = _study(results, "FedAvg", "iid", None, 10)
    return worst >= iid - 3, f"{worst:.1f} against {iid:.1f}"


def _over_epochs(method: str, direction: int, limit: int, results: Results) -> Finding:
    epochs = [own for own in _epochs(results) if own <= limit]
    if len(epochs) < 2:
        raise NotRun
    cases = [(partition, level) for partition in LEVELS for level in _levels(results, partition)]
    first, last = (
        statistics.fmean(_study(results, method, *case, e) for case in cases)
        for e in (epochs[0], epochs[-1])
    )
    evidence = f"{first:.1f} at E={epochs[0]}, {last:.1f} at E={epochs[-1]}"
    return direction * (last - first) > 0, evidence


def _wider_range(results: Results) -> Finding:
    alpha, classes = (
        statistics.fmean(max(_tuning_wins(results, name, e), default=0) for e in _epochs(results))
        for name in LEVELS
    )
    return classes / 10 > alpha, f"{classes / 10:.2f} against {alpha:.2f}"


def _less_sensitive(results: Results) -> Finding:
    fewest, *_, most = _epochs(results)
    dirichlet, skew = (
        statistics.fmean(
            abs(_study(results, m, name, level, most) - _study(results, m, name, level, fewest))
            for level in _levels(results, name)
            for m in ("FedAvg", TUNED)
        )
        for name in LEVELS
    )
    return skew < dirichlet, f"{skew:.1f} against {dirichlet:.1f}"


def _by_rate(results: Results, partition: str) -> tuple[int, list[float]]:
    own = results.where(table="sample_rate", method="FedAvg", partition=partition)
    epochs = min(own.distinct("epochs"), default=0)
    return epochs, [own.mean(GLOBAL, sample_rate=rate, epochs=epochs) for rate in RATES]


def _rises_with_rate(partition: str, results: Results) -> Finding:
    _, values = _by_rate(results, partition)
    steady = all(after > before - 1 for before, after in itertools.pairwise(values))
    return steady and values[0] == min(values), ", ".join(f"{value:.1f}" for value in values)


def _harm_hidden(partition: str, results: Results) -> Finding:
    epochs, values = _by_rate(results, partition)
    iid, worst = _study(results, "FedAvg", "iid", None, epochs), min(values[RATES.index(0.4) :])
    low = values[RATES.index(0.1)]
    return worst - low >= (iid - low) / 2, f"{low:.1f} to {worst:.1f}; iid {iid:.1f}"


# The tables. A part needs every row that the paper has. A method that always diverged has no place.


def _scores(
    results: Results, preset: str, figure: str, table: str = "main", **level: float
) -> dict[str, float]:
    rows = PAPER.where(table=table, preset=preset).records
    printed = "traffic_params" if figure == "seconds" else figure
    methods = [r["method"] for r in rows if printed in r and r["method"] not in BASELINES]
    own = results.where(table=table, preset=preset, **level)
    return own.by_method(figure, [m for m in methods if not own.where(method=m).always_diverged])


def _order(scores: dict[str, float]) -> list[str]:
    return sorted(scores, key=lambda method: -scores[method])


def _place(preset: str, figure: str, place: int, *allowed: str, table: str = "main") -> Part:
    def part(results: Results) -> Finding:
        scores = _scores(results, preset, figure, table)
        found = _order(scores)[place]
        return found in allowed, f"{found}, {scores[found]:,.2f}".removesuffix(".00")

    return part


def _scaffold_leads(results: Results) -> Finding:
    scores = _scores(results, "gfl1", GLOBAL)
    lead = scores.pop("SCAFFOLD", 0) - max(scores.values())
    return lead > 10, f"{lead:+.1f} on {_order(scores)[0]}"


def _tuning_beats(preset: str, results: Results) -> Finding:
    scores = _scores(results, preset, PERSONAL)
    beaten = 12 - sum(value >= scores.get(TUNED, 0) for value in scores.values())
    return beaten >= 8, f"beats {beaten}"


def _fair_but_poor(results: Results) -> Finding:
    found, missing = [], False
    for preset in ("pfl1", "pfl2"):
        try:
            fair = _order(_scores(results, preset, FAIRNESS))[::-1]
            poor = _order(_scores(results, preset, NEWCOMERS, "newcomers"))[::-1]
        except NotRun:
            missing = True
            continue
        found += [f"{m} in {preset}" for m in fair[: len(fair) // 2] if m in poor[: len(poor) // 2]]
    if missing and not found:
        raise NotRun
    return bool(found), ", ".join(found) or "none"


def _average_ranks(columns: Iterable[dict[str, float]]) -> dict[str, float]:
    return average_ranks([ranks({m: round(v, 2) for m, v in own.items()}) for own in columns])


def _rank_order(results: Results) -> Finding:
    found = _average_ranks(_scores(results, preset, PERSONAL) for preset in FEDBENCH)
    top = _order(found)[::-1][:4]
    holds = top[0] == "FedMe+FT" and {*top[1:3]} == {TUNED, "FedProx+FT"} and top[3] == "Ditto"
    return holds, ", ".join(f"{method} {found[method]}" for method in top)


def _converges(preset: str, results: Results) -> Finding:
    own, quick = results.where(table="main", preset=preset), ("FedAvg", "Ditto")
    rounds = own.by_method("rounds_to_settle", (*quick, "FedMe"))
    fall = max(own.by_method("largest_fall", quick).values())
    holds = max(rounds[method] for method in quick) < rounds["FedMe"] and fall <= 5
    return holds, ", ".join([*(f"{m} {n:.0f}" for m, n in rounds.items()), f"fall {fall:.1f}"])


def _round_times(preset: str, results: Results) -> Finding:
    seconds = _scores(results, preset, "seconds", "cost")
    median, order = statistics.median(seconds.values()), _order(seconds)
    holds = seconds["FedAvg"] <= 1.1 * seconds[order[-1]]
    holds &= min(seconds["FedMe"], seconds["Ditto"]) > median
    return holds, " < ".join(order[::-1])


def _pfedme_slow(preset: str, results: Results) -> Finding:
    seconds = _scores(results, preset, "seconds", "cost")
    ratio = seconds["pFedMe"] / seconds["FedAvg"]
    return ratio >= 2, f"{ratio:.1f} times"


def _traffic(preset: str, results: Results) -> Finding:
    most, *_, least = _order(_scores(results, preset, "traffic_params", "cost"))
    return (most, least) == ("FedMe", "LG-FedAvg"), f"{most}, {least}"


def _columns(results: Results, preset: str, table: str) -> dict[float, dict[str, float]]:
    levels = sorted(PAPER.where(table=table).distinct("level"))
    return {level: _scores(results, preset, PERSONAL, table, level=level) for level in levels}


def _without(exceptions: list[str]) -> Finding:
    return not exceptions, f"not {', '.join(exceptions)}" if exceptions else ""


def _worse_with_more(preset: str, results: Results) -> Finding:
    columns = _columns(results, preset, "clients")
    return _without([m for m, value in columns[100].items() if value >= columns[20][m]])


def _best_over_clients(preset: str, method: str, results: Results) -> Finding:
    found = _average_ranks(_columns(results, preset, "clients").values())
    best = _order(found)[-1]
    return found[method] == found[best], f"{best} {found[best]}"


def _more_data_helps(preset: str, results: Results) -> Finding:
    least, *_, most = _columns(results, preset, "data_ratio").values()
    return _without([method for method, value in most.items() if value <= least[method]])


def _ranking_stays(preset: str, results: Results) -> Finding:
    least, *_, most = map(ranks, _columns(results, preset, "data_ratio").values())
    moved = statistics.fmean(abs(most[method] - least[method]) for method in most)
    return moved <= 3, f"{moved:.1f} places"


def _skew_helps(preset: str, results: Results) -> Finding:
    skewed, *_, even = _columns(results, preset, "alpha").values()
    excepted = ("HypCluster", "Ditto" if preset == "fb_mnist" else "FedMe")
    gains = {method: skewed[method] > even[method] for method in even if method not in excepted}
    return _without([m for m, gain in gains.items() if gain == (m in ("FedAvg", "FedProx"))])


_WINNERS = ("FedMe+FT", "Ditto", "HypCluster", TUNED, "FedMe+FT")

CLAIMS: dict[str, dict[str, Part]] = {
    "Under Dirichlet(0.1), FedAvg's accuracy swings over the last 10 rounds.": {
        "they span about 7 points (3.5 to 10.5)": partial(
            _last_rounds, lambda own: max(own) - min(own), 7
        ),
        "the last is about 4 from their mean (2 to 6)": partial(
            _last_rounds, lambda own: abs(own[-1] - statistics.fmean(own)), 4
        ),
    },
    "Testing on part of the test data shifts accuracy.": _each(
        _partial_test, "by half a point or more", ("FedAvg", TUNED)
    ),
    "Fine-tuning wins below Table I's thresholds and loses above, and they rise with E.": {
        **_each(_sides, "every level is on its side", LEVELS),
        "the highest level at which it wins rises, and never falls": _thresholds_rise,
    },
    "At E=10, Local competes under strong skew, and weak skew costs FedAvg little.": {
        "at alpha 0.05, Local is within 5 points of the best": _local_competes,
        "from alpha 0.8, FedAvg is within 3 points of iid": _near_iid,
    },
    "FedAvg does better with fewer local epochs, and FedAvg+FT with more.": {
        "FedAvg's mean over all levels falls": partial(_over_epochs, "FedAvg", -1, 20),
        "FedAvg+FT's rises, up to E=10": partial(_over_epochs, TUNED, 1, 10),
    },
    "Label skew favours personalization more widely than Dirichlet, and depends less on E.": {
        "the highest k/K at which fine-tuning wins is above the highest alpha": _wider_range,
        "accuracy moves less with E": _less_sensitive,
    },
    "Accuracy rises with the sample rate, and a high rate hides heterogeneity.": {
        **_each(_rises_with_rate, "0.05 is worst, and no step up loses a point", LEVELS),
        **_each(_harm_hidden, "from 0.4, half of the gap between 0.1 and iid is closed", LEVELS),
    },
    "SCAFFOLD wins gfl1 and FedProx wins gfl2. FedDF is last in both.": {
        "gfl1: SCAFFOLD leads by over 10 points": _scaffold_leads,
        "gfl1: FedDF is last": _place("gfl1", GLOBAL, -1, "FedDF"),
        "gfl2: FedProx is first": _place("gfl2", GLOBAL, 0, "FedProx"),
        "gfl2: FedAvg is second": _place("gfl2", GLOBAL, 1, "FedAvg"),
        "gfl2: FedDF is last": _place("gfl2", GLOBAL, -1, "FedDF"),
    },
    "No personalized method wins both presets, and FedAvg+FT beats most.": {
        "pfl1: Per-FedAvg is first": _place("pfl1", PERSONAL, 0, "Per-FedAvg"),
        "pfl2: APFL is first": _place("pfl2", PERSONAL, 0, "APFL"),
        **_each(_tuning_beats, "FedAvg+FT beats 8 of the other 11", ("pfl1", "pfl2")),
    },
    "Ditto is fairest in pfl2, and SubFedAvg or Per-FedAvg in pfl1.": {
        "pfl1: the text names one, and the table the other": _place(
            "pfl1", FAIRNESS, -1, "SubFedAvg", "Per-FedAvg"
        ),
        "pfl2: Ditto has the least spread": _place("pfl2", FAIRNESS, -1, "Ditto"),
    },
    "A fair method can serve newcomers badly.": {
        "one of the fairer half is in the worse half on newcomers": _fair_but_poor,
        "pfl1: Per-FedAvg is best on newcomers": _place(
            "pfl1", NEWCOMERS, 0, "Per-FedAvg", table="newcomers"
        ),
        "pfl2: APFL is best on newcomers": _place("pfl2", NEWCOMERS, 0, "APFL", table="newcomers"),
    },
    "No federated method wins on every dataset.": {
        f"{preset}: {method} is first": _place(preset, PERSONAL, 0, method)
        for preset, method in zip(FEDBENCH, _WINNERS, strict=True)
    },
    "In average rank, only FedMe+FT beats FedAvg+FT and FedProx+FT.": {
        "those three lead, and Ditto follows": _rank_order
    },
    "FedAvg and Ditto converge quickly and steadily, and FedMe more slowly.": _each(
        _converges,
        "both reach 95% of their final accuracy first, and never fall 5 points",
        FEDBENCH,
    ),
    "FedAvg has the shortest rounds. FedMe, Ditto and pFedMe have long ones.": {
        **_each(
            _round_times,
            "FedAvg is within 10% of the shortest; FedMe and Ditto are above the median",
            FEDBENCH,
        ),
        **_each(_pfedme_slow, "pFedMe takes twice FedAvg's time", ("fb_shakespeare", *PAIR)),
    },
    "FedMe sends the most and LG-FedAvg the least.": _each(_traffic, "most, least", FEDBENCH),
    "Every federated method is worse with 100 clients than with 20.": {
        **_each(_worse_with_more, "all are worse", PAIR),
        "fb_mnist: FedAvg+FT ranks best": partial(_best_over_clients, "fb_mnist", TUNED),
        "fb_cifar10: Ditto ranks best": partial(_best_over_clients, "fb_cifar10", "Ditto"),
    },
    "Accuracy rises with the amount of data, and the ranking changes little.": {
        **_each(_more_data_helps, "all gain from a quarter to the whole", PAIR),
        **_each(_ranking_stays, "ranks move by at most 3 places on average", PAIR),
    },
    "With more skew, FedAvg and FedProx lose while personalized methods gain.": _each(
        _skew_helps, "from alpha 5 to 0.1, apart from the paper's own exceptions", PAIR
    ),
}
