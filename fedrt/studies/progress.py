"""A sweep's progress and time left, as whole lines that read the same in a log file."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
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
class UnderWay:
    began: float
    spent: float = 0.0
    warned: bool = False


class Progress:
    def __init__(self, tasks: dict[Path, Task], quiet: bool, lanes: int = 1) -> None:
        self.left, self.total, self.quiet, self.lanes = dict(tasks), len(tasks), quiet, lanes
        self.running: dict[Path, UnderWay] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self.costs: dict[str, float] = defaultdict(float)
        self.printed = 0.0

    def say(self, text: str) -> None:
        if not self.quiet:
            with contextlib.suppress(BrokenPipeError):
                print(text, flush=True)

    def begin(self, path: Path) -> None:
        self.printed = time.monotonic()
        self.running[path] = UnderWay(self.printed)

    def round(self, path: Path, record: dict[str, Any]) -> None:
        task, run = self.left[path], self.running[path]
        if not run.warned and (warning := outlier_warning(record)):
            run.warned = True
            self.say(f"{task.label}  {warning}")
        run.spent = max(record["round"] - task.done, 0) * task.round_cost
        if time.monotonic() - self.printed > LONGEST_SILENCE and run.spent:
            self._line(task, f"round {record['round']}/{task.rounds}", 1)

    def end(self, path: Path, outcome: str, failed: bool) -> None:
        task, seconds = self.left.pop(path), time.monotonic() - self.running.pop(path).began
        if not failed:
            self.seconds[task.method] += seconds
            self.costs[task.method] += task.cost
        self._line(task, f"{outcome}  {seconds:.1f} s", 0)

    def seconds_left(self, now: float) -> float | None:
        """Each method goes at its own pace so far, and one not yet seen at the overall pace."""
        seconds, costs = defaultdict(float, self.seconds), defaultdict(float, self.costs)
        left = {path: task.cost for path, task in self.left.items()}
        for path, run in self.running.items():
            if run.spent:
                seconds[self.left[path].method] += now - run.began
                costs[self.left[path].method] += run.spent
                left[path] -= run.spent
        if not any(costs.values()):
            return None
        overall = sum(seconds.values()) / sum(costs.values())
        paces = {method: seconds[method] / cost for method, cost in costs.items() if cost}
        work = sum(cost * paces.get(self.left[path].method, overall) for path, cost in left.items())
        return work / max(min(self.lanes, len(left)), 1)

    def _line(self, task: Task, text: str, unfinished: int) -> None:
        self.printed = time.monotonic()
        left, number = self.seconds_left(self.printed), self.total - len(self.left) + unfinished
        ending = "" if left is None else f"  {timedelta(seconds=int(left))} left"
        self.say(f"[{number:>{len(str(self.total))}}/{self.total}] {task.label}  {text}{ending}")
