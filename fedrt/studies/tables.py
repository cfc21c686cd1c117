"""A comparison's tables, apart from any format."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fedrt.studies.comparison import average_ranks_in
from fedrt.studies.figures import COST, COUNTS, CURVES, MEASURES, QUALITY, TO_TARGET, Measure
from fedrt.studies.rows import Row, Setting
from fedrt.studies.runs import keeps_secret

# With more settings than this, the overview lists them downward.
MAX_ACROSS = 6
MAX_CLIENTS = 30
PREFIXES = ("", "k", "M", "G", "T", "P", "E")
UNITS = {"bytes": "B", "flops": "FLOP"}
APART = "†"


@dataclass(frozen=True)
class Cell:
    text: str = ""
    spread: str = ""
    best: bool = False
    remark: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]
    labels: int = 1
    """How many of the first columns hold text and not numbers."""


def overview(settings: Sequence[Setting], figure: str) -> Table:
    ranks = average_ranks_in(settings)
    columns = [_column(setting.rows, figure, setting) for setting in settings]
    for column, setting in zip(columns, settings, strict=True):
        for row in setting.rows:
            cell = column.get(row.label, Cell())
            failed = f"({len(row.failures)} failed)" if row.failures else ""
            column[row.label] = replace(cell, remark=f"{failed} {_mark(row)}".strip())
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
        f"setting; Local and Centralized are baselines and have none.{_tests(settings)}"
        + _departures([row for setting in settings for row in setting.rows]),
        header,
        [[Cell(side), *line] for side, line in zip(sides, lines, strict=True)],
    )


def details(setting: Setting, metric: str) -> list[Table]:
    classifies = metric.endswith("accuracy")
    figures = {k: v for k, v in QUALITY.items() if not (classifies and k.endswith("loss"))}
    failed = any(row.failures for row in setting.rows)
    places = Counter(row.rank for row in setting.rows)
    counts: dict[str, Callable[[Row], object]] = {
        "Seeds": lambda row: len(row.entries),
        **({"Failed": lambda row: len(row.failures)} if failed else {}),
        "Rank": lambda row: f"{'=' if places[row.rank] > 1 else ''}{row.rank}" if row.rank else "",
    }
    costs = {k: v for k, v in COST.items() if k != "server_flops" or _is_spent(k, setting)}
    tables = [
        _table(
            "Accuracy" if classifies else "Loss",
            f"Mean ± standard deviation over seeds{', in percent' * classifies}. Ranked by "
            f"{MEASURES[metric].title.lower()}; the seeds tell no two methods of one rank "
            f"apart.{' Failed seeds are in no mean.' if failed else ''}{_tests([setting])}",
            setting,
            figures | (COUNTS if _is_spent("clients_without_test", setting) else {}),
            counts,
        ),
        *_differences(setting, metric),
        _table(
            "Cost",
            "What the clients compute, receive and send, with any training of their own models "
            "after the last round. Seconds are this machine's, without tests and checkpoints.",
            setting,
            costs,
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
    if measure.unit in UNITS:
        power = min(int(math.log10(max(mean, 1))) // 3, len(PREFIXES) - 1)
        unit, scale = f" {PREFIXES[power]}{UNITS[measure.unit]}", 1000**power
    if measure.unit == "percent":
        decimals = 2
    elif scale == 1 and mean % 1 == 0 and not std:
        decimals = 0
    else:
        decimals = max(2 - math.floor(math.log10(abs(mean) / scale or 1)), 0)
    form = f",.{decimals}f" if abs(mean) < 1e9 * scale else ".3g"
    texts = [format(value / scale, form) for value in (mean, std) if value is not None]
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
            Cell(row.label, remark=_mark(row)),
            *(Cell(str(extra(row))) for extra in (extras or {}).values()),
            *(column.get(row.label, Cell()) for column in columns.values()),
        ]
        for row in setting.rows
        if extras or any(row.label in column for column in columns.values())
    ]
    note += _departures(setting.rows)
    return Table(title, note, ["Method", *(extras or {}), *columns], rows)


def _differences(setting: Setting, metric: str) -> list[Table]:
    measure, rows = MEASURES[metric], []

    def signed(value: float) -> str:
        return ("+" if value > 0 else "") + number(measure, value)[0]

    for row in setting.rows:
        if (gap := row.difference) and row is not setting.reference:
            ends = [signed(end) for end in (gap.low, gap.high) if end is not None]
            cells = map(Cell, [str(gap.pairs), signed(gap.mean), " to ".join(ends)])
            rows.append([Cell(row.label, remark=_mark(row)), *cells])
    if not (rows and setting.reference):
        return []
    title = f"{measure.title} against {setting.reference.label}"
    note = "The mean difference under equal seeds, with its paired 95% t interval."
    header = ["Method", "Pairs", "Difference", "95% interval"]
    return [Table(title, note + _departures(setting.rows), header, rows)]


def _is_spent(figure: str, setting: Setting) -> bool:
    return any(entry.figures[figure] for entry in setting.entries)


def _tests(settings: Sequence[Setting]) -> str:
    rules = {own.usual("partition.local_test") for own in settings} - {None}
    return f" Clients' test sets: {', '.join(sorted(map(str, rules)))}." if rules else ""


def _mark(row: Row) -> str:
    return APART if row.departures else ""


def _departures(rows: Sequence[Row]) -> str:
    found = {f"{row.label} has {', '.join(row.departures)}": 0 for row in rows if row.departures}
    return f" {APART} Another model or split: {'; '.join(found)}." if found else ""


def _column(rows: Sequence[Row], figure: str, setting: Setting) -> dict[str, Cell]:
    """By row. The best federated method is marked, where there is a contest."""
    measure, cells = MEASURES[figure], {}
    spreads = {row.label: spread for row in rows if (spread := row.spread(figure))}
    rivals = {r.label for r in rows if r.label in spreads and not (r.baseline or r.failures)}
    shown = {label: number(measure, spread.mean)[0] for label, spread in spreads.items()}
    leader = max(rivals, key=lambda label: measure.better * spreads[label].mean, default="")
    contest = bool(measure.better) and len({shown[label] for label in rivals}) > 1
    for row in rows:
        if spread := spreads.get(row.label):
            exact = spread.seeds == 1 or (measure.unit != "percent" and not spread.std)
            mean, *std = number(measure, spread.mean, None if exact else spread.std)
            best = contest and row.label in rivals and shown[row.label] == shown[leader]
            if figure == row.judged_by:
                best = row.rank == 1 and not row.failures and any((r.rank or 1) > 1 for r in rows)
            cells[row.label] = Cell(mean, "".join(std), best)
        elif figure in ("client_flops", "bytes") and row.figures:
            cells[row.label] = Cell("withheld" if keeps_secret(row.config) else "unknown")
        elif figure == "rounds_to_target" and any(e.curve(setting.curve) for e in row.entries):
            reached = sum(row.figures[own][figure] is not None for own in row.entries)
            text = f"in {reached} of {len(row.entries)} seeds" if reached else "not reached"
            cells[row.label] = Cell(text)
    return cells


def _by_client(setting: Setting, score: str) -> list[Table]:
    """For a few natural clients, such as hospitals, who are the same in every run."""
    rosters = {tuple((c.name, c.test_size) for c in own.run.clients) for own in setting.entries}
    roster = next(iter(rosters), ())
    if (
        setting.usual("partition.name") != "natural"
        or len(rosters) > 1
        or not roster
        or len(roster) > MAX_CLIENTS
    ):
        return []
    measure = QUALITY[f"personalized_{score}"]

    def cell(row: Row, place: int) -> Cell:
        scores = [entry.score(entry.run.clients[place], score) for entry in row.entries]
        known = [own for own in scores if own is not None]
        if not 0 < len(known) == len(scores):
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
