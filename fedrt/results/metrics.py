"""The figures in a record or a summary, named after the metrics. None is a best over tests."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedrt.base.errors import InputError

Scores: TypeAlias = dict[str, Any]
FLOPS = ("client_flops", "server_flops")
# Every record and summary has keys for it, whatever the task, since users' programs read them.
ALWAYS = "accuracy"
# fmt: off
CLIENT_COLUMNS = (
    "client", "train_size", "test_size", "rounds", "accuracy", "payload_down", "payload_up", "loss",
    "validation_accuracy", "validation_loss", "accuracy_before_finetune", "loss_before_finetune",
    "validation_accuracy_before_finetune", "validation_loss_before_finetune", "newcomer", "name",
    "class_counts", "chance_accuracy", "chance_loss",
)
METRIC_COLUMNS = (
    "{}", "validation_{}", "{}_before_finetune", "validation_{}_before_finetune", "chance_{}",
)
# fmt: on


def require_free(names: Collection[str]) -> None:
    """A metric's figure must not take the place of another, nor lose its own."""
    patterns = (*METRIC_COLUMNS[1:], "{}_spread")
    # The summary has final_evaluation.
    taken = {*CLIENT_COLUMNS, "test_loss", "evaluation"} - {ALWAYS, "loss"}
    taken |= {pattern.format(name) for pattern in patterns for name in names}
    if clashes := taken.intersection(names):
        raise InputError(f"The results use '{min(clashes)}' already. Rename your metric.")


def mean(values: Iterable[Any]) -> Any:
    """Of those that are defined. Figures for each class are averaged class by class."""
    present = [value for value in values if value is not None]
    if present and isinstance(present[0], list):
        return list(map(mean, itertools.zip_longest(*present)))
    return float(np.mean(present)) if present else None


def window(given: int | None, cohort: int, rounds: int) -> int:
    """How many last rounds `global_<metric>` covers."""
    return min(given, rounds) if given else min(cohort, max(rounds // 10, 1))


def of_round(scores: Scores | None = None, undefined: Scores | None = None) -> Scores:
    """The global model's part of a round's record."""
    found = dict(scores or {})
    record = {ALWAYS: found.get(ALWAYS), "test_loss": found.pop("loss", None)}
    record |= {"metrics": found} if scores else {}
    return record | ({"undefined": undefined} if undefined else {})


def curves(kind: str, names: Sequence[str], clients: Collection[Scores]) -> Scores:
    """Means over clients for a round's record. The loss stands in where there is no metric."""
    shown = [name for name in names if name != "loss"] or names
    return {f"{kind}_{name}": _over(clients, name) for name in (ALWAYS, *shown)}


def over_rounds(names: Sequence[str], tested: Sequence[dict[str, Any]]) -> Scores:
    scores = [record.get("metrics", {}) | {"loss": record["test_loss"]} for record in tested]
    figures: Scores = {"metrics": {n: scores[-1].get(n) for n in names if n != "loss"}}
    for name in (ALWAYS, *names):
        figures |= {f"global_{name}": _over(scores, name), f"final_{name}": scores[-1].get(name)}
    return figures


def over_clients(
    names: Sequence[str], members: Collection[Scores], newcomers: Collection[Scores]
) -> Scores:
    """Unweighted over the clients on whose data a metric is defined."""
    figures = Scores()
    for name in (ALWAYS, *names):
        figures |= {
            f"personalized_{name}": _over(members, name),
            f"personalized_{name}_before_finetune": _over(members, f"{name}_before_finetune"),
            f"validation_{name}": _over(members, f"validation_{name}"),
            f"newcomer_{name}": _over(newcomers, name),
        }
    return figures


def fairness(values: Iterable[Any], higher: bool | None) -> Scores:
    """How a metric varies from client to client."""
    scores = np.sort([value for value in values if isinstance(value, float | int)])
    if not len(scores):
        return {"fairness_std": None, "fairness": None}
    tenth = max(len(scores) // 10, 1)
    lowest, highest = float(scores[:tenth].mean()), float(scores[-tenth:].mean())
    worst, best = (highest, lowest) if higher is False else (lowest, highest)
    return {
        "fairness_std": float(scores.std()),
        "fairness": {
            "percentile_10": float(np.percentile(scores, 10)),
            "percentile_90": float(np.percentile(scores, 90)),
            "worst_tenth": worst,
            "best_tenth": best,
            "gap": highest - lowest,
        },
    }


def _over(scores: Iterable[Mapping[str, Any]], name: str) -> Any:
    return mean(own.get(name) for own in scores)


def add(first: Any, second: Any) -> Any:
    """A sum with an unknown part is unknown."""
    return None if first is None or second is None else first + second


def totals(records: Iterable[dict[str, Any]]) -> dict[str, Any]:
    sums: dict[str, Any] = dict.fromkeys(FLOPS, 0) | {"bytes": {}, "seconds": {}}
    for record in records:
        for name in FLOPS:
            sums[name] = add(sums[name], record.get(name))
        for unit in ("bytes", "seconds"):
            for name, value in record[unit].items():
                sums[unit][name] = add(sums[unit].get(name, 0), value)
    return sums
