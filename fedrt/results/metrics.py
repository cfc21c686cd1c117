"""The figures in a summary. Accuracies are in percent, and none is a best over rounds."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Scores: TypeAlias = dict[str, float | None]
FLOPS = ("client_flops", "server_flops")


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None


def window(given: int | None, cohort: int, rounds: int) -> int:
    """How many last rounds `global_accuracy` covers."""
    return min(given, rounds) if given else min(cohort, max(rounds // 10, 1))


def over_rounds(tested: Sequence[dict[str, Any]]) -> Scores:
    return {
        "global_accuracy": mean(record["accuracy"] for record in tested),
        "final_accuracy": tested[-1]["accuracy"],
        "final_loss": tested[-1]["test_loss"],
    }


def personalized(clients: Collection[Scores]) -> dict[str, Any]:
    """Unweighted over the clients that have test data."""

    def column(name: str) -> list[float]:
        return [value for scores in clients if (value := scores.get(name)) is not None]

    accuracies = np.sort(column("accuracy"))
    figures: dict[str, Any] = {
        "personalized_accuracy": mean(column("accuracy")),
        "personalized_accuracy_before_finetune": mean(column("accuracy_before_finetune")),
        "personalized_loss": mean(column("loss")),
        "validation_accuracy": mean(column("validation_accuracy")),
        "fairness_std": float(accuracies.std()) if len(accuracies) else None,
        "fairness": None,
    }
    if len(accuracies):
        tenth = max(len(accuracies) // 10, 1)
        worst, best = float(accuracies[:tenth].mean()), float(accuracies[-tenth:].mean())
        figures["fairness"] = {
            "percentile_10": float(np.percentile(accuracies, 10)),
            "percentile_90": float(np.percentile(accuracies, 90)),
            "worst_tenth": worst,
            "best_tenth": best,
            "gap": best - worst,
        }
    return figures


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
