"""Carries out a sweep: checks every run, then runs those that are not finished."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, RunError, unknown
from fedrt.base.references import spell
from fedrt.base.toml import flatten
from fedrt.launcher import torchrun
from fedrt.launcher.api import objects_in
from fedrt.launcher.compatibility import offers
from fedrt.launcher.placement import Host, place
from fedrt.launcher.prepare import load_job, resolve
from fedrt.launcher.settings import OPERATIONAL, under
from fedrt.launcher.start import PATHS, Interrupted, saved_layers, start
from fedrt.results.folder import RUNS, RunFolder
from fedrt.results.identity import differences
from fedrt.results.stored import Damaged, StoredRun
from fedrt.runtime.job import Job
from fedrt.studies.grid import Grid
from fedrt.studies.keys import INCIDENTAL, assignment, counted, method_title, printable, show
from fedrt.studies.manifest import Manifest
from fedrt.studies.plan import Point, plan
from fedrt.studies.progress import Progress, Task
from fedrt.studies.reporting import Report
from fedrt.studies.runs import Run, read_run
from fedrt.studies.sharing import Need

MAX_LISTED = 60
LONGEST_NAME = 100
WITHHELD = "A private run's cause may name clients, so only its output has it."


def sweep(
    source: str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    select: str | Sequence[str] = (),
    force: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Report:
    """Runs a grid, as `fedrt sweep` does, and compares its runs.

    A list or a range is an axis: `algorithm=["fedavg", MyMethod], seed=range(3)`. Any other value
    is fixed, as in `fedrt.run`. Runs that failed are among the report's warnings.
    """
    axes = {
        key: list(value) if isinstance(value, list | range) else [value]
        for name, own in settings.items()
        for key, value in _options(name, own)
    }
    planned = Sweep.of(source, axes, out, [select] if isinstance(select, str) else select)
    planned.run(force, quiet)
    return planned.report()


@dataclass(frozen=True)
class Sweep:
    grid: Grid
    out: Path
    select: list[str]
    points: dict[Path, Point]
    """By run folder."""
    shared: list[Need]
    apart: list[str]

    @staticmethod
    def of(
        source: str | Path | None,
        axes: dict[str, list[Any]],
        out: str | Path | None = None,
        select: Sequence[str] = (),
    ) -> "Sweep":
        grid = Grid.of(source, axes)
        filed_out, filed_select = (grid.filed.pop(key, [None])[0] for key in ("out", "select"))
        if not select and filed_select:
            select = filed_select if isinstance(filed_select, list) else [filed_select]
        folder = Path(str(out or filed_out or RUNS / grid.name)).expanduser()
        if folder.is_file() or (folder / "config.toml").exists():
            raise InputError(f"{folder} is a file or a single run. Set out to a folder for runs.")
        planned = plan(grid, folder)
        points = planned.points
        # A folder is known by its digest, since a grid that grows has more keys to name it by.
        found = {path.name.rpartition("-")[2]: path for path in sorted(folder.glob("*-*"))}
        paths = [found.get(point.digest()) or folder / _folder_name(point) for point in points]
        keys = [_selectable(str(key), points) for key in select]
        by_path = dict(zip(paths, points, strict=True))
        return Sweep(grid, folder, keys, by_path, planned.shared, planned.apart)

    def describe(self) -> str:
        """The dry run."""
        states = {path: _state(path) for path in self.points}
        rounds = sum(point.config.rounds for point in self.points.values())
        tally = [f"{n:,} {s}" for s in STATES if (n := list(states.values()).count(s))]
        lines = [f"  {states[path]:<10}  {point.label}" for path, point in self.points.items()]
        if len(lines) > MAX_LISTED:
            lines[MAX_LISTED:] = [f"  ... and {len(lines) - MAX_LISTED:,} more"]
        values: dict[str, dict[str, None]] = {}
        for point in self.points.values():
            for key, value in point.choices.items():
                values.setdefault(key, {})[value] = None
        lines += [printable(assignment(key, ",".join(own))) for key, own in values.items()]
        lines += self._announcements()
        size = f"{counted(len(states), 'run')} of {counted(rounds, 'round')} in all"
        return "\n".join([*lines, f"{size}, under {self.out}: {', '.join(tally)}."])

    def run(
        self,
        force: bool = False,
        quiet: bool = False,
        on_finish: Callable[[Path], None] | None = None,
    ) -> dict[str, str]:
        """Returns the runs that failed, each with its cause."""
        if torchrun.is_rank():
            raise InputError("A sweep starts its own ranks. Run it without torchrun.")
        tasks = self._check(force)
        progress = Progress(list(tasks.values()), quiet)
        progress.say(
            f"{counted(len(self.points), 'run')} under {self.out}: "
            f"{len(self.points) - len(tasks):,} finished, {len(tasks):,} to go"
        )
        for line in self._announcements():
            progress.say(line)
        failures: dict[str, str] = {}
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {self.out}: {error.strerror}. Set out.") from error
        try:
            with RunFolder(self.out).lock():
                manifest = self._manifest()
                manifest.write(self.out)
                for path in tasks:
                    if failure := self._attempt(path, progress, force):
                        failures[path.name] = failure
                        secret = self.points[path].config.keeps_secret
                        manifest.failures[path.name] = WITHHELD if secret else failure
                        manifest.write(self.out)
                        continue
                    if manifest.failures.pop(path.name, None):
                        manifest.write(self.out)
                    if on_finish:
                        on_finish(path)
        except KeyboardInterrupt:
            raise Interrupted("Interrupted. The same command goes on from here.") from None
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.out}: {error.strerror}. Mend that, and run this again."
            ) from error
        return failures

    def report(self) -> Report:
        if not any(_state(path) == "finished" for path in self.points):
            causes = list(Manifest.read(self.out).failures.values())
            raise RunError(" ".join(["No run of the sweep is finished.", *causes[:1]]))
        return Report.of(list(self.points), self.select)

    def _announcements(self) -> list[str]:
        """What some run gets for another method's sake."""
        methods = {method_title(spell(own.config.algorithm.name)) for own in self.points.values()}
        lines = []
        for need in self.shared:
            if methods != {need.who} and any(need in own.needs for own in self.points.values()):
                where = f" under {need.preset}" if need.preset else ""
                lines.append(printable(f"Every method{where} gets {need}, which {need.who} needs."))
        return lines

    def _manifest(self) -> Manifest:
        """A narrower sweep leaves standing what the folder's earlier ones found and chose."""
        manifest, points = Manifest.read(self.out), self.points.values()
        manifest.runs = [path.name for path in self.points]
        if self.select or not all(point.config.partition.validation for point in points):
            manifest.select = self.select
        manifest.apart = sorted({*manifest.apart, *self.apart})
        for need in self.shared:
            manifest.shared.setdefault(need.preset, {})[need.key] = need.plain
        return manifest

    def _check(self, force: bool) -> dict[Path, Task]:
        """Refuses now whatever would stop a run before its first round."""
        tasks, fitted = {}, set()
        for path, point in self.points.items():
            run = _read(path)
            try:
                job = load_job(point.layers)
                if run and not force:
                    _refuse_stale(run, job)
                if run and run.summary:
                    continue
                if self.select and job.config.keeps_secret:
                    raise InputError(
                        "select chooses by the clients' scores, which privacy does not cover. "
                        "Search in a simulation, with privacy.seed, on data that may be public."
                    )
                if self.select and not offers(job, "validation"):
                    raise InputError(
                        "select chooses on validation data, never on test data, and the clients "
                        "have none. Add partition.validation=0.2."
                    )
                if (kind := point.digest(("seed", "local.lr"))) not in fitted:
                    resolve(job, place([(Host.here(job.config.device), 1)]))
                    fitted.add(kind)
            except (InputError, RunError) as error:
                raise InputError(f"{point.label}: {error} Nothing was run.") from None
            share = job.cohort / job.partition.clients
            cost = share * len(job.dataset.train) * max(job.config.local.epochs, 1)
            method, done = point.choices["algorithm"], len(run.rounds) if run else 0
            tasks[path] = Task(point.label, method, job.config.rounds, done, cost)
        return tasks

    def _attempt(self, path: Path, progress: Progress, force: bool) -> str | None:
        layers = [*self.points[path].layers, {"quiet": True}]
        progress.begin()
        try:
            if (path / "config.toml").exists():
                typed = {key: value for layer in layers[1:] for key, value in layer.items()}
                changes = {k: v for k, v in typed.items() if under(k, OPERATIONAL)}
                layers = saved_layers(path, changes | objects_in(typed))
                start(layers, progress.round, RunFolder(path), force)
            else:
                (path / "config.toml.partial").unlink(missing_ok=True)
                start([*layers, {"out": path}], progress.round)
            outcome = _outcome(read_run(path), bool(self.select))
        except Exception as error:
            known = isinstance(error, InputError | RunError)
            cause = str(error) if known else f"{type(error).__name__}: {error}"
            progress.end("FAILED", failed=True)
            progress.say("\n".join(f"    {printable(line)}" for line in cause.splitlines()))
            return cause or "It gave no reason."
        progress.end(outcome, failed=False)
        return None


