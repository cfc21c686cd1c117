"""A sweep's progress and time left, as whole lines that read the same in a log file."""

import contextlib
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from fedrt.results.observers import outlier_warning

LONGEST_SILENCE = 10


@dataclass(frozen=True)
class Task:
    label: str
    method: str
    rounds: int
    done: int
    """Rounds that an earlier attempt finished."""
    round_cost: float
    """In examples visited."""

    @property
    def cost(self) -> float:
        return max(self.rounds - self.done, 1) * self.round_cost


@dataclass
class Progress:
    """`round` runs in the coordinator's process, on a copy made when that run started."""

    tasks: list[Task]
    quiet: bool
    position: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    began: float = 0.0
    printed: float = 0.0
    warned: bool = False

    def say(self, text: str) -> None:
        if not self.quiet:
            with contextlib.suppress(BrokenPipeError):
                print(text, flush=True)

    def begin(self) -> None:
        self.began = self.printed = time.monotonic()
        self.warned = False

    def round(self, record: dict[str, Any]) -> None:
        task, now = self.tasks[self.position], time.monotonic()
        if not self.warned and (warning := outlier_warning(record)):
            self.warned = True
            self.say(f"{task.label}  {warning}")
        if now - self.printed > LONGEST_SILENCE and record["round"] > task.done:
            self.printed = now
            spent = (record["round"] - task.done) * task.round_cost
            self._line(f"round {record['round']}/{task.rounds}", now - self.began, spent)

    def end(self, outcome: str, failed: bool) -> None:
        task, seconds = self.tasks[self.position], time.monotonic() - self.began
        if not failed:
            self.seconds[task.method] = self.seconds.get(task.method, 0) + seconds
            self.costs[task.method] = self.costs.get(task.method, 0) + task.cost
        self._line(f"{outcome}  {seconds:.1f} s", None, task.cost)
        self.position += 1

    def seconds_left(self, running: float | None, spent: float) -> float | None:
        """Each method goes at its own pace so far, and one not yet seen at the overall pace."""
        task = self.tasks[self.position]
        seconds, costs = dict(self.seconds), dict(self.costs)
        if running is not None:
            seconds[task.method] = seconds.get(task.method, 0) + running
            costs[task.method] = costs.get(task.method, 0) + spent
        if not costs:
            return None
        overall = sum(seconds.values()) / sum(costs.values())
        left = [(own.method, own.cost) for own in self.tasks[self.position + 1 :]]
        return sum(
            cost * (seconds[method] / costs[method] if method in costs else overall)
            for method, cost in [(task.method, task.cost - spent), *left]
        )

    def _line(self, text: str, running: float | None, spent: float) -> None:
        left, total = self.seconds_left(running, spent), len(self.tasks)
        ending = "" if left is None else f"  {timedelta(seconds=int(left))} left"
        place = f"[{self.position + 1:>{len(str(total))}}/{total}]"
        self.say(f"{place} {self.tasks[self.position].label}  {text}{ending}")
