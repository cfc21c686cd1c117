"""A sweep: it checks every run, then has those that are not finished carried out."""

import contextlib
import functools
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, RunError, unknown
from fedrt.base.references import spell
from fedrt.base.toml import flatten
from fedrt.launcher import torchrun
from fedrt.launcher.api import objects_in
from fedrt.launcher.configure import holds_options
from fedrt.launcher.prepare import load_job
from fedrt.launcher.settings import OPERATIONAL, under
from fedrt.launcher.start import Interrupted, saved_layers
from fedrt.results.folder import RUNS, RunFolder
from fedrt.results.stored import StoredRun
from fedrt.scoring import metric_name
from fedrt.studies.checking import check
from fedrt.studies.division import Demand, Lane, divide
from fedrt.studies.figures import Measure
from fedrt.studies.grid import Grid
from fedrt.studies.keys import LISTS, assignment, counted, is_tunable, method_title, printable
from fedrt.studies.lanes import Ending, Order, one_by_one, side_by_side
from fedrt.studies.manifest import Manifest
from fedrt.studies.plan import Point, plan
from fedrt.studies.progress import Progress
from fedrt.studies.reporting import Report
from fedrt.studies.runs import Run, read_run
from fedrt.studies.shards import Shard
from fedrt.studies.sharing import Need
from fedrt.studies.tables import number

MAX_LISTED = 60
LONGEST_NAME = 100
# Its holder may be waiting out the leases of many shards that were killed.
MANIFEST_SECONDS = 3600
WITHHELD = "A private run's cause may name clients, so only its output has it."


def sweep(
    source: str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    select: str | Sequence[str] = (),
    metric: str | None = None,
    force: bool = False,
    quiet: bool = False,
    parallel: int | str | None = None,
    shard: str = "0/1",
    **settings: Any,
) -> Report | None:
    """Runs a grid, as `fedrt sweep` does, and compares its runs.

    A list or a range is an axis: `algorithm=["fedavg", MyMethod], seed=range(3)`. Any other value
    is fixed, as in `fedrt.run`. Runs that failed are among the report's warnings. A shard
    gives None while others have runs to go, since a search must not choose among a few.
    """
    axes = {
        key: _axis(key, value)
        for name, own in settings.items()
        for key, value in _options(name, own)
    }
    keys = [select] if isinstance(select, str) else select
    planned = Sweep.of(source, axes, out, keys, parallel, shard, metric)
    planned.run(force, quiet)
    return planned.report() if planned.shard.count == 1 or planned.has_ended() else None


