"""Which round is the best by validation, and when a run ends before its `rounds`."""

import math
from typing import Any, NamedTuple

from fedrt.base.errors import InputError
from fedrt.results.folder import RunFolder
from fedrt.results.versions import former_validation_losses
from fedrt.runtime.job import Job
from fedrt.runtime.snapshot import Snapshot
from fedrt.runtime.store import Key, Store
from fedrt.scoring import Score

BEST = Key("best")


class Best(NamedTuple):
    round: int
    value: float
    waited: int
    """Validations since."""
    ranking: str
    """What it was chosen by, and for."""


class Stopping:
    """All that it knows is in the store or the folder, so it survives a restart."""

    def __init__(self, job: Job, store: Store, folder: RunFolder) -> None:
        self.job, self.config, self.store, self.folder = job, job.config, store, folder
        self.metric = job.config.stop.metric
        self._requested = folder.stop_request()
        self._snapshot: Snapshot | None = None

    @property
    def best(self) -> Best | None:
        known = self.store.recall(BEST)
        return Best(*known) if known else None

    @property
    def kept_round(self) -> int | None:
        """The best one, if its models are the run's result."""
        return best.round if self.config.keep == "best" and (best := self.best) else None

    def resume(self, force: bool) -> None:
        if (best := self.best) and best.ranking != self._ranking:
            if not force:
                raise InputError(
                    f"Round {best.round} was the best by {best.ranking}, and cannot be compared "
                    f"by {self._ranking}. Put the metric back, or add force=true to forget that "
                    "round."
                )
            self.store.note(BEST, None)
        elif not best and self.metric == "loss":
            for round, loss in former_validation_losses(self.store.notes("round")):
                self.rank(round, loss, higher=False)
        if self.kept_round:
            self._snapshot = Snapshot(self.store)

    def rank(self, round: int, value: Score, higher: bool) -> bool:
        """Whether it is a new best. Patience counts from the first value that is defined."""
        if isinstance(value, list):
            raise one_number_needed(str(self.metric))
        best, sign = self.best, 1 if higher else -1
        to_beat = sign * best.value if best else -math.inf
        if value is not None and math.isfinite(value) and sign * value > to_beat:
            self.store.note(BEST, Best(round, value, 0, self._ranking))
            return True
        if best:
            self.store.note(BEST, best._replace(waited=best.waited + 1))
        return False

    def keep(self) -> None:
        """The models in the store are the best so far."""
        self._snapshot = self._snapshot or Snapshot(self.store)
        self._snapshot.retake()

    def request(self, round: int) -> None:
        self.folder.request_stop(round)
        self._requested = round

    def reason(self, round: int) -> str | None:
        """Why no round follows this one, if none does."""
        patience = self.config.stop.patience
        if patience and (best := self.best) and best.waited >= patience:
            return "patience"
        if round == self._requested:
            return "on_round"
        return "rounds" if round >= self.config.rounds else None

    def summary(self, rounds: int) -> dict[str, Any]:
        best = self.best
        return {
            "stopped_by": self.reason(rounds),
            "keep": "best" if self.kept_round else "last",
            "stop_metric": self.metric,
            "best_round": best and best.round,
            "best_validation": best and best.value,
        }

    def undefined(self) -> list[str]:
        if not self.metric or self.best:
            return []
        return [
            f"The validation {self.metric} has had no value in any round, so no round is the best "
            "and no patience is used up. Choose another stop.metric, or validate on more data."
        ]

    @property
    def _ranking(self) -> str:
        code = self.job.metrics_code.get(self.metric or "")
        version = f" (code {code[:8]})" if code else ""
        return f"{self.metric}{version} with keep={self.config.keep}"


def one_number_needed(metric: str) -> InputError:
    return InputError(
        f"Rounds cannot be ranked by {metric}, which is several numbers. Set stop.metric to a "
        "metric that is one, or to loss."
    )
