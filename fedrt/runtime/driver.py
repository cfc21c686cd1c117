"""Steps devices' coroutines in turn, and trains together those that wait at the same time."""

import traceback
import types
from collections.abc import Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import fedrt
from fedrt.base import reads
from fedrt.base.errors import InputError, RunError
from fedrt.base.streams import seed_globals
from fedrt.engine.engine import Engine
from fedrt.engine.training import Training
from fedrt.plugin.device import Trained


@dataclass(frozen=True)
class Work:
    client: int
    key: tuple[int | str, ...]
    coroutine: Coroutine[Any, Any, Any]


@types.coroutine
def wait_for(training: Training) -> Generator[Training, Trained[Any], Trained[Any]]:
    return (yield training)


def drive(engine: Engine, works: Sequence[Work], round: int) -> list[Any]:
    """What each coroutine returns."""
    results: dict[int, Any] = {}
    answers: dict[int, Trained[Any] | None] = dict.fromkeys(range(len(works)))
    turn = 0
    try:
        while answers:
            waiting: dict[int, Training] = {}
            for index, answer in answers.items():
                work = works[index]
                seed_globals(*work.key, turn)
                with blame(round, [work.client]):
                    try:
                        waiting[index] = work.coroutine.send(answer)
                    except StopIteration as finished:
                        results[index] = finished.value
                        continue
                    if not isinstance(waiting[index], Training):
                        raise TypeError(
                            "A client may await only its device; there is no event loop."
                        )
            with blame(round, [works[index].client for index in waiting]):
                answers = dict(zip(waiting, engine.train(list(waiting.values())), strict=True))
            turn += 1
    finally:
        for work in works:
            work.coroutine.close()
    return [results[index] for index in range(len(works))]


@contextmanager
def blame(round: int, clients: Sequence[int] = ()) -> Iterator[None]:
    """Reports an error in users' code with its place in the run and their own traceback."""
    try:
        with reads.watching():
            yield
    except (InputError, RunError):
        raise
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"Round {round} ran out of GPU memory. Lower engine.stack, which is the number of "
            "clients that train at once, or else local.batch_size or eval.batch_size. "
            f"engine.graphs=false frees some too.\n{error}"
        ) from error
    except Exception as error:
        ids = ", ".join(str(client) for client in clients if client >= 0)
        who = f"client{'s' * (len(clients) > 1)} {ids}" if ids else "the server"
        raise RunError(f"Round {round} failed on {who}.\n{_own_traceback(error)}") from error


def _own_traceback(error: Exception) -> str:
    """Leaves out the runtime's frames that lead up to the user's first."""
    report = traceback.TracebackException.from_exception(error)
    ours = tuple(
        str(Path(fedrt.__file__).with_name(name)) for name in ("runtime", "engine", "plugin")
    )
    ours += (contextmanager.__code__.co_filename,)
    own = [i for i, frame in enumerate(report.stack) if not frame.filename.startswith(ours)]
    del report.stack[: own[0] if own else 0]
    return "".join(report.format()).rstrip()
