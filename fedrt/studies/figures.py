"""The figures of one run. None is a best over rounds."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, cast

from fedrt.base.toml import Layer
from fedrt.results import metrics
from fedrt.results.versions import had_free_personal_models
from fedrt.studies.keys import method_title
from fedrt.studies.runs import Client, Run, Summary, keeps_secret

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Measure:
    title: str
    unit: Literal["percent", "bytes", "flops", "number"]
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
# Seconds measure an engine's path as much as a method, so no method wins by them.
COST = {
    "client_flops": Measure("Client arithmetic", "flops", -1),
    "bytes": Measure("Traffic", "bytes", -1),
    "bytes_per_client_round": Measure("Per client and round", "bytes", -1),
    "server_flops": Measure("Server arithmetic", "flops", 0),
    "seconds": Measure("Seconds", "number", 0),
    "seconds_per_round": Measure("Seconds a round", "number", 0),
    "simulated_seconds": Measure("Simulated seconds", "number", -1),
}
# What a curve is drawn against, and what reaching the target costs.
CLOCKS = {
    "rounds": Measure("Rounds", "number", -1),
    "bytes": COST["bytes"],
    "client_flops": COST["client_flops"],
    "seconds": COST["seconds"],
    "simulated_seconds": COST["simulated_seconds"],
}
TO_TARGET = {f"{clock}_to_target": measure for clock, measure in CLOCKS.items()}
VALIDATION = {
    "validation_accuracy": Measure("Validation accuracy", "percent", 1),
    "validation_loss": Measure("Validation loss", "number", -1),
}
COUNTS = {"clients_without_test": Measure("Clients without test rows", "number", 0)}
MEASURES = QUALITY | COST | TO_TARGET | VALIDATION | COUNTS
SCORES = ("accuracy", "loss", "validation_accuracy", "validation_loss")
CURVES = {
    "accuracy": "Global accuracy",
    "personalized_accuracy": "Personalized accuracy",
    "validation_accuracy": "Validation accuracy after local training",
    "test_loss": "Global loss",
}


@dataclass(frozen=True, eq=False)
class Entry:
    """A run, before or after its fine-tuning."""

    run: Run
    summary: Summary
    config: Layer
    tuned: bool
    stopped: str | None = None
    """Why the run has no results, if it has none."""

    @staticmethod
    def all_of(run: Run, stopped: str | None = None) -> list["Entry"]:
        summary = run.summary or Summary(
            rounds=0, global_accuracy=None, personalized_accuracy=None, personalizes=False
        )
        # A value that was cleared is one that was never set.
        config = {k: v for k, v in run.config.items() if v != "none" or k.endswith(".name")}
        plain = {key: value for key, value in config.items() if not key.startswith("finetune.")}
        base = Entry(run, summary, plain, False, stopped)
        tuned = Entry(run, summary, config, True, stopped)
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

    @property
    def timed(self) -> bool:
        return not (keeps_secret(self.config) or self.summary.shared_machine)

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
        rounds, steps = self.run.rounds, (self.summary.setup, *self.run.rounds)
        spent: dict[str, list[float | None]] = {"rounds": [own.round for own in rounds]}
        if not keeps_secret(self.config):
            spent |= {
                "bytes": _running(own.payload for own in steps),
                "client_flops": _running(own.client_flops for own in steps),
                "server_flops": _running(own.server_flops for own in steps),
                "seconds": _running(own.training_seconds for own in steps) if self.timed else [],
                "simulated_seconds": [own.simulated_seconds for own in rounds],
            }
        return {
            clock: cast(list[float], values)
            for clock, values in spent.items()
            if values and None not in values
        }

    @cached_property
    def closing(self) -> Figures:
        """What the clients' own models cost on top of the rounds."""
        summary = self.summary
        free = not summary.personalizes or had_free_personal_models(self.config)
        if not summary.personalization and (self.tuned or not free):
            return dict.fromkeys(("bytes", "client_flops", "seconds", "simulated_seconds"))
        parts = [own for own in (summary.personalization, self.tuned and summary.finetuning) if own]
        # Where only some clients were evaluated, they stand for all.
        members = self.config["clients"] * (1 - self.config.get("eval.newcomers", 0))
        scale = max(math.floor(members + 1e-9) / (self.config.get("eval.clients") or math.inf), 1)
        return {
            "bytes": scale * sum(own.payload for own in parts),
            "client_flops": scale * sum(own.client_flops for own in parts),
            "seconds": scale * sum(own.seconds for own in parts),
            "simulated_seconds": sum(own.simulated_seconds or 0 for own in parts),
        }

    def spent(self, clock: str, index: int, curve: str) -> float | None:
        """For a curve's point after a round. Only the clients' own models cost more than that."""
        if clock not in self.clocks:
            return None
        closing = self.closing.get(clock, 0) if curve == "personalized_accuracy" else 0
        return None if closing is None else self.clocks[clock][index] + closing

    def curve(self, name: str) -> dict[int, float]:
        """By the round's index. Only personal models are tested after fine-tuning, if at all."""
        if self.borrowed if name == "personalized_accuracy" else self.tuned:
            return {}
        values = enumerate(getattr(own, name) for own in self.run.rounds)
        return {index: value for index, value in values if value is not None}

    @cached_property
    def figures(self) -> Figures:
        summary, rounds = self.summary, self.run.rounds
        members = [client for client in self.run.clients if not client.newcomer]
        scores = [{s: self.score(c, s) for s in SCORES} for c in members]
        own = metrics.over_clients(["loss"], scores, [])
        own |= metrics.fairness((score["accuracy"] for score in scores), higher=True)
        visits = sum(record.cohort or 0 for record in rounds)
        return {
            "global_accuracy": None if self.tuned else summary.global_accuracy,
            "personalized_accuracy": own["personalized_accuracy"],
            "fairness_std": own["fairness_std"],
            "worst_tenth": own["fairness"] and own["fairness"]["worst_tenth"],
            "newcomer_accuracy": summary.newcomer_accuracy,
            "global_loss": None if self.tuned else summary.final_loss,
            "personalized_loss": own["personalized_loss"],
            "epsilon": summary.epsilon,
            "validation_accuracy": own["validation_accuracy"],
            "validation_loss": metrics.mean(self.scores("validation_loss")),
            "clients_without_test": sum(not c.test_size for c in members) if members else None,
            **{clock: self.spent(clock, -1, "personalized_accuracy") for clock in COST},
            "bytes_per_client_round": sum(r.payload for r in rounds) / visits if visits else None,
            "seconds_per_round": metrics.mean(r.training_seconds for r in rounds if r.seconds),
        }

    def to_target(self, curve: str, target: float | None) -> Figures:
        """What had been spent at the first tested round that reached the target."""
        points = self.curve(curve).items() if target is not None else ()
        first = next((index for index, value in points if value >= (target or 0)), None)
        return {
            f"{clock}_to_target": None if first is None else self.spent(clock, first, curve)
            for clock in CLOCKS
        }


def _running(values: Iterable[float | None]) -> list[float | None]:
    """The sums after each but the first."""
    return list(itertools.accumulate(values, metrics.add))[1:]
