"""The figures of one run. None is a best over rounds."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from fedrt.base.toml import Layer
from fedrt.results import metrics
from fedrt.results.versions import had_free_personal_models
from fedrt.studies.keys import comparable, method_title, printable
from fedrt.studies.runs import RECORDED, Client, Figures, Run, Scored, Summary, keeps_secret

KINDS = ("global", "personalized", "newcomer", "validation")


@dataclass(frozen=True)
class Measure:
    title: str
    unit: Literal["percent", "score", "bytes", "flops", "number"]
    better: int
    """1 if higher is better, -1 if lower is, and 0 if neither is known to be."""

    @staticmethod
    def for_metric(name: str, scored: Scored) -> "Measure":
        return Measure(printable(name), "percent" if scored.unit == "%" else "score", scored.better)

    @property
    def phrase(self) -> str:
        """Its title inside a sentence."""
        return self.title[0].lower() + self.title[1:]

    @property
    def sign(self) -> str:
        return "%" * (self.unit == "percent")

    def of(self, kind: str) -> "Measure":
        return replace(self, title=f"{kind.capitalize()} {self.title}")


# Every report has columns for them, whatever the task, since users' programs read those.
RELEASED = {
    metrics.ALWAYS: Measure(metrics.ALWAYS, "percent", 1),
    "loss": Measure("loss", "score", -1),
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
COUNTS = {"clients_without_test": Measure("Clients without test rows", "number", 0)}


def measures_of(
    scored: Mapping[str, Measure], followed: str, recorded: Mapping[str, Measure]
) -> dict[str, Measure]:
    """Every figure of a report. Fairness is that of the metric `followed`."""

    def of(name: str, *kinds: str) -> dict[str, Measure]:
        return {f"{kind}_{name}": scored[name].of(kind) for kind in kinds}

    # The columns of earlier releases keep their places.
    return {
        **of(metrics.ALWAYS, "global", "personalized"),
        "fairness_std": Measure("Fairness (std)", scored[followed].unit, -1),
        "worst_tenth": replace(scored[followed], title="Worst tenth"),
        **of(metrics.ALWAYS, "newcomer"),
        **of("loss", "global", "personalized"),
        "epsilon": Measure("Privacy epsilon", "number", 0),
        **COST,
        **TO_TARGET,
        **{key: own for name in RELEASED for key, own in of(name, "validation").items()},
        **COUNTS,
        **{key: own for name in scored for key, own in of(name, *KINDS).items()},
        **{f"{RECORDED}_{name}": own.of(RECORDED) for name, own in recorded.items()},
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
        summary = run.summary or Summary(rounds=0, scored={}, personalizes=False)
        # A value that was cleared is one that was never set.
        config = {k: v for k, v in run.config.items() if v != "none" or k.endswith(".name")}
        config = comparable(config)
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

    @cached_property
    def members(self) -> list[Client]:
        return [client for client in self.run.clients if not client.newcomer]

    def scores(self, name: str) -> list[float]:
        """A column of clients.csv, for the clients that trained and for whom it is defined."""
        return [own for client in self.members if (own := self.score(client, name)) is not None]

    def score(self, client: Client, name: str) -> float | None:
        before = self.borrowed and not client.newcomer
        return client.scores.get(name + "_before_finetune" * before)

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
        closing = self.closing.get(clock, 0) if curve.startswith("personalized") else 0
        return None if closing is None else self.clocks[clock][index] + closing

    def curve(self, figure: str) -> dict[int, float]:
        """By the round's index. Only personal models are tested after fine-tuning, if at all."""
        if self.borrowed if figure.startswith("personalized") else self.tuned:
            return {}
        values = enumerate(own.figures.get(figure) for own in self.run.rounds)
        return {index: value for index, value in values if value is not None}

    @cached_property
    def figures(self) -> Figures:
        summary, rounds, members = self.summary, self.run.rounds, self.members
        visits = sum(record.cohort or 0 for record in rounds)
        last = (own for record in self.run.kept_rounds for own in record.figures.items())
        figures = {key: value for key, value in last if key.startswith(RECORDED)}
        for name in RELEASED | summary.scored:
            # Earlier releases kept no mean of the last rounds' losses.
            shared = summary.scores.get("final_loss" if name == "loss" else f"global_{name}")
            figures |= {
                f"global_{name}": None if self.tuned else shared,
                f"personalized_{name}": metrics.mean(self.scores(name)),
                f"newcomer_{name}": summary.scores.get(f"newcomer_{name}"),
                f"validation_{name}": metrics.mean(self.scores(f"validation_{name}")),
            }
        return figures | {
            "fairness_std": self.fairness(summary.fairness_metric, 1)["fairness_std"],
            "epsilon": summary.epsilon,
            "clients_without_test": sum(not c.test_size for c in members) if members else None,
            **{clock: self.spent(clock, -1, "personalized") for clock in COST},
            "bytes_per_client_round": sum(r.payload for r in rounds) / visits if visits else None,
            "seconds_per_round": metrics.mean(r.training_seconds for r in rounds if r.seconds),
        }

    def lacks(self, figure: str) -> str | None:
        """In a word, if it should have it. A method without a global model lacks no such score."""
        kind, _, name = figure.partition("_")
        if self.figures.get(figure) is not None:
            return None
        if kind == RECORDED:
            return "not recorded"
        if self.figures.get(f"{kind}_loss") is None:
            return None
        return "undefined" if name in self.summary.scored else "not scored"

    def fairness(self, name: str, better: int) -> Figures:
        own = metrics.fairness(self.scores(name), higher=better > 0)
        worst = own["fairness"] and own["fairness"]["worst_tenth"]
        return {"fairness_std": own["fairness_std"], "worst_tenth": worst}

    def to_target(self, curve: str, target: float | None, better: int) -> Figures:
        """What had been spent at the first tested round that reached the target."""
        points = self.curve(curve).items() if target is not None else ()
        first = next((n for n, value in points if better * value >= better * (target or 0)), None)
        return {
            f"{clock}_to_target": None if first is None else self.spent(clock, first, curve)
            for clock in CLOCKS
        }


def _running(values: Iterable[float | None]) -> list[float | None]:
    """The sums after each but the first."""
    return list(itertools.accumulate(values, metrics.add))[1:]
