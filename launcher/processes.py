"""Starts the ranks on this host, and starts them again from a checkpoint when one is lost."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import secrets
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from fedrt.base.errors import InputError, LinkError, RunError
from fedrt.launcher.lifeline import (
    COURTESY_SECONDS,
    LOST,
    POLL_SECONDS,
    follow_parent,
    leave,
    leave_signals_to_parent,
    status_of,
)
from fedrt.launcher.shipping import Shipment, main_hidden
from fedrt.results.files import to_json
from fedrt.results.observers import Callback
from fedrt.runtime.job import Job
from fedrt.runtime.placement import Placement, pin, release_threads
from fedrt.runtime.ranks import Assignment, World, coordinate, work
from fedrt.transport.meeting import Meeting

STOP, GO = b"stop", b"go"


class Relay:
    """Calls `on_round` in the caller's process, and only once for a round that a restart repeats.

    Records and models come through files: a rank that froze in a long message would block the pipe.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.path = assignment.folder.path / "rounds.jsonl"
        self.function, self.steer = assignment.on_round, assignment.steer
        self.last = self.position = 0
        self.stopped = False

    def round(self, round: int) -> None:
        if self.function and round > self.last:
            with self.path.open("rb") as file:
                file.seek(self.position)
                record = next(own for own in map(json.loads, file) if own["round"] == round)
                self.last, self.position = round, file.tell()
            Callback(self.function).round(record)

    def stops(self, round: int, question: Path) -> bool:
        if self.steer and round > self.last:
            with question.open("rb") as file:
                record, model = json.loads(file.readline()), file.read()
            self.last, self.stopped = round, self.steer(record, model or None)
        return self.stopped and round == self.last


@dataclasses.dataclass(frozen=True)
class Line:
    """The coordinator's end of a relay."""

    reporter: Connection
    answers: Connection
    question: Path

    def tell(self, record: dict[str, Any]) -> None:
        self.reporter.send_bytes(f"round {record['round']}".encode())

    def ask(self, record: dict[str, Any], model: bytes | None) -> bool:
        with self.question.open("wb") as file:
            file.writelines([to_json(record), model or b""])
        self.reporter.send_bytes(f"asks {record['round']}".encode())
        return self.answers.recv_bytes() == STOP


def launch(job: Job, placement: Placement, assignment: Assignment) -> None:
    limit, relay = job.config.faults.restarts, Relay(assignment)
    for restart in range(1, limit + 2):
        relay.position = 0
        if (cause := _attempt(job, placement, assignment, relay)) is None:
            return
        if restart <= limit:
            print(f"{cause} Restart {restart} of {limit}.", file=sys.stderr, flush=True)
    raise RunError(
        f"{cause} The {limit} restarts of faults.restarts are used up. "
        f"To go on: {assignment.folder.resume_command}"
    )


def ready_to_fork(threads: int | None) -> bool:
    """A forked rank inherits torch and the data. Where torch sees a GPU, autograd forbids it."""
    possible = sys.platform == "linux" and not torch.cuda.device_count()
    return possible and (release_threads() or threads == 1)


def _attempt(job: Job, placement: Placement, assignment: Assignment, relay: Relay) -> str | None:
    """Returns why the ranks must start again, or None when the run is finished."""
    forks = ready_to_fork(job.config.engine.threads)
    context = multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")
    cargo = job if forks else Shipment.of(job)
    reports, reporter = context.Pipe(duplex=False)
    answers, answerer = context.Pipe(duplex=False)
    with (
        tempfile.TemporaryDirectory(prefix="fedrt-") as folder,
        reports,
        reporter,
        answers,
        answerer,
    ):
        # A store in a private file opens no port.
        store, secret = Path(folder, "store"), secrets.token_hex()
        line = Line(reporter, answers, Path(folder, "question"))
        assignment = dataclasses.replace(
            assignment,
            on_round=line.tell if relay.function else None,
            steer=line.ask if relay.steer else None,
        )
        shared = (cargo, placement, assignment, store, secret, reporter)

        def answer(round: int) -> None:
            answerer.send_bytes(STOP if relay.stops(round, line.question) else GO)

        handlers = {"round": relay.round, "asks": answer}
        processes = [
            context.Process(target=_rank, args=(rank, os.getpid(), *shared), daemon=False)
            for rank in range(len(placement.seats))
        ]
        try:
            with contextlib.nullcontext() if forks else main_hidden():
                for process in processes:
                    process.start()
            return _supervise(processes, reports, handlers, job.config.faults.timeout)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
                    process.close()


def _supervise(
    processes: "list[multiprocessing.context.ForkProcess | multiprocessing.context.SpawnProcess]",
    reports: Connection,
    handlers: Mapping[str, Callable[[int], None]],
    timeout: float,
) -> str | None:
    # Heartbeats cover a frozen rank once the ranks have met. This covers the time before.
    awake = [time.monotonic()] * len(processes)
    while True:
        wait([reports, *(p.sentinel for p in processes if p.exitcode is None)], POLL_SECONDS)
        statuses = [process.exitcode for process in processes]
        if reports.poll():
            kind, _, text = reports.recv_bytes().decode().partition(" ")
            if kind in handlers:
                handlers[kind](int(text))
                continue
            if kind == "lost":
                return text
            if kind == "finished":
                return None
            raise (InputError if kind == "refused" else RunError)(text)
        for rank, (process, status) in enumerate(zip(processes, statuses, strict=True)):
            if status:
                return f"Rank {rank} ended with {status_of(status)}."
            with contextlib.suppress(psutil.Error):
                if status == 0 or psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                    awake[rank] = time.monotonic()
            if time.monotonic() - awake[rank] > timeout:
                return f"Rank {rank} stopped answering."


def _rank(
    rank: int,
    parent: int,
    cargo: Job | Shipment,
    placement: Placement,
    assignment: Assignment,
    store: Path,
    secret: str,
    reporter: Connection,
) -> None:
    leave_signals_to_parent()

    def report(kind: str, text: object, status: int) -> NoReturn:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            reporter.send_bytes(f"{kind} {text}".encode(errors="replace"))
        leave(status)

    def on_stall(cause: str) -> None:
        report("lost", cause, LOST)

    def on_loss(lost: int) -> None:
        on_stall(f"Rank {lost} died or stopped answering.")

    try:
        job = cargo.open() if isinstance(cargo, Shipment) else cargo
        pin(placement.seats[rank].cores, job.config.engine.threads or 1)
        follow_parent(parent)
        ranks = len(placement.seats)
        meeting = Meeting(dist.FileStore(str(store), -1), rank, ranks, secret)
        world = World(meeting, "127.0.0.1", on_loss, on_stall)
        if rank:
            work(job, placement, world)
            leave(0)
        coordinate(job, placement, assignment, world)
        report("finished", "", 0)
    except InputError as error:
        report("refused", error, 2)
    except LinkError as error:
        time.sleep(COURTESY_SECONDS)
        report("lost", error, LOST)
    except RunError as error:
        report("failed", error, 1)
    except Exception:
        # Meeting a dead peer fails too.
        time.sleep(COURTESY_SECONDS)
        report("failed", f"Rank {rank} failed.\n{traceback.format_exc()}", 1)
