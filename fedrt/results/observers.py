"""Those who watch a run as it goes."""

import copy
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fedrt.base.errors import RunError
from fedrt.base.references import describe
from fedrt.results.disclosure import released
from fedrt.results.files import finite

# A long run prints about this many lines, and at least one in so many seconds.
LINES, LONGEST_SILENCE = 100, 10
MOST_WARNINGS = 5


class Observer:
    def note(self, text: str) -> None:
        pass

    def round(self, record: dict[str, Any]) -> None:
        pass

    def finish(self, summary: dict[str, Any]) -> None:
        pass


class Observers(Observer):
    def __init__(self, members: list[Observer]) -> None:
        self.members = members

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
    def __init__(self, function: Callable[[dict[str, Any]], None]) -> None:
        self.function = function

    def round(self, record: dict[str, Any]) -> None:
        try:
            self.function(finite(copy.deepcopy(record)))
        except Exception as error:
            message = f"on_round failed in round {record['round']}: {describe(error)}"
            raise RunError(message) from error


class Progress(Observer):
    """Whole lines without escape codes, so that a log file reads as the terminal does."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self._seconds, self._counted, self._printed = 0.0, 0, 0.0
        self._closed, self._warnings = False, 0

    def note(self, text: str) -> None:
        try:
            if not self._closed:
                print(text, flush=True)
        except BrokenPipeError:
            # Nobody reads any more, as after `| head`, which is no reason to lose the run.
            self._closed = True

    def round(self, record: dict[str, Any]) -> None:
        round, traffic = record["round"], record.get("bytes", {})
        seconds = record.get("seconds", {}).get("total")
        self._seconds += seconds or 0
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
        if not (silent or round == self.rounds or round % -(-self.rounds // LINES) == 0):
            return
        self._printed = time.monotonic()
        left = timedelta(seconds=int((self.rounds - round) * self._seconds / self._counted))
        lost = record.get("discarded")
        columns = [
            f"round {round:>{len(str(self.rounds))}}/{self.rounds}",
            *_show("loss {:.4f}", record.get("train_loss")),
            *_show("accuracy {:5.2f}%", record.get("accuracy")),
            *_show("personalized {:5.2f}%", record.get("personalized_accuracy")),
            *([f"discarded {len(lost)} of {len(record['clients'])}"] if lost else []),
            *(f"{way} {decimal(traffic[f'payload_{way}'])}" for way in ("down", "up") if traffic),
            *_show("simulated {:,.1f} s", record.get("simulated_seconds")),
            *_show(f"{{:.3f}} s  {left} left", seconds),
        ]
        self.note("  ".join(columns))

    def finish(self, summary: dict[str, Any]) -> None:
        def figures(**patterns: str) -> str:
            return ", ".join(
                s for key, own in patterns.items() for s in _show(own, summary.get(key))
            )

        accuracies = figures(
            global_accuracy="global {:.2f}%",
            final_accuracy="last round {:.2f}%",
            personalized_accuracy="personalized {:.2f}%",
            personalized_accuracy_before_finetune="before fine-tuning {:.2f}%",
            fairness_std="spread {:.2f}",
            newcomer_accuracy="newcomers {:.2f}%",
        )
        losses = figures(final_loss="global {:.4g}", personalized_loss="personalized {:.4g}")
        traffic, seconds = summary.get("bytes", {}), summary.get("seconds", {})
        sizes = ", ".join(f"{k.replace('_', ' ')} {decimal(v)}" for k, v in traffic.items() if v)
        flops = {"clients": summary.get("client_flops"), "server": summary.get("server_flops")}
        operators = " and ".join(summary.get("nondeterministic_operators", ()))
        lines = {
            "accuracy" if accuracies else "loss": accuracies or losses,
            "clients without test rows": summary.get("clients", {}).get("without_test_data"),
            "traffic": sizes or (traffic and "none"),
            "flops": ", ".join(f"{who} {own:.3g}" for who, own in flops.items() if own),
            "seconds": ", ".join(f"{name} {value:.2f}" for name, value in seconds.items()),
            "simulated seconds": figures(simulated_seconds="{:,.1f}"),
            "privacy": summary["noise"] and _guarantee(summary),
            "not repeatable": operators and f"PyTorch has no deterministic form of {operators}",
            "results": self.folder,
        }
        for topic, text in lines.items():
            if text:
                self.note(f"{topic}: {text}")


def outlier_warning(record: dict[str, Any]) -> str | None:
    if not (outliers := record.get("outliers")):
        return None
    worst = max(outliers, key=lambda own: own["times"])
    return (
        f"Warning: in round {record['round']}, client {worst['client']}'s update is "
        f"{worst['times']:,} times the usual norm. Unless that client is faulty, the run may be "
        "diverging: lower local.lr or set local.clip."
    )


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