@dataclass(frozen=True)
class Sweep:
    grid: Grid
    out: Path
    select: list[str]
    """The keys whose values are chosen."""
    selector: str | None
    """The figure that chooses them, if one was named."""
    metric: str | None
    points: dict[Path, Point]
    """By run folder."""
    shared: list[Need]
    apart: list[str]
    parallel: int | None
    """How many runs go at once; None for as many as finish soonest."""
    shard: Shard

    @staticmethod
    def of(
        source: str | Path | None,
        axes: dict[str, list[Any]],
        out: str | Path | None = None,
        select: Sequence[str] = (),
        parallel: int | str | None = None,
        shard: str = "0/1",
        metric: str | None = None,
    ) -> "Sweep":
        grid = Grid.of(source, axes)
        filed_out, filed_select, filed_metric = (
            grid.filed.pop(key, [None])[0] for key in ("out", "select", "metric")
        )
        if "shard" in grid.filed:
            raise InputError("Each command has its own shard, so give shard=i/n on its line.")
        filed_parallel = grid.filed.pop("parallel", [1])[0]
        pace = _parallel(filed_parallel if parallel is None else parallel), Shard.of(shard)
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
        asked = *_selection(list(map(str, select)), points), metric or filed_metric
        by_path = dict(zip(paths, points, strict=True))
        return Sweep(grid, folder, *asked, by_path, planned.shared, planned.apart, *pace)

    def describe(self) -> str:
        """The dry run."""
        own_points = self.shard.take(self.points)
        states = {path: _state(path) for path in own_points}
        rounds = sum(point.config.rounds for point in own_points.values())
        tally = [f"{n:,} {s}" for s in STATES if (n := list(states.values()).count(s))]
        lines = [f"  {states[path]:<10}  {point.label}" for path, point in own_points.items()]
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
        points = self.shard.take(self.points)
        tasks, demands = check(points, self.select, force, self.selector, self.metric)
        runs = [(demands[path], task.cost) for path, task in tasks.items()]
        lanes = divide(self.parallel, runs) if len(runs) > 1 and self.parallel != 1 else []
        progress = Progress(tasks, quiet, len(lanes))
        progress.say(
            f"{counted(len(points), 'run')} under {self.out}: "
            f"{len(points) - len(tasks):,} finished, {len(tasks):,} to go"
            + f", {len(lanes)} at once"
            * (len(lanes) > 1)
        )
        for line in self._announcements():
            progress.say(line)
        failures: dict[str, str] = {}
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {self.out}: {error.strerror}. Set out.") from error
        try:
            endings = self._carry_out(demands, lanes, progress, force)
            with self.shard.claim(RunFolder(self.out)), contextlib.closing(endings):
                with self._manifest() as manifest:
                    self.shard.refuse_other_divisions(RunFolder(self.out))
                    self._introduce(manifest)
                for path, cause in endings:
                    if failure := self._conclude(path, cause, progress):
                        failures[path.name] = failure
                    elif on_finish:
                        on_finish(path)
        except KeyboardInterrupt:
            raise Interrupted("Interrupted. The same command goes on from here.") from None
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.out}: {error.strerror}. Mend that, and run this again."
            ) from error
        return failures

    def has_ended(self) -> bool:
        failures = Manifest.read(self.out).failures
        return all(_state(path) == "finished" or path.name in failures for path in self.points)

    def report(self) -> Report:
        if not any(_state(path) == "finished" for path in self.points):
            causes = list(Manifest.read(self.out).failures.values())
            raise RunError(" ".join(["No run of the sweep is finished.", *causes[:1]]))
        return Report.of(list(self.points), self._words, self.metric)

    @property
    def _words(self) -> list[str]:
        """Those of `select`."""
        return [*self.select, *filter(None, [self.selector])]

    def _announcements(self) -> list[str]:
        """What some run gets for another method's sake."""
        methods = {method_title(spell(own.config.algorithm.name)) for own in self.points.values()}
        lines = []
        for need in self.shared:
            if methods != {need.who} and any(need in own.needs for own in self.points.values()):
                where = f" under {need.preset}" if need.preset else ""
                lines.append(printable(f"Every method{where} gets {need}, which {need.who} needs."))
        return lines

    @contextlib.contextmanager
    def _manifest(self) -> Iterator[Manifest]:
        """To edit. Other shards edit it too."""
        with RunFolder(self.out).lock(".manifest", MANIFEST_SECONDS):
            manifest = Manifest.read(self.out)
            yield manifest
            manifest.write(self.out)

    def _introduce(self, manifest: Manifest) -> None:
        """A narrower sweep leaves standing what the folder's earlier ones found and chose."""
        points = self.points.values()
        manifest.runs = [path.name for path in self.points]
        if self.select or not all(point.config.partition.validation for point in points):
            manifest.select = self._words
        asked = (own for point in points for own in point.config.eval.metrics or ())
        manifest.metrics = list(dict.fromkeys(map(metric_name, asked))) or manifest.metrics
        manifest.apart = sorted({*manifest.apart, *self.apart})
        for need in self.shared:
            manifest.shared.setdefault(need.preset, {})[need.key] = need.plain

    def _carry_out(
        self, demands: dict[Path, Demand], lanes: list[Lane], progress: Progress, force: bool
    ) -> Generator[Ending, None, None]:
        lane = lanes[0] if len(lanes) > 1 else None

        def order(path: Path) -> Order:
            own = {"workers": demands[path].workers_in(lane)} if lane else {}
            layers, resumed = [*self.points[path].layers, own | {"quiet": True}], None
            if (path / "config.toml").exists():
                typed = {key: value for layer in layers[1:] for key, value in layer.items()}
                changes = {
                    k: v for k, v in typed.items() if under(k, (*OPERATIONAL, "eval.metrics"))
                }
                layers, resumed = saved_layers(path, changes | objects_in(typed)), RunFolder(path)
            else:
                (path / "config.toml.partial").unlink(missing_ok=True)
                layers += [demands[path].pins if lane else {}, {"out": path}]
            # A scheduler may put several shards on one host.
            shared = bool(lane) or self.shard.count > 1
            return Order(functools.partial(load_job, layers), resumed, force, shared)

        if not lane:
            yield from one_by_one(list(demands), order, progress)
            return
        restarts = {path: self.points[path].config.faults.restarts for path in demands}
        threads = max(demand.threads for demand in demands.values())
        yield from side_by_side(restarts, order, progress, lanes, threads)

    def _conclude(self, path: Path, failure: str | None, progress: Progress) -> str | None:
        try:
            outcome = "FAILED" if failure else _outcome(read_run(path), bool(self.select))
        except InputError as error:
            outcome, failure = "FAILED", str(error)
        progress.end(path, outcome, failed=bool(failure))
        if failure:
            progress.say("\n".join(f"    {printable(line)}" for line in failure.splitlines()))
            with self._manifest() as manifest:
                secret = self.points[path].config.keeps_secret
                manifest.failures[path.name] = WITHHELD if secret else failure
        elif path.name in Manifest.read(self.out).failures:
            with self._manifest() as manifest:
                manifest.failures.pop(path.name, None)
        return failure


