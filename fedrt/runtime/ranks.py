"""What each process does from start to end, however it was launched."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fedrt.base.errors import InputError, RunError, TransferError
from fedrt.base.references import spell
from fedrt.results.folder import RunFolder
from fedrt.results.observers import Callback, Discreet, Observer, Observers, Progress
from fedrt.results.prometheus import Prometheus
from fedrt.results.tensorboard import TensorBoard
from fedrt.results.trace import Trace
from fedrt.runtime.config import Config
from fedrt.runtime.coordinator import Coordinator
from fedrt.runtime.job import Job
from fedrt.runtime.ledger import Ledger
from fedrt.runtime.placement import Placement, repeatable
from fedrt.runtime.pool import Links, Pool
from fedrt.runtime.steering import Steer
from fedrt.runtime.store import SpillError, Store
from fedrt.runtime.worker import Worker
from fedrt.transport.control import Hub, Spoke
from fedrt.transport.guard import Guard
from fedrt.transport.link import announcement, expect, send_buffers
from fedrt.transport.meeting import Meeting, use_interface_of
from fedrt.transport.packing import Message
from fedrt.transport.sockets import SocketCounters, open_sockets
from fedrt.transport.tensors import Crew, TensorLink


@dataclass(frozen=True)
class Assignment:
    """What the coordinator needs besides the job."""

    folder: RunFolder
    force: bool = False
    on_round: Callable[[dict[str, Any]], object] | None = None
    steer: Steer | None = None
    shared_machine: bool = False
    """Whether other runs of a sweep may be under way beside this one."""


@dataclass(frozen=True)
class World:
    """This process among the others."""

    meeting: Meeting
    address: str
    on_loss: Callable[[int], None] = field(repr=False)
    """Ends the process when another rank is lost. The main thread may be stuck in a transfer."""
    on_stall: Callable[[str], None] = field(repr=False)
    """Ends it, with this message, when a transfer is past its deadline."""


def coordinate(job: Job, placement: Placement, assignment: Assignment, world: World | None) -> None:
    """After a failure the links stay open, so that no worker exits before the cause is reported."""
    config, folder = job.config, assignment.folder
    device = torch.device(placement.seats[0].device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disk_errors(folder))
        stack.enter_context(repeatable(device, config))
        progress = Progress(folder.path, config.rounds, config.stop.metric)
        shown: list[Observer] = [] if config.quiet else [progress]
        displays = Discreet(shown, job.public_test) if job.config.keeps_secret else Observers(shown)
        observers = Observers([displays])
        for line in (*_introduce(job, placement), *job.notes):
            observers.note(line)
        if config.metrics.port is not None:
            exporter = Prometheus(config.metrics.host, config.metrics.port, config.rounds)
            shown.append(stack.enter_context(contextlib.closing(exporter)))
            observers.note(f"Metrics are at {exporter.url}")
        if config.metrics.tensorboard:
            board = TensorBoard(folder.path / "tensorboard")
            shown.append(stack.enter_context(contextlib.closing(board)))
        if assignment.on_round:
            observers.members.append(Callback(assignment.on_round))
        trace = Trace(folder.path / "trace.json") if config.profile else None
        if trace:
            stack.callback(trace.close)
        store = Store(folder.path / "state.spill", int(config.state.cache_mb * 1e6))
        stack.callback(store.close)

        links = _link_coordinator(job, placement, world) if world else None
        worker = Worker(job, device)
        digests = {worker.frozen_digest()}
        for _ in placement.seats[1:] if links else ():
            digests.add(_expect(links, "ready"))
        pool = Pool(worker, placement.trainers, links, Ledger(device, trace))
        Coordinator(pool, folder, store, assignment.shared_machine).run(
            placement, observers, assignment.steer, assignment.force, len(digests) > 1
        )
        if links:
            _dismiss(links, len(placement.seats))


def work(job: Job, placement: Placement, world: World) -> None:
    meeting, timeout = world.meeting, job.config.faults.timeout
    device = torch.device(placement.seats[meeting.rank].device)
    with repeatable(device, job.config):
        spoke = Spoke()
        spoke.on_loss = world.on_loss
        meeting.post("key", spoke.public_key.decode())
        endpoint, key = meeting.read("hub", 0)
        spoke.connect(endpoint, key.encode(), timeout)
        spoke.send({"hello": True})
        tensors, crew = link_tensors(job.config, placement, world)
        tasks: deque[Callable[[], Message]] = deque()
        try:
            worker = Worker(job, device, crew)
            spoke.send({"ready": worker.frozen_digest()})
            while "stop" not in (heard := spoke.receive()):
                started = time.perf_counter()
                tasks.extend(expect(tensors, 0, announced) for announced in heard["tasks"])
                task = tasks.popleft()()
                receiving = time.perf_counter() - started
                reply = worker.handle(task)
                reply.body["receiving"] = receiving
                spoke.send(announcement(reply))
                send_buffers(tensors, 0, reply)
        except TransferError:
            raise
        except (InputError, RunError) as error:
            # The coordinator reports it. Its exit then ends this process.
            spoke.send({"error": str(error), "refused": isinstance(error, InputError)})
            spoke.receive()
        spoke.on_loss = None
        spoke.send({"stopped": True})
        tensors.close()
        spoke.close()


def link_tensors(
    config: Config, placement: Placement, world: World
) -> tuple[TensorLink, Crew | None]:
    """Every rank calls this at once."""
    assert placement.backend
    rank, ranks = world.meeting.rank, world.meeting.ranks
    device = torch.device(placement.seats[rank].device)
    use_interface_of(world.address)
    guard = Guard(rank, config.faults.timeout, world.on_stall)
    link = TensorLink(world.meeting.store, rank, ranks, placement.backend, device, guard)
    has_crew = config.transfer == "pooled" and ranks > 2
    return link, Crew(link, placement.crew_backend) if has_crew else None


def _link_coordinator(job: Job, placement: Placement, world: World) -> Links:
    meeting, workers = world.meeting, range(1, len(placement.seats))
    before = open_sockets()
    hub = Hub()
    hub.on_loss = world.on_loss
    keys = {rank: meeting.read("key", rank).encode() for rank in workers}
    endpoint = hub.listen(world.address, keys, job.config.faults.timeout)
    meeting.post("hub", [endpoint, hub.public_key.decode()])
    # No worker says more before the tensor link is up, which needs the coordinator.
    for _ in workers:
        hub.receive()
    tensors, _ = link_tensors(job.config, placement, world)
    counters = SocketCounters(before) if placement.backend == "gloo" else None
    return Links(hub, tensors, counters, placement.depth)


def _expect(links: Links | None, word: str) -> Any:
    assert links
    _, body = links.hub.receive()
    if "error" in body:
        raise (InputError if body["refused"] else RunError)(body["error"])
    return body[word]


def _dismiss(links: Links, ranks: int) -> None:
    links.hub.on_loss = None
    for rank in range(1, ranks):
        links.hub.send(rank, {"stop": True})
    for _ in range(1, ranks):
        # The results are written, so a worker that is lost now is not waited for.
        if links.hub.ready(seconds=5):
            links.hub.receive()
    if links.counters:
        links.counters.close()
    links.tensors.close()
    links.hub.close()


def _introduce(job: Job, placement: Placement) -> list[str]:
    config, engine = job.config, job.config.engine
    algorithm, data, model = (spell(p.name) for p in (config.algorithm, config.data, config.model))
    stacked = f", {engine.stack} clients a stack, {engine.kernel} kernels"
    return [
        f"{algorithm} on {config.data.path or data} with {model}: {job.partition.clients:,} "
        f"clients ({config.partition.name}), {job.cohort:,} a round, {config.rounds:,} rounds",
        *placement.describe(),
        f"tensors: {placement.backend or 'in process'}, {config.transfer}; engine: {engine.name}"
        + (stacked if engine.name == "stacked" else ""),
    ]


@contextlib.contextmanager
def _disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, SpillError) as error:
        raise RunError(
            f"Cannot write to {folder.path}: {getattr(error, 'strerror', None) or error}. "
            f"Once that is mended, go on with: {folder.resume_command}"
        ) from error
