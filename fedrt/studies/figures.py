"""The figures of one run. None is a best over rounds."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fedrt.launcher.settings import Layer
from fedrt.studies.keys import method_title
from fedrt.studies.runs import Client, Run, Summary

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Measure:
    title: str
    unit: Literal["percent", "bytes", "number"]
    better: Literal[-1, 0, 1]


QUALITY = {
    "global_accuracy": Measure("Global accuracy", "percent", 1),
    "personalized_accuracy": Measure("Personalized accuracy", "percent", 1),
    "fairness_std": Measure("Fairness (std)", "percent", -1),
    "worst_tenth": Measure("Worst tenth", "percent", 1),
    "newcomer_accuracy": Measure("Newcomer accuracy", "percent", 1),
    "global_loss": Measure("Global loss", "number", -1),
    "personalized_loss": Measure("Personalized loss", "number", -1),
    "epsilon": Measure("Privacy epsilon", "number", 0),
}
COST = {
    "bytes": Measure("Traffic", "bytes", -1),
    "bytes_per_client_round": Measure("Per client and round", "bytes", -1),
    "seconds": Measure("Seconds", "number", -1),
    "seconds_per_round": Measure("Seconds a round", "number", -1),
    "simulated_seconds": Measure("Simulated seconds", "number", -1),
}
# What a curve is drawn against, and what reaching the target costs.
CLOCKS = {
    "rounds": Measure("Rounds", "number", -1),
    "bytes": COST["bytes"],
    "seconds": COST["seconds"],
    "simulated_seconds": COST["simulated_seconds"],
}
TO_TARGET = {f"{clock}_to_target": measure for clock, measure in CLOCKS.items()}
VALIDATION = {
    "validation_accuracy": Measure("Validation accuracy", "percent", 1),
    "validation_loss": Measure("Validation loss", "number", -1),
}
MEASURES = QUALITY | COST | TO_TARGET | VALIDATION
CURVES = {
    "accuracy": "Global accuracy",
    "personalized_accuracy": "Personalized accuracy",
    "validation_accuracy": "Validation accuracy after local training",
    "test_loss": "Global loss",
}


@dataclass(frozen=True, eq=False)
class Entry:
    """A finished run, before or after its fine-tuning."""

    run: Run
    summary: Summary
    config: Layer
    tuned: bool

    @staticmethod
    def all_of(run: Run) -> list["Entry"]:
        if run.summary is None:
            return []
        plain = {key: value for key, value in run.config.items() if not key.startswith("finetune.")}
        base = Entry(run, run.summary, plain, False)
        tuned = Entry(run, run.summary, dict(run.config), True)
        return [base, tuned] if run.config.get("finetune.epochs") else [base]

    @property
    def method(self) -> str:
        return method_title(self.config["algorithm.name"]) + "+FT" * self.tuned

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def borrowed(self) -> bool:
        """Whether this is the first half of a run that went on to fine-tune."""
        return not self.tuned and bool(self.run.config.get("finetune.epochs"))

    def scores(self, name: str) -> list[float]:
        """A column of clients.csv, for the clients that trained and have data to be scored on."""
        values = (self.score(client, name) for client in self.run.clients if not client.newcomer)
        return [value for value in values if value is not None]

    def score(self, client: Client, name: str) -> float | None:
        before = self.borrowed and not client.newcomer
        value: float | None = getattr(client, name + "_before_finetune" * before)
        return value

    @cached_property
    def clocks(self) -> dict[str, list[float]]:
        """What had been spent by the end of each round, with what was spent before the first."""
        rounds, setup = self.run.rounds, self.summary.setup
        clocks: dict[str, list[float]] = {
            "rounds": [own.round for own in rounds],
            "bytes": _running(own.payload for own in (setup, *rounds))[1:],
            "seconds": _running(own.training_seconds for own in (setup, *rounds))[1:],
        }
        simulated = [own.simulated_seconds for own in rounds if own.simulated_seconds is not None]
        return clocks | ({"simulated_seconds": simulated} if len(simulated) == len(rounds) else {})

    def curve(self, name: str) -> dict[int, float]:
        """By the round's index. Only personal models are tested after fine-tuning, if at all."""
        if self.borrowed if name == "personalized_accuracy" else self.tuned:
            return {}
        values = enumerate(getattr(own, name) for own in self.run.rounds)
        return {index: value for index, value in values if value is not None}

    @cached_property
    def figures(self) -> Figures:
        summary, rounds, accuracies = self.summary, self.run.rounds, sorted(self.scores("accuracy"))
        visits = sum(own.cohort for own in rounds)
        totals = {clock: values[-1] for clock, values in self.clocks.items() if values}
        return {
            "global_accuracy": None if self.tuned else summary.global_accuracy,
            "personalized_accuracy": mean(accuracies),
            "fairness_std": statistics.pstdev(accuracies) if accuracies else None,
            "worst_tenth": mean(accuracies[: max(len(accuracies) // 10, 1)]),
            "newcomer_accuracy": summary.newcomer_accuracy,
            "global_loss": None if self.tuned else summary.final_loss,
            "personalized_loss": mean(self.scores("loss")),
            "epsilon": summary.epsilon,
            "validation_accuracy": mean(self.scores("validation_accuracy")),
            "validation_loss": mean(self.scores("validation_loss")),
            "bytes": totals.get("bytes"),
            "bytes_per_client_round": sum(r.payload for r in rounds) / visits if visits else None,
            "seconds": totals.get("seconds"),
            "seconds_per_round": mean(own.training_seconds for own in rounds),
            "simulated_seconds": totals.get("simulated_seconds"),
        }

    def to_target(self, curve: str, target: float | None) -> Figures:
        """What had been spent at the first tested round that reached the target."""
        points = self.curve(curve).items() if target is not None else ()
        first = next((index for index, value in points if value >= (target or 0)), None)
        return {
            f"{clock}_to_target": self.clocks[clock][first]
            if first is not None and clock in self.clocks
            else None
            for clock in CLOCKS
        }


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values else None


def _running(values: Iterable[float]) -> list[float]:
    return list(itertools.accumulate(values))
