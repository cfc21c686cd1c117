"""Refuses, before a sweep starts, whatever would stop a run before its first round."""

import dataclasses
from pathlib import Path

from fedrt.base.errors import InputError, RunError
from fedrt.base.toml import flatten
from fedrt.launcher.compatibility import offers
from fedrt.launcher.prepare import load_job, resolve
from fedrt.launcher.settings import under
from fedrt.launcher.start import PATHS, place_here
from fedrt.results.identity import differences, release_hint
from fedrt.results.stored import Damaged
from fedrt.runtime.job import Job
from fedrt.studies.division import Demand
from fedrt.studies.keys import INCIDENTAL, assignment, show
from fedrt.studies.plan import Point
from fedrt.studies.progress import Task
from fedrt.studies.runs import Run, read_run


def check(
    points: dict[Path, Point], select: list[str], force: bool
) -> tuple[dict[Path, Task], dict[Path, Demand]]:
    """Of the runs that are not finished."""
    tasks, demands, fitted = {}, {}, {}
    for path, point in points.items():
        run = _read(path)
        try:
            job = load_job(point.layers)
            if run and not force:
                _refuse_stale(run, job)
            if run and run.summary:
                continue
            if select:
                _require_validation(job)
            if (kind := (point.digest(("seed", "local.lr")), job.cohort)) not in fitted:
                placement = place_here(job)
                fitted[kind] = Demand.of(job, resolve(job, placement), placement)
        except (InputError, RunError) as error:
            raise InputError(f"{point.label}: {error} Nothing was run.") from None
        share = job.cohort / job.partition.clients
        cost = share * len(job.dataset.train) * max(job.config.local.epochs, 1)
        method, done = point.choices["algorithm"], len(run.rounds) if run else 0
        tasks[path] = Task(point.label, method, job.config.rounds, done, cost)
        demands[path] = _as_begun(fitted[kind], run) if run else fitted[kind]
    return tasks, demands


def _as_begun(demand: Demand, run: Run) -> Demand:
    """A run that goes on keeps the choices on which its bits depend."""
    pooled = run.config.get("transfer") == "pooled"
    workers = run.config.get("workers") if pooled else demand.workers
    threads = run.config.get("engine.threads", demand.threads)
    return dataclasses.replace(demand, threads=threads, workers=workers)


def _require_validation(job: Job) -> None:
    if job.config.keeps_secret:
        raise InputError(
            "select chooses by the clients' scores, which privacy does not cover. "
            "Search in a simulation, with privacy.seed, on data that may be public."
        )
    if not offers(job, "validation"):
        raise InputError(
            "select chooses on validation data, never on test data, and the clients "
            "have none. Add partition.validation=0.2."
        )


def _read(path: Path) -> Run | None:
    """A damaged run is resumed, which writes its results again from the checkpoint."""
    try:
        return read_run(path)
    except Damaged:
        return None


def _refuse_stale(run: Run, job: Job) -> None:
    """The data settles some defaults, a run may have been extended, and a default may change."""
    free = (*INCIDENTAL, *PATHS, "cohort", "sample_rate", "privacy.epsilon")
    for key, wanted in flatten(job.config.model_dump(mode="json")).items():
        if wanted is not None and run.config.get(key, wanted) != wanted and not under(key, free):
            raise InputError(
                f"{run.folder} has {assignment(key, run.config[key])}, not {show(wanted)}. Set out "
                "to a new folder, delete that run, or add force=true to keep it."
            )
    if run.summary and (changed := differences(run.summary.identity, job.identity)):
        raise InputError(
            f"Since {run.folder} was finished, this has changed: {changed}. Set out to a new "
            "folder, delete that run, or add force=true to keep it."
            + release_hint(run.summary.identity, job.identity)
        )
