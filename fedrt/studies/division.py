"""Divides a host among a sweep's runs, so that each has the bits that it would have alone."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedrt.base.errors import InputError
from fedrt.base.toml import Layer
from fedrt.launcher.placement import Host, gpu_names
from fedrt.runtime.job import Job
from fedrt.runtime.placement import Placement

# A run's speed grows about as this power of its workers, where runs side by side add up in full.
SCALING = 0.5


@dataclass(frozen=True)
class Lane:
    """The part of the host on which runs follow one another."""

    cores: int
    pinned: tuple[int, ...]
    gpus: tuple[str, ...]
    """As CUDA_VISIBLE_DEVICES names them."""


@dataclass(frozen=True)
class Demand:
    """What a run chooses with the whole host to itself, as far as its bits depend on it."""

    threads: int
    pins: Layer
    stacks: int
    workers: int | None
    """None where any number will do."""
    gpus: int
    """The fewest on which its sums are formed in the same places."""
    port: int | None = None
    """One that it needs for itself."""

    @staticmethod
    def of(asked: Job, resolved: Job, placement: Placement) -> "Demand":
        config, engine = resolved.config, resolved.config.engine
        pins = {"engine.stack": engine.stack, "engine.threads": engine.threads}
        pins["eval.batch_size"] = config.eval.batch_size
        fixed = asked.config.workers is not None or config.transfer == "pooled"
        gpus = len({seat.device for seat in placement.seats} - {"cpu"})
        gpus = gpus if fixed else min(gpus, 1)
        stacks = math.ceil(resolved.cohort / (engine.stack or 1))
        workers = config.workers if fixed else None
        return Demand(engine.threads or 1, pins, stacks, workers, gpus, config.metrics.port)

    def trainers(self, lane: Lane) -> int:
        room = len(lane.gpus) if self.gpus else lane.cores // self.threads
        most = room if self.workers is None else self.workers + bool(self.gpus)
        return max(min(room, most, self.stacks), 1)

    def workers_in(self, lane: Lane) -> int:
        if self.workers is not None:
            return self.workers
        trainers = self.trainers(lane)
        return trainers - 1 if self.gpus or trainers == 1 else trainers


def divide(parallel: int | None, runs: Sequence[tuple[Demand, float]]) -> list[Lane]:
    """`runs` has each one's demand and cost. Without `parallel`, as finishes soonest."""
    needed = max(demand.gpus for demand, _ in runs)
    host = Host.here("cuda" if needed else "cpu")
    most = min(host.gpus // own.gpus if own.gpus else host.quota for own, _ in runs)
    if port := next((own.port for own, _ in runs if own.port), None):
        if parallel:
            raise InputError(f"Runs side by side cannot share metrics.port={port}. Leave it out.")
        most = 1
    if parallel is None:
        counts = range(1, min(most, len(runs)) + 1)
        return min((_lanes(host, n) for n in counts), key=lambda lanes: _duration(lanes, runs))
    if (count := min(parallel, len(runs))) > most:
        room = f"{host.gpus} GPUs, of which a run takes {needed}" if needed else f"{most} cores"
        fewer = " With workers=0, a run takes one." * (needed > 1)
        raise InputError(
            f"parallel={parallel}, but there are {room}. Set parallel={most} or parallel=auto."
            + fewer
        )
    return _lanes(host, count)


def _lanes(host: Host, count: int) -> list[Lane]:
    pinned, names = host.pinnable, gpu_names(host.gpus)
    cores, gpus = host.quota // count, host.gpus // count
    return [
        Lane(cores, tuple(pinned[n * cores :][:cores]), tuple(names[n * gpus :][:gpus]))
        for n in range(count)
    ]


def _duration(lanes: list[Lane], runs: Sequence[tuple[Demand, float]]) -> float:
    ends, lane = [0.0] * len(lanes), lanes[0]
    for demand, cost in runs:
        cores = 1 if demand.gpus else min(demand.threads, lane.cores)
        heapq.heapreplace(ends, ends[0] + cost / (demand.trainers(lane) * cores) ** SCALING)
    return max(ends)
