"""A report on some runs: as plain records, on the terminal, or saved."""

import io
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from fedrt.base.errors import InputError, unknown
from fedrt.results.files import atomic
from fedrt.results.stored import Damaged
from fedrt.studies import audit, formats, tables
from fedrt.studies.comparison import Comparison, average_ranks_in, compare
from fedrt.studies.figures import Entry
from fedrt.studies.formats import MARK, Section
from fedrt.studies.keys import LISTS, counted, show
from fedrt.studies.manifest import Manifest, remembered
from fedrt.studies.rows import Row, Setting
from fedrt.studies.runs import Run, find_runs, keeps_secret, read_run

if TYPE_CHECKING:
    from fedrt.studies.plots import Plot

Record = dict[str, Any]

SUFFIXES = {"html": ".html", "markdown": ".md", "csv": ".csv", "latex": ".tex", "pdf": ".pdf"}
CSV_START = "setting,method,seeds,rank,average_rank,"
# Past so many settings, the terminal shows only the overview, and only it is plotted.
MAX_PRINTED, MAX_PLOTTED = 3, 12
UNLIMITED_WIDTH = 1000


def report(
    *folders: str | Path,
    metric: str | None = None,
    target: float | str | None = None,
    select: str | Sequence[str] = (),
    baseline: str | None = None,
) -> "Report":
    """Compares the runs in and under `folders`, as `fedrt report` does."""
    if not folders:
        raise InputError("Name the runs to compare: fedrt report RUN_DIR...")
    paths = find_runs(folders)
    sweeps = map(Manifest.read, dict.fromkeys(path.parent for path in paths))
    words = [select] if isinstance(select, str) else select
    return Report.of(paths, words or remembered(sweeps), metric, target, baseline)


@dataclass(frozen=True, repr=False)
class Report:
    """`rows`, `runs`, `rounds` and `clients` are lists of flat records, which pandas takes."""

    comparison: Comparison
    warnings: list[str]

    @staticmethod
    def of(
        paths: Sequence[Path],
        select: Sequence[str] = (),
        metric: str | None = None,
        target: float | str | None = None,
        baseline: str | None = None,
    ) -> "Report":
        sweeps = {own: Manifest.read(own) for own in dict.fromkeys(path.parent for path in paths)}
        entries, omissions = _read(paths, sweeps)
        if all(entry.stopped for entry in entries):
            stops = audit.some({f"{own.run.folder} {own.stopped}.": 0 for own in entries}, " ")
            reasons = filter(None, ["There is no finished run to report on.", *omissions, stops])
            raise InputError(" ".join(reasons))
        comparison = compare(entries, sweeps, select, metric, target, baseline)
        return Report(comparison, omissions + audit.warnings(comparison))

    @property
    def rows(self) -> list[Record]:
        """A record for each method in each setting: every figure's mean and spread over seeds."""
        records = []
        protocols = self.comparison.protocols
        averages = {
            id(setting): ranks
            for own, ranks in zip(protocols, map(average_ranks_in, protocols), strict=True)
            for setting in own
        }
        for setting in self.comparison.settings:
            for row in setting.rows:
                gap = row.difference
                record: Record = {
                    "setting": setting.label,
                    "method": row.label,
                    "seeds": len(row.entries),
                    "rank": row.rank,
                    "average_rank": averages[id(setting)].get(row.label),
                    "failed_seeds": len(row.failures),
                    "baseline": setting.reference and setting.reference.label,
                    "difference": gap and gap.mean,
                    "difference_low": gap and gap.low,
                    "difference_high": gap and gap.high,
                    "departures": ", ".join(row.departures),
                    "target": setting.target,
                }
                for figure in setting.ranking.measures:
                    spread = row.spread(figure)
                    record[figure] = spread.mean if spread else None
                    record[f"{figure}_spread"] = spread.std if spread else None
                records.append(record | {"ranked_by": setting.ranking.figure})
        return records

    @property
    def runs(self) -> list[Record]:
        """A record for each seed of each row, with its figures and its configuration."""
        return [
            names
            | {"folder": str(entry.run.folder), "failure": row.failures.get(entry)}
            | {
                key: own.get(key)
                for key in setting.ranking.measures
                if (own := row.figures.get(entry))
            }
            | {key: show(own) if key in LISTS else own for key, own in entry.config.items()}
            for names, setting, row, entry in self._entries()
        ]

    @property
    def rounds(self) -> list[Record]:
        """A record for each round of each run."""
        criteria = self.comparison.criteria
        columns = {f"recorded_{name}": f"recorded_{name}" for name in criteria.recorded}
        for name in criteria.metrics:
            columns["test_loss" if name == "loss" else name] = f"global_{name}"
            columns |= {own: own for own in (f"personalized_{name}", f"validation_{name}")}
        return [
            _beside(names, {column: own.figures.get(key) for column, key in columns.items()})
            | own.model_dump(exclude={"bytes", "seconds", "figures"})
            | ({} if keeps_secret(entry.config) else own.bytes.model_dump())
            | {f"seconds_{phase}": seconds for phase, seconds in own.seconds.items()}
            for names, _, _, entry in self._entries()
            for own in entry.run.rounds
            if not entry.tuned
        ]

    @property
    def clients(self) -> list[Record]:
        """A record for each client of each seed of each row."""
        facts = {"client", "name", "train_size", "test_size", "rounds", "newcomer"}
        metrics = self.comparison.criteria.metrics
        scores = [*metrics, *(f"validation_{name}" for name in metrics)]
        return [
            _beside(
                names | own.model_dump(include=facts),
                {score: entry.score(own, score) for score in scores},
            )
            for names, _, _, entry in self._entries()
            for own in entry.run.clients
        ]

    def show(self, console: Console | None = None) -> None:
        console = console or Console(highlight=False)
        if not console.is_terminal:
            console.width = UNLIMITED_WIDTH
        sections = self._sections(checklist=False)
        if len(self.comparison.settings) > MAX_PRINTED:
            sections = sections[:1]
        formats.to_terminal(console, sections, self.warnings)

    def __str__(self) -> str:
        text = io.StringIO()
        self.show(Console(file=text, force_terminal=False, force_jupyter=False))
        return text.getvalue()

    __repr__ = __str__

    def render(self, format: str) -> bytes:
        match format:
            case "csv":
                text = formats.to_csv(self.rows)
            case "markdown":
                text = formats.to_markdown(self._sections(), self.warnings)
            case "latex":
                text = formats.to_latex(self._sections(), self.warnings)
            case "html":
                from fedrt.studies.page import to_html

                text = to_html(self.comparison, self._sections(), self._plots(), self.warnings)
            case "pdf":
                from fedrt.studies.plots import to_pdf

                return to_pdf([plot for plots in self._plots() for plot in plots])
            case _:
                raise unknown("format", format, SUFFIXES)
        return text.encode()

    def save(self, *paths: str | Path) -> list[Path]:
        """A path's suffix names its format. A path without one is a folder, and gets them all."""
        files = [file for path in paths for file in destinations(path)]
        for file, format in files:
            data = self.render(format)
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                with atomic(file) as stream:
                    stream.write(data)
            except OSError as error:
                raise InputError(f"Cannot write {file}: {error.strerror}. Change out.") from error
        return [file for file, _ in files]

    def _entries(self) -> Iterator[tuple[Record, Setting, Row, Entry]]:
        for setting in self.comparison.settings:
            for row in setting.rows:
                for entry in row.attempts:
                    names = {"setting": setting.label, "method": row.label, "seed": entry.seed}
                    yield names, setting, row, entry

    def _sections(self, checklist: bool = True) -> list[Section]:
        comparison, sections = self.comparison, []
        if len(comparison.settings) > 1:
            overviews = [tables.overview(own) for own in comparison.protocols]
            sections.append(Section("", overviews))
        for setting in comparison.settings:
            own = tables.details(setting)
            if checklist:
                own += [audit.checklist(setting, comparison), audit.hyperparameters(setting)]
            sections.append(Section(setting.label, own))
        return sections

    def _plots(self) -> list[list["Plot"]]:
        """By section."""
        from fedrt.studies.plots import Plotter

        plotter, settings = Plotter(self.comparison), self.comparison.settings
        plots = [plotter.setting(own) if n < MAX_PLOTTED else [] for n, own in enumerate(settings)]
        if len(settings) == 1:
            return plots
        return [plotter.overviews(MAX_PLOTTED), *plots]


