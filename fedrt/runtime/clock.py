"""Simulated time. It follows from measured bytes and counted passes, never from sleeping."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fedrt.engine.plan import count_steps
from fedrt.runtime.exchange import Outcome, Pending
from fedrt.runtime.job import Job
from fedrt.simulation.devices import Fleet


class Clock:
    def __init__(self, job: Job, fleet: Fleet) -> None:
        self.job, self.fleet = job, fleet
        self.now = 0.0

    def judge(
        self, pending: Pending, outcomes: Iterable[Outcome], keep: int | None
    ) -> Iterator[Outcome]:
        """Marks the lost ones, and moves the clock to when the server stops waiting.

        With `keep`, it waits for only so many uploads, which takes holding all of them.
        """
        timed: Iterable[tuple[float, Outcome]] = (self._time(pending, own) for own in outcomes)
        last = None
        if keep is not None:
            timed = list(timed)
            arrivals = sorted((seconds, own.client) for seconds, own in timed if not own.lost)
            last = arrivals[keep - 1] if len(arrivals) >= keep else None
        waited = 0.0
        for seconds, outcome in timed:
            waited = max(waited, seconds)
            yield (
                replace(outcome, lost=True)
                if last and (seconds, outcome.client) > last
                else outcome
            )
        self.now = max(self.now, pending["sent"] + (last[0] if last else waited))

    def due(self, pending: Pending) -> float:
        """When a dispatch is complete. Before it has run, this counts only a plain training."""
        if "outcomes" in pending:
            seconds = [self._time(pending, Outcome.thaw(own))[0] for own in pending["outcomes"]]
        else:
            seconds = [self._at_least(client) for client in pending["clients"]]
        due: float = pending["sent"] + max(seconds, default=0)
        return due

    def _at_least(self, client: int) -> float:
        steps = count_steps(self.job.partition.size(client), self.job.config.local, 1)
        steps = 1 if self.fleet.options.partial else steps
        return min(self.fleet.traits(client).seconds(0, steps, 0), self.fleet.deadline)

    def _time(self, pending: Pending, outcome: Outcome) -> tuple[float, Outcome]:
        """The server gives up on a device that dropped out when its upload would have come."""
        client, report = outcome.client, outcome.report
        charged = report[self.fleet.options.charge]
        seconds = self.fleet.traits(client).seconds(report["down"], charged, report["size"])
        if not pending["round"]:
            return seconds, outcome
        if self.fleet.drops(client, pending["round"], pending["repeats"].get(client, 0)):
            outcome = replace(outcome, report=report | {"size": 0}, lost=True)
        elif seconds > self.fleet.deadline * (1 + 1e-9):
            outcome = replace(outcome, lost=True)
        return min(seconds, self.fleet.deadline), outcome
