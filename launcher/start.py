"""The one path from settings to a finished run folder."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.base.references import spell
from fedrt.base.toml import Layer, read_toml
from fedrt.launcher import torchrun
from fedrt.launcher.placement import Host, place
from fedrt.launcher.prepare import load_job, resolve
from fedrt.launcher.processes import launch
from fedrt.launcher.restarts import MARKER, Launch
from fedrt.launcher.settings import OPERATIONAL, under
from fedrt.results.folder import LOCK, SECRET, RunFolder
from fedrt.results.identity import EARLIER_RELEASE
from fedrt.results.stored import Damaged, StoredRun
from fedrt.results.versions import migrate_transform
from fedrt.runtime.job import Job
from fedrt.runtime.placement import Placement, pin
from fedrt.runtime.ranks import Assignment, coordinate
from fedrt.runtime.steering import Running, Steer, steering, takes_run
from fedrt.transport.meeting import Meeting

OnRound = Callable[[dict[str, Any]], object] | Callable[[dict[str, Any], Running], object]
# What a resumed run may change. Files may move, since their content is compared.
PATHS = ("data.path", "data.test_path", "data.glove", "partition.path")
# For that reason too, a run may be told how its data was read.
READINGS = ("data.classes", "data.bits")
SCORING = ("eval.batch_size", "eval.metrics")
LIMITS = ("rounds", "stop.patience", "privacy.epsilon")
RESUMABLE = (*LIMITS, *SCORING, *OPERATIONAL, *PATHS, *READINGS)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. The message says how to go on."""


def start(
    layers: Sequence[Layer],
    on_round: OnRound | None = None,
    resumed: RunFolder | None = None,
    force: bool = False,
) -> Path:
    with torchrun.peers() as meeting:
        with made_earlier(resumed.path) if resumed else contextlib.nullcontext():
            job = load_job(layers)
        return start_job(job, meeting, on_round, resumed, force)


@contextlib.contextmanager
def made_earlier(folder: Path) -> Iterator[None]:
    """What the release that made a run accepted, this one may refuse."""
    try:
        yield
    except InputError as error:
        config = folder / "config.toml"
        if config.is_file() and read_toml(config).get("format_version") == 1:
            raise InputError(f"{error}{EARLIER_RELEASE}") from error
        raise


def start_job(
    job: Job,
    meeting: Meeting | None,
    on_round: OnRound | None,
    resumed: RunFolder | None,
    force: bool,
    shared_machine: bool = False,
) -> Path:
    launched = Launch.recall(meeting)
    if meeting:
        world, placement = torchrun.join(meeting, job)
        if meeting.rank:
            return torchrun.serve(job, placement, world, launched)
    else:
        world, placement = None, place_here(job)
    job = resolve(job, placement)
    out, label = job.config.out, _short(job.config.algorithm.name)
    folder = resumed or launched.folder(out, lambda: RunFolder.create(out, label))
    launched.remember(folder.path, placement.seats[0].host)
    assignment = Assignment(folder, force, *_callbacks(on_round, job), shared_machine)
    removable = False
    try:
        with folder.lock():
            # Not before, since a folder whose lock is refused is another run's.
            removable = not resumed
            if job.privacy:
                folder.keep_to_owner()
            if not resumed:
                folder.write_config(job.config)
            elif folder.stop_request() and not _only_rescores(job, StoredRun(folder.path)):
                folder.withdraw_stop()
            if world:
                world = torchrun.announce(job, folder, world)
                pin(placement.seats[0].cores, job.config.engine.threads or 1)
            if world or not placement.backend:
                coordinate(job, placement, assignment, world)
            else:
                launch(job, placement, assignment)
    except KeyboardInterrupt:
        raise Interrupted(f"Interrupted. To go on: {folder.resume_command}") from None
    except InputError:
        if removable:
            _remove_if_unused(folder)
        raise
    return folder.path


def _only_rescores(job: Job, run: StoredRun) -> bool:
    """Asking a stopped run for other metrics must not train its models on."""
    metrics = job.config.eval.model_dump()["metrics"]
    extended = job.config.rounds != run.settings["rounds"]
    return not (extended or metrics == run.settings.get("eval.metrics"))


def _callbacks(
    on_round: Callable[..., object] | None, job: Job
) -> tuple[Callable[..., object] | None, Steer | None]:
    """One that only watches, or one that the run waits for."""
    return (None, steering(on_round, job)) if on_round and takes_run(on_round) else (on_round, None)


def place_here(job: Job) -> Placement:
    host = Host.here(job.config.device).measured()
    workers = 0 if torchrun.is_rank() else job.config.workers
    return place([(host, 1 + (host.default_workers(job.cohort) if workers is None else workers))])


def saved_layers(folder: Path, changes: Layer, shared: bool = False) -> list[Layer]:
    """A run folder's settings, and changes to those that may change.

    With `shared`, every rank of a torchrun job calls this, and only rank 0 needs the folder.
    """

    def read() -> Layer:
        if not (folder / "config.toml").is_file():
            raise InputError(f"{folder} is not a run folder: it has no config.toml.")
        run = StoredRun(folder)
        with contextlib.suppress(Damaged):
            return migrate_transform(run.transform) | run.settings
        return run.settings

    saved: Layer = torchrun.from_coordinator(read) if shared else read()
    for key, value in changes.items():
        # An object from Python is given again, since the configuration only names it.
        named = not isinstance(value, str) and saved.get(f"{key}.name", saved.get(key))
        same = isinstance(named, str) and _short(named) == _short(value)
        if not (same or under(key, RESUMABLE)):
            raise InputError(
                f"A run cannot go on with another {key}. It may change only {', '.join(RESUMABLE)}."
                f" For a new run: fedrt run {folder / 'config.toml'} {key}=..."
            )
    return [saved | {f"{k}.name" if f"{k}.name" in saved else k: v for k, v in changes.items()}]


def _short(name: Any) -> str:
    return re.sub(r"\W", "", spell(name).rpartition(":")[2]).lower()


def _remove_if_unused(folder: RunFolder) -> None:
    """A run that was refused before round 1 leaves nothing to stand in the way of the next."""
    records = folder.path / "rounds.jsonl"
    if not (records.exists() and records.stat().st_size):
        shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
        with contextlib.suppress(OSError):
            files = ("config.toml", "rounds.jsonl", "trace.json", LOCK, SECRET, MARKER)
            for name in files:
                (folder.path / name).unlink(missing_ok=True)
            folder.path.rmdir()
