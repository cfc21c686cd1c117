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
from fedrt.results.files import finite

# A long run prints about this many lines, and at least one in so many seconds.
LINES, LONGEST_SILENCE = 100, 10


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
        self._closed = False

    def note(self, text: str) -> None:
        try:
            if not self._closed:
                print(text, flush=True)
        except BrokenPipeError:
            # Nobody reads any more, as after `| head`, which is no reason to lose the run.
            self._closed = True

    def round(self, record: dict[str, Any]) -> None:
        round, traffic, seconds = record["round"], record["bytes"], record["seconds"]["total"]
        self._seconds += seconds
        self._counted += 1
        if dropped := record.get("dropped"):
            self.note(f"round {round}: dropped NaN or infinite updates of clients {dropped}")
        silent = time.monotonic() - self._printed > LONGEST_SILENCE
        if not (silent or round == self.rounds or round % -(-self.rounds // LINES) == 0):
            return
        self._printed = time.monotonic()
        left = timedelta(seconds=int((self.rounds - round) * self._seconds / self._counted))
        lost = record.get("discarded")
        columns = [
            f"round {round:>{len(str(self.rounds))}}/{self.rounds}",
            *_show("loss {:.4f}", record["train_loss"]),
            *_show("accuracy {:5.2f}%", record["accuracy"]),
            *_show("personalized {:5.2f}%", record.get("personalized_accuracy")),
            *_show("discarded {} of " + str(len(record["clients"])), len(lost) if lost else None),
            f"down {decimal(traffic['payload_down'])}",
            f"up {decimal(traffic['payload_up'])}",
            *_show("simulated {:,.1f} s", record.get("simulated_seconds")),
            f"{seconds:.3f} s",
            f"{left} left",
        ]
        self.note("  ".join(columns))

    def finish(self, summary: dict[str, Any]) -> None:
        traffic, seconds = summary["bytes"], summary["seconds"]
        accuracies = [
            *_show("global {:.2f}%", summary["global_accuracy"]),
            *_show("last round {:.2f}%", summary["final_accuracy"]),
            *_show("personalized {:.2f}%", summary["personalized_accuracy"]),
            *_show("before fine-tuning {:.2f}%", summary["personalized_accuracy_before_finetune"]),
            *_show("spread {:.2f}", summary["fairness_std"]),
            *_show("newcomers {:.2f}%", summary["newcomer_accuracy"]),
        ]
        losses = [
            *_show("global {:.4g}", summary["final_loss"]),
            *_show("personalized {:.4g}", summary["personalized_loss"]),
        ]
        sizes = [f"{k.replace('_', ' ')} {decimal(v)}" for k, v in traffic.items() if v]
        self.note(
            f"accuracy: {', '.join(accuracies)}" if accuracies else f"loss: {', '.join(losses)}"
        )
        self.note(f"traffic: {', '.join(sizes) or 'none'}")
        self.note(f"seconds: {', '.join(f'{name} {value:.2f}' for name, value in seconds.items())}")
        for line in _show("simulated seconds: {:,.1f}", summary["simulated_seconds"]):
            self.note(line)
        if summary["delta"]:
            spent = "none" if summary["epsilon"] is None else f"epsilon {summary['epsilon']:.3g}"
            self.note(f"privacy: {spent} at delta {summary['delta']:g}")
        self.note(f"results: {self.folder}")


def _show(pattern: str, value: float | None) -> list[str]:
    return [] if value is None else [pattern.format(value)]
