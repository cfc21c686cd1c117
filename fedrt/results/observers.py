"""Those who watch a run as it goes."""

import copy
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fedrt.base.errors import RunError
from fedrt.base.references import describe
from fedrt.results.disclosure import released
from fedrt.results.files import finite
from fedrt.results.metrics import ALWAYS

# A long run prints about this many lines, and at least one in so many seconds.
LINES, LONGEST_SILENCE = 100, 10
MOST_WARNINGS, MOST_CLASSES = 5, 10
Scored = dict[str, dict[str, Any]]
"""The direction and the unit of each metric, and then of the loss."""


class Observer:
    def begin(self, scored: Scored) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def round(self, record: dict[str, Any]) -> None:
        pass

    def finish(self, summary: dict[str, Any]) -> None:
        pass


class Observers(Observer):
    def __init__(self, members: list[Observer]) -> None:
        self.members = members

    def begin(self, scored: Scored) -> None:
        for member in self.members:
            member.begin(scored)

    def note(self, text: str) -> None:
        for member in self.members:
            member.note(text)

    def round(self, record: dict[str, Any]) -> None:
        for member in self.members:
            member.round(record)

    def finish(self, summary: dict[str, Any]) -> None:
        for member in self.members:
            member.finish(summary)


class Discreet(Observers):
    """Its members get only what a private run has released."""

    def __init__(self, members: list[Observer], public_test: bool) -> None:
        super().__init__(members)
        self.public_test = public_test

    def round(self, record: dict[str, Any]) -> None:
        super().round(released(record, self.public_test))

    def finish(self, summary: dict[str, Any]) -> None:
        super().finish(released(summary, self.public_test))


class Callback(Observer):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self.function = function

    def round(self, record: dict[str, Any]) -> None:
        try:
            self.function(finite(copy.deepcopy(record)))
        except Exception as error:
            message = f"on_round failed in round {record['round']}: {describe(error)}"
            raise RunError(message) from error


