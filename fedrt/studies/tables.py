"""A comparison's tables, apart from any format."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedrt.studies.comparison import Comparison, Row, Setting
from fedrt.studies.figures import COST, CURVES, MEASURES, QUALITY, TO_TARGET, Measure

# With more settings than this, the overview lists them downward.
MAX_ACROSS = 6
MAX_CLIENTS = 30
UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


@dataclass(frozen=True)
class Cell:
    text: str = ""
    spread: str = ""
    best: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]
    labels: int = 1
    """How many of the first columns hold text and not numbers."""


def overview(comparison: Comparison) -> Table:
    settings, figure, ranks = comparison.settings, comparison.metric, comparison.average_ranks
    columns = [_column(setting.rows, figure, setting) for setting in settings]
    baselines = {row.label: row.baseline for setting in settings for row in setting.rows}
    methods = sorted(baselines, key=lambda own: (baselines[own], ranks.get(own, math.inf), own))
    best = min(ranks.values(), default=None)
    ranked = {label: Cell(f"{rank:.1f}", best=rank == best) for label, rank in ranks.items()}
    names = [setting.label or "default" for setting in settings] + ["Average rank"]
    grid = [[column.get(method, Cell()) for method in methods] for column in (*columns, ranked)]
    if len(settings) > MAX_ACROSS:
        header, sides, lines = ["Setting", *methods], names, grid
    else:
        header, sides, lines = ["Method", *names], methods, list(map(list, zip(*grid, strict=True)))
    return Table(
        f"{MEASURES[figure].title} in each setting",
        "Mean ± standard deviation over seeds. A method has an average rank if it ran in every "
        "setting; Local and Centralized are baselines and have none.",
        header,
        [[Cell(side), *line] for side, line in zip(sides, lines, strict=True)],
    )


def details(setting: Setting, metric: str) -> list[Table]:
    classifies = metric.endswith("accuracy")
    figures = {k: v for k, v in QUALITY.items() if not (classifies and k.endswith("loss"))}
    counts: dict[str, Callable[[Row], object]] = {
        "Seeds": lambda row: len(row.entries),
        "Rank": lambda row: row.rank or "",
    }
    tables = [
        _table(
            "Accuracy" if classifies else "Loss",
            f"Mean ± standard deviation over seeds{', in percent' * classifies}. Ranked by "
            f"{MEASURES[metric].title.lower()}.",
            setting,
            figures,
            counts,
        ),
        _table(
            "Cost",
            "Traffic is what the clients receive and send. Seconds leave out tests, fine-tuning "
            "and checkpoints.",
            setting,
            COST,
        ),
    ]
    if setting.target is not None:
        title = f"Cost to reach {setting.target:g}% {CURVES[setting.curve].lower()}"
        note = "Up to the first tested round at or above the target."
        if setting.curve == "accuracy" and metric == "personalized_accuracy":
            note += " To follow personal models instead, run with eval.personal_every=1."
        tables.append(_table(title, note, setting, TO_TARGET))
    tables += _by_client(setting, "accuracy" if classifies else "loss")
    return tables + ([_searches(setting)] if setting.searches else [])


def number(measure: Measure, mean: float, std: float | None = None) -> list[str]:
    """A mean and, if given, its spread: with the same decimals, and the unit at the end."""
    unit, scale = "", 1
    if measure.unit == "bytes":
        power = min(int(math.log10(max(mean, 1))) // 3, len(UNITS) - 1)
        unit, scale = f" {UNITS[power]}", 1000**power
    if measure.unit == "percent":
        decimals = 2
    elif scale == 1 and mean % 1 == 0 and not std:
        decimals = 0
    else:
        decimals = max(2 - math.floor(math.log10(abs(mean) / scale or 1)), 0)
    texts = [f"{value / scale:,.{decimals}f}" for value in (mean, std) if value is not None]
    return [*texts[:-1], texts[-1] + unit]


def _table(
    title: str,
    note: str,
    setting: Setting,
    figures: Mapping[str, Measure],
    extras: Mapping[str, Callable[[Row], object]] | None = None,
) -> Table:
    columns = {own.title: _column(setting.rows, key, setting) for key, own in figures.items()}
    columns = {name: column for name, column in columns.items() if column}
    rows = [
        [
            Cell(row.label),
            *(Cell(str(extra(row))) for extra in (extras or {}).values()),
            *(column.get(row.label, Cell()) for column in columns.values()),
        ]
        for row in setting.rows
        if any(row.label in column for column in columns.values())
    ]
    return Table(title, note, ["Method", *(extras or {}), *columns], rows)


def _column(rows: Sequence[Row], figure: str, setting: Setting) -> dict[str, Cell]:
    """By row. The best federated method is marked, where there is a contest."""
    measure, cells = MEASURES[figure], {}
    spreads = {row.label: spread for row in rows if (spread := row.spread(figure))}
    rivals = {r.label for r in rows if r.label in spreads and not r.baseline}
    shown = {label: number(measure, spread.mean)[0] for label, spread in spreads.items()}
    leader = max(rivals, key=lambda label: measure.better * spreads[label].mean, default="")
    contest = bool(measure.better) and len({shown[label] for label in rivals}) > 1
    for row in rows:
        if spread := spreads.get(row.label):
            exact = spread.seeds == 1 or (measure.unit != "percent" and not spread.std)
            mean, *std = number(measure, spread.mean, None if exact else spread.std)
            best = contest and row.label in rivals and shown[row.label] == shown[leader]
            cells[row.label] = Cell(mean, "".join(std), best)
        elif figure == "rounds_to_target" and any(e.curve(setting.curve) for e in row.entries):
            reached = sum(own[figure] is not None for own in row.figures)
            text = f"in {reached} of {len(row.entries)} seeds" if reached else "not reached"
            cells[row.label] = Cell(text)
    return cells


def _by_client(setting: Setting, score: str) -> list[Table]:
    """For a few natural clients, such as hospitals, who are the same in every run."""
    rosters = {tuple((c.name, c.test_size) for c in own.run.clients) for own in setting.entries}
    roster = next(iter(rosters))
    if (
        setting.usual("partition.name") != "natural"
        or len(rosters) > 1
        or len(roster) > MAX_CLIENTS
    ):
        return []
    measure = QUALITY[f"personalized_{score}"]

    def cell(row: Row, place: int) -> Cell:
        scores = [entry.score(entry.run.clients[place], score) for entry in row.entries]
        known = [own for own in scores if own is not None]
        if len(known) < len(scores):
            return Cell()
        spread = statistics.pstdev(known) if len(known) > 1 else None
        mean, *std = number(measure, statistics.fmean(known), spread)
        return Cell(mean, "".join(std))

    rows = [
        [Cell(name), Cell(f"{size:,}"), *(cell(row, place) for row in setting.rows)]
        for place, (name, size) in enumerate(roster)
    ]
    header = ["Client", "Test examples", *(row.label for row in setting.rows)]
    return [Table(f"Each client's {score}", "Few test examples give a rough figure.", header, rows)]


def _searches(setting: Setting) -> Table:
    rows = []
    for search in setting.searches:
        cells = _column(search.candidates, search.figure, setting)
        for row in search.candidates:
            cell, chosen = cells.get(row.label, Cell()), row is search.chosen
            sides = [search.method, row.label, "chosen" * chosen, str(len(row.entries))]
            rows.append([*map(Cell, sides), Cell(cell.text, cell.spread, chosen)])
    return Table(
        "Search",
        "Values are chosen on validation data. The other tables hold only the chosen runs.",
        ["Method", "Value", "", "Seeds", MEASURES[setting.searches[0].figure].title],
        rows,
        labels=3,
    )