STATES = ("finished", "unfinished", "new")


def _state(path: Path) -> str:
    if StoredRun(path).finished:
        return "finished"
    return "unfinished" if (path / "config.toml").exists() else "new"


def _parallel(given: object) -> int | None:
    if (text := str(given).strip().lower()) == "auto":
        return None
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text):
        raise InputError(f"parallel={given} is impossible. Write a number of runs, or auto.")
    return int(text)


def _selection(words: list[str], points: list[Point]) -> tuple[list[str], str | None]:
    """The keys, as a saved configuration spells them, and the figure that is named beside them."""
    varying = {own for point in points for own in point.choices} - {"seed", "algorithm", "preset"}
    varying = {re.sub(r"^methods\.[^.]+\.", "", own) for own in varying}
    keys = [own.lower() for own in words if own.lower() in varying]
    figures = [own for own in words if own.lower() not in varying]
    if words and not varying:
        raise InputError(
            f"select={words[0]} has nothing to choose from. Give a key several values."
        )
    for word in figures:
        if ":" not in word and ("." in word or word.lower() in ("seed", "algorithm", "preset")):
            raise unknown("key to select", word, varying)
    if len(figures) > 1:
        raise InputError(f"select goes by one figure, not by {' and '.join(figures)}. Name one.")
    if figures and not (keys := keys or sorted(filter(is_tunable, varying))):
        raise InputError(f"Name the key to choose too, as in select={min(varying)},{figures[0]}.")
    return ["cohort" if key == "sample_rate" else key for key in keys], next(iter(figures), None)


def _folder_name(point: Point) -> str:
    (_, method), *rest = point.choices.items()
    words = [method, *(f"{key.rpartition('.')[2]}_{value}" for key, value in rest)]
    name = "-".join(re.sub(r"[^A-Za-z0-9.+]+", "_", word) for word in words)
    return f"{name[:LONGEST_NAME].lstrip('.')}-{point.digest()}"


def _outcome(run: Run, searching: bool) -> str:
    """A search shows nothing from the test data before it has chosen."""
    assert run.summary
    kinds = ["validation"] if searching else ["global", "personalized"]
    for name, scored in run.summary.scored.items():
        measure = Measure.for_metric(name, scored)
        scores = {kind: run.summary.scores.get(f"{kind}_{name}") for kind in kinds}
        if shown := [
            f"{k} {number(measure, v)[0]}{measure.sign}" for k, v in scores.items() if v is not None
        ]:
            return f"{measure.title}: {', '.join(shown)}"
    return "finished"


def _axis(key: str, value: Any) -> list[Any]:
    """A list is an axis, unless the key can take nothing else. Then a list of lists is."""
    if not isinstance(value, list | range):
        return [value]
    whole = key.lower() in LISTS and not any(isinstance(own, list | tuple) for own in value)
    return [list(value)] if whole else list(value)


def _options(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`local={"lr": [0.1, 0.01]}` holds an axis. A mapping of arrays is one dataset."""
    if holds_options(key, value):
        yield from flatten(value, f"{key}.").items()
    else:
        yield key, value
