"""Refuses, before a sweep starts, whatever would stop a run before its first round."""

import dataclasses
from pathlib import Path

import torch

from fedrt.base.errors import InputError, RunError
from fedrt.base.toml import flatten
from fedrt.launcher.compatibility import offers
from fedrt.launcher.prepare import load_job, resolve
from fedrt.launcher.settings import under
from fedrt.launcher.start import PATHS, place_here
from fedrt.results.identity import differences, release_hint
from fedrt.results.stored import Damaged
from fedrt.runtime.job import Job
from fedrt.scoring import metric_name
from fedrt.studies.audit import rescoring
from fedrt.studies.criteria import parse
from fedrt.studies.division import Demand
from fedrt.studies.keys import INCIDENTAL, assignment, comparable, show
from fedrt.studies.plan import Point
from fedrt.studies.progress import Task
from fedrt.studies.runs import RECORDED, Run, Scored, read_run


def check(
    points: dict[Path, Point],
    select: list[str],
    force: bool,
    selector: str | None = None,
    metric: str | None = None,
) -> tuple[dict[Path, Task], dict[Path, Demand]]:
    """Of the runs that are not finished. `selector` is the figure that selects those keys."""
    tasks, demands, fitted = {}, {}, {}
    for path, point in points.items():
        run = _read(path)
        try:
            job = load_job(point.layers)
            if run and not force:
                _refuse_stale(run, job)
            if (kind := (point.digest(("seed", "local.lr")), job.cohort)) not in fitted:
                _check_figures(job, select, selector, metric)
            if run and run.summary:
                continue
            if kind not in fitted:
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


def _check_figures(job: Job, select: list[str], selector: str | None, metric: str | None) -> None:
    described = job.engine(torch.device("cpu")).judge.described if selector or metric else {}
    scored = {name: Scored(**own) for name, own in described.items()}
    if metric:
        parse("metric", metric, scored, None)
    recorded = selector and parse("select", selector, scored, None, select).kind == RECORDED
    if select and job.config.keeps_secret:
        raise InputError(
            "select chooses by the clients' scores, which privacy does not cover. "
            "Search in a simulation, with privacy.seed, on data that may be public."
        )
    if select and not recorded and not offers(job, "validation"):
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
    settings, stored = flatten(job.config.model_dump(mode="json")), comparable(run.config)
    for key, wanted in comparable(settings).items():
        if wanted is not None and stored.get(key, wanted) != wanted and not under(key, free):
            raise InputError(
                f"{run.folder} has {assignment(key, run.config[key])}, not {show(wanted)}. Set out "
                "to a new folder, delete that run, or add force=true to keep it."
            )
    asked, has = settings["eval.metrics"] or [], run.config.get("eval.metrics") or []
    # A user's metric is known by its place, since another function may have the same name.
    has = [*has, *(run.summary.scored.keys() - map(metric_name, has))] if run.summary else asked
    if lacking := [metric_name(own) for own in asked if own not in has]:
        raise InputError(
            f"{run.folder} was not scored by {', '.join(lacking)}. {rescoring(run, asked)} for "
            "each such run. Or set out to a new folder, or add force=true to leave the gap."
        )
    if run.summary and (changed := differences(run.summary.identity, job.identity)):
        raise InputError(
            f"Since {run.folder} was finished, this has changed: {changed}. Set out to a new "
            "folder, delete that run, or add force=true to keep it."
            + release_hint(run.summary.identity, job.identity)
        )