class Progress(Observer):
    """Whole lines without escape codes, so that a log file reads as the terminal does."""

    def __init__(self, folder: Path, rounds: int, stop_metric: str | None = None) -> None:
        self.folder, self.rounds, self.stop_metric = folder, rounds, stop_metric
        self._units: dict[str, str] = {}
        self._unprinted: dict[str, Any] | None = None
        self._seconds, self._counted, self._printed = 0.0, 0, 0.0
        self._closed, self._warnings = False, 0

    def begin(self, scored: Scored) -> None:
        self._units = {name: own["unit"] for name, own in scored.items()}

    def note(self, text: str) -> None:
        try:
            if not self._closed:
                print(text, flush=True)
        except BrokenPipeError:
            # Nobody reads any more, as after `| head`, which is no reason to lose the run.
            self._closed = True

    def round(self, record: dict[str, Any]) -> None:
        round = record["round"]
        self._seconds += record.get("seconds", {}).get("total") or 0
        self._counted += 1
        if dropped := record.get("dropped"):
            self.note(f"round {round}: dropped NaN or infinite updates of clients {dropped}")
        if (warning := outlier_warning(record)) and self._warnings < MOST_WARNINGS:
            self._warnings += 1
            more = (
                " rounds.jsonl lists any further ones." if self._warnings == MOST_WARNINGS else ""
            )
            self.note(warning + more)
        silent = time.monotonic() - self._printed > LONGEST_SILENCE
        self._unprinted = record
        if silent or round == self.rounds or round % -(-self.rounds // LINES) == 0:
            self._print(record, self.rounds - round)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._unprinted:
            self._print(self._unprinted, 0)
        scores = {name: self._closing_scores(summary, name) for name in self._units}
        if any(text for name, text in scores.items() if name != "loss"):
            del scores["loss"]
        traffic, seconds = summary.get("bytes", {}), summary.get("seconds", {})
        sizes = ", ".join(f"{k.replace('_', ' ')} {decimal(v)}" for k, v in traffic.items() if v)
        flops = {"clients": summary.get("client_flops"), "server": summary.get("server_flops")}
        operators = " and ".join(summary.get("nondeterministic_operators", ()))
        lines = {
            "stopped": _early_stop(summary),
            "best round": summary.get("best_round") and self._best(summary),
            "clients without test rows": summary.get("clients", {}).get("without_test_data"),
            "traffic": sizes or (traffic and "none"),
            "flops": ", ".join(f"{who} {own:.3g}" for who, own in flops.items() if own),
            "seconds": ", ".join(f"{name} {value:.2f}" for name, value in seconds.items()),
            "simulated seconds": "".join(_show("{:,.1f}", summary.get("simulated_seconds"))),
            "privacy": summary["noise"] and _guarantee(summary),
            "not repeatable": operators and f"PyTorch has no deterministic form of {operators}",
        }
        undefined = [("undefined", text) for text in summary.get("undefined", ())]
        for topic, text in (*scores.items(), *undefined, *lines.items(), ("results", self.folder)):
            if text:
                self.note(f"{topic}: {text}")

    def _print(self, record: dict[str, Any], rounds_left: int) -> None:
        self._printed, self._unprinted = time.monotonic(), None
        left = timedelta(seconds=int(rounds_left * self._seconds / self._counted))
        lost, traffic = record.get("discarded"), record.get("bytes", {})
        columns = [
            f"round {record['round']:>{len(str(self.rounds))}}/{self.rounds}",
            *_show("loss {:.4f}", record.get("train_loss")),
            *self._round_scores(record),
            *([f"discarded {len(lost)} of {len(record['clients'])}"] if lost else []),
            *(f"{way} {decimal(traffic[f'payload_{way}'])}" for way in ("down", "up") if traffic),
            *_show("simulated {:,.1f} s", record.get("simulated_seconds")),
            *_show(f"{{:.3f}} s  {left} left", record.get("seconds", {}).get("total")),
        ]
        self.note("  ".join(columns))

    def _round_scores(self, record: dict[str, Any]) -> Iterator[str]:
        """Those that are one number. The loss stands in where there is no metric."""
        names = [name for name in self._units if name != "loss"] or ["loss"]
        tested = {ALWAYS: record.get(ALWAYS), "loss": record.get("test_loss")}
        tested |= record.get("metrics", {})
        found = []
        for name in names:
            personal = "personalized" if len(names) == 1 else f"personalized {name}"
            found.append(("test loss" if name == "loss" else name, name, tested.get(name)))
            found.append((personal, name, record.get(f"personalized_{name}")))
        if self.stop_metric:
            value = record.get("validation", {}).get(self.stop_metric)
            found.append((f"validation {self.stop_metric}", self.stop_metric, value))
        for label, name, value in found:
            if isinstance(value, int | float):
                yield f"{label} {_figure(value, self._units[name]):>6}"

    def _closing_scores(self, summary: dict[str, Any], name: str) -> str:
        unit = self._units[name]
        keys = {
            "global": f"global_{name}",
            "last round": f"final_{name}" if summary.get("keep") != "best" else "",
            "personalized": f"personalized_{name}",
            "before fine-tuning": f"personalized_{name}_before_finetune",
            "spread": "fairness_std" if summary.get("fairness_metric") == name else "",
            "newcomers": f"newcomer_{name}",
        }
        return ", ".join(
            f"{label} {_figure(value, unit).removesuffix(unit if label == 'spread' else '')}"
            for label, key in keys.items()
            if (value := summary.get(key)) is not None
        )

    def _best(self, summary: dict[str, Any]) -> str:
        name = summary["stop_metric"]
        kept = "its" if summary["keep"] == "best" else "the last round's"
        return (
            f"{summary['best_round']:,}, with validation {name} "
            f"{_figure(summary['best_validation'], self._units[name])}; {kept} models are kept"
        )


def outlier_warning(record: dict[str, Any]) -> str | None:
    if not (outliers := record.get("outliers")):
        return None
    worst = max(outliers, key=lambda own: own["times"])
    return (
        f"Warning: in round {record['round']}, client {worst['client']}'s update is "
        f"{worst['times']:,} times the usual norm. Unless that client is faulty, the run may be "
        "diverging: lower local.lr or set local.clip."
    )


def _early_stop(summary: dict[str, Any]) -> str | None:
    cause = {"patience": "stop.patience", "on_round": "on_round"}.get(summary.get("stopped_by", ""))
    return cause and f"after round {summary['rounds']:,}, by {cause}"


def _figure(value: Any, unit: str) -> str:
    if isinstance(value, list):
        shown = [_figure(own, unit) for own in value[:MOST_CLASSES]]
        return f"[{' '.join(shown)}{' ...' * (len(value) > MOST_CLASSES)}]"
    if value is None:
        return "-"
    return f"{value:.2f}%" if unit == "%" else f"{value:#.4g}".removesuffix(".") + unit


def _guarantee(summary: dict[str, Any]) -> str:
    spent = "none" if summary["epsilon"] is None else f"epsilon {summary['epsilon']:.3g}"
    if summary["noise"] == "public":
        return f"{spent} at delta {summary['delta']:g} in simulation; the noise is public"
    scores = ", its scores" if summary["public_test"] else ""
    return (
        f"{spent} at delta {summary['delta']:g} for the global model{scores}, transform.json and "
        "config.toml; the rest of the folder is for its owner alone"
    )


def _show(pattern: str, value: float | None) -> list[str]:
    return [] if value is None else [pattern.format(value)]