STATES = ("finished", "unfinished", "new")


def _state(path: Path) -> str:
    if StoredRun(path).finished:
        return "finished"
    return "unfinished" if (path / "config.toml").exists() else "new"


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
        )


def _selectable(key: str, points: list[Point]) -> str:
    """The key as a saved configuration spells it."""
    varying = {own for point in points for own in point.choices} - {"seed", "algorithm", "preset"}
    varying = {re.sub(r"^methods\.[^.]+\.", "", own) for own in varying}
    if not varying:
        raise InputError(f"select={key} has nothing to choose from. Give {key} several values.")
    if key.lower() not in varying:
        raise unknown("key to select", key, varying)
    return "cohort" if key.lower() == "sample_rate" else key.lower()


def _folder_name(point: Point) -> str:
    (_, method), *rest = point.choices.items()
    words = [method, *(f"{key.rpartition('.')[2]}_{value}" for key, value in rest)]
    name = "-".join(re.sub(r"[^A-Za-z0-9.+]+", "_", word) for word in words)
    return f"{name[:LONGEST_NAME].lstrip('.')}-{point.digest()}"


def _outcome(run: Run, searching: bool) -> str:
    """A search shows nothing from the test data before it has chosen."""
    assert run.summary
    figures = {"validation": run.summary.validation_accuracy}
    if not searching:
        figures = {
            "global": run.summary.global_accuracy,
            "personalized": run.summary.personalized_accuracy,
        }
    return ", ".join(f"{k} {v:.2f}%" for k, v in figures.items() if v is not None) or "finished"


def _options(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`local={"lr": [0.1, 0.01]}` holds an axis. A mapping of arrays is one dataset."""
    if isinstance(value, dict) and "x_train" not in value:
        yield from flatten(value, f"{key}.").items()
    else:
        yield key, value
