"""Carries out a sweep's runs in this process or, several at once, in one process for each lane."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from fedrt.base.errors import InputError, RunError
from fedrt.launcher.lifeline import (
    POLL_SECONDS,
    follow_parent,
    leave,
    leave_signals_to_parent,
    status_of,
)
from fedrt.launcher.processes import ready_to_fork
from fedrt.launcher.shipping import Shipment, main_hidden
from fedrt.launcher.start import OnRound, start_job
from fedrt.results.folder import RunFolder
from fedrt.runtime.job import Job
from fedrt.runtime.placement import pin
from fedrt.studies.division import Lane
from fedrt.studies.progress import Progress

Ending = tuple[Path, str | None]
"""A run, and why it failed, if it did."""


@dataclass(frozen=True)
class Order:
    load: Callable[[], Job]
    resumed: RunFolder | None
    force: bool
    shared_machine: bool

    def carry_out(self, on_round: OnRound) -> None:
        start_job(self.load(), None, on_round, self.resumed, self.force, self.shared_machine)


def one_by_one(
    paths: Sequence[Path], order: Callable[[Path], Order], progress: Progress
) -> Iterator[Ending]:
    for path in paths:
        progress.begin(path)
        yield path, _attempt(path, order, functools.partial(progress.round, path))


def side_by_side(
    restarts: Mapping[Path, int],
    order: Callable[[Path], Order],
    progress: Progress,
    lanes: Sequence[Lane],
    threads: int,
) -> Iterator[Ending]:
    """`restarts` has each run, with how often it goes on after the death of its lane."""
    forks = threads <= lanes[0].cores and ready_to_fork(threads)
    waiting, deaths = deque(restarts), Counter[Path]()
    runners = [_Runner(lane, order if forks else None) for lane in lanes]
    try:
        while waiting or any(runner.path for runner in runners):
            for runner in runners:
                while waiting and not runner.path:
                    progress.begin(path := waiting.popleft())
                    if failure := _cause(runner.take, path, order):
                        yield path, failure
            wait([runner.pipe for runner in runners if runner.path], POLL_SECONDS)
            for place, runner in enumerate(runners):
                if not (running := runner.path):
                    continue
                match runner.news():
                    case ("round", record):
                        progress.round(running, record)
                    case ("ended", failure):
                        runner.path = None
                        yield running, failure
                    case ("died", how):
                        runner.close()
                        runners[place] = _Runner(runner.lane, order if forks else None)
                        deaths[running] += 1
                        if deaths[running] > restarts[running]:
                            yield running, f"Its process ended with {how}."
                        else:
                            waiting.appendleft(running)
    finally:
        for runner in runners:
            runner.close()


class _Runner:
    """A lane's process. It lasts, so that imports and a GPU's start are paid once."""

    def __init__(self, lane: Lane, inherited: Callable[[Path], Order] | None) -> None:
        self.lane, self.forked = lane, inherited is not None
        self.path: Path | None = None
        context: Any = multiprocessing.get_context("fork" if inherited else "spawn")
        self.pipe, theirs = context.Pipe()
        # A process that is killed cannot remove its temporary files.
        self.scratch = tempfile.TemporaryDirectory(prefix="fedrt-", ignore_cleanup_errors=True)
        arguments = os.getpid(), lane, theirs, inherited, self.scratch.name
        self.process = context.Process(target=_serve, args=arguments)
        # Threads that outnumber a lane's cores would spin against each other.
        environment = {"OMP_WAIT_POLICY": "PASSIVE"}
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(lane.gpus)} if lane.gpus else {}
        hidden = contextlib.nullcontext() if inherited else main_hidden()
        with theirs, hidden, _exported(environment):
            self.process.start()

    def take(self, path: Path, order: Callable[[Path], Order]) -> None:
        shipped = None
        if not self.forked:
            own = order(path)
            shipped = dataclasses.replace(own, load=Shipment.of(own.load()).open)
        self.path = path
        # A lane that has died is found when it is next heard.
        with contextlib.suppress(OSError):
            self.pipe.send((path, shipped))

    def news(self) -> tuple[str, Any] | None:
        alive = self.process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                message: tuple[str, Any] = self.pipe.recv()
                return message
        return None if alive else ("died", status_of(self.process.exitcode))

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self.scratch.cleanup()


@contextlib.contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _serve(
    parent: int,
    lane: Lane,
    pipe: Connection,
    inherited: Callable[[Path], Order] | None,
    scratch: str,
) -> None:
    leave_signals_to_parent()
    tempfile.tempdir = scratch
    pin(lane.pinned, 1)
    # For trying out each model. The whole host's threads would spin against each other here.
    torch.set_num_threads(1)
    follow_parent(parent)
    with contextlib.suppress(EOFError, OSError):
        while True:
            path, shipped = pipe.recv()
            order = inherited or {path: shipped}.__getitem__
            failure = _attempt(path, order, lambda record: pipe.send(("round", record)))
            sys.stdout.flush()
            pipe.send(("ended", failure))
    leave(0)


def _attempt(path: Path, order: Callable[[Path], Order], on_round: OnRound) -> str | None:
    return _cause(lambda: order(path).carry_out(on_round))


def _cause(action: Callable[..., None], *arguments: Any) -> str | None:
    try:
        action(*arguments)
    except (InputError, RunError) as error:
        return str(error) or "It gave no reason."
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