def destinations(path: str | Path) -> list[tuple[Path, str]]:
    path = Path(path).expanduser()
    by_suffix = {suffix: format for format, suffix in SUFFIXES.items()}
    if path.is_dir() or not path.suffix:
        files = [(path / f"report{suffix}", format) for suffix, format in by_suffix.items()]
    elif format := by_suffix.get(path.suffix.lower()):
        files = [(path, format)]
    else:
        raise InputError(f"Cannot tell a format from {path}. End it in {', '.join(by_suffix)}.")
    for file, _ in files:
        if file.exists() and not _is_report(file):
            raise InputError(f"{file} is not a report, and is never overwritten. Change out.")
    return files


def _beside(facts: Record, scores: Record) -> Record:
    """A user's metric that is called `seed`, say, must not take that column."""
    return facts | {f"metric_{k}" if k in facts else k: value for k, value in scores.items()}


def _is_report(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            start = stream.read(400)
            # A PDF names its maker at the end.
            end = stream.read() if start.startswith(b"%PDF") else b""
    except OSError:
        return False
    return start.startswith(CSV_START.encode()) or MARK.encode() in start + end


def _read(paths: Sequence[Path], sweeps: dict[Path, Manifest]) -> tuple[list[Entry], list[str]]:
    """The runs that finished or failed, and a warning on each kind of run that is left out."""
    failures = {
        parent / name: cause.strip().splitlines()[-1]
        for parent, sweep in sweeps.items()
        for name, cause in sweep.failures.items()
        if cause.strip()
    }
    runs: dict[Path, Run] = {}
    damaged: dict[Path, str] = {}
    for path in paths:
        try:
            runs |= {path: read_run(path)} if (path / "config.toml").exists() else {}
        except (Damaged, PermissionError) as error:
            damaged[path] = str(error)
    working = {run.config["algorithm.name"] for run in runs.values() if run.summary}
    entries, failed, unfinished, absent = list[Entry](), [], [], []
    for path in (own for own in paths if own not in damaged):
        run = runs.get(path)
        if run and run.summary:
            entries += Entry.all_of(run)
        elif run and run.diverged:
            entries += Entry.all_of(run, f"diverged in round {run.diverged}")
        elif run and path in failures and run.config["algorithm.name"] in working:
            entries += Entry.all_of(run, f"stopped with: {failures[path]}")
        elif path in failures:
            failed.append(f"{path}: {failures[path]}")
        elif run:
            done = f"{len(run.rounds):,} of {run.config['rounds']:,} rounds"
            unfinished.append(f"{shlex.quote(str(path))} ({done})")
        else:
            absent.append(path)
    omissions = {
        f"Left out as unreadable: {audit.some(damaged.values(), ' ')}": damaged,
        f"Left out as failed: {audit.some(failed, ' ')}": failed,
        f"Left out as unfinished: {audit.some(unfinished)}. Use fedrt resume.": unfinished,
        f"The sweep has yet to start {counted(len(absent), 'run')}.": absent,
    }
    return entries, [text for text, members in omissions.items() if members]
