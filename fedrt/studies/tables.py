"""A comparison's tables, apart from any format."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fedrt.studies.comparison import average_ranks_in
from fedrt.studies.criteria import MODELS
from fedrt.studies.figures import COST, COUNTS, TO_TARGET, Measure
from fedrt.studies.rows import Row, Setting
from fedrt.studies.runs import RECORDED, keeps_secret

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


def overview(settings: Sequence[Setting]) -> Table:
    ranks, ranking = average_ranks_in(settings), settings[0].ranking
    columns = [_column(setting.rows, ranking.figure, setting) for setting in settings]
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
        f"{ranking.measure.title} in each setting",
        "Mean ± standard deviation over seeds. A method has an average rank if it ran in every "
        f"setting; Local and Centralized are baselines and have none.{_tests(settings)}"
        + _departures([row for setting in settings for row in setting.rows]),
        header,
        [[Cell(side), *line] for side, line in zip(sides, lines, strict=True)],
    )


def details(setting: Setting) -> list[Table]:
    ranking, (followed, *others) = setting.ranking, setting.metrics
    figures = [f"{kind}_{followed}" for kind in MODELS]
    figures += ["fairness_std", "worst_tenth", f"newcomer_{followed}"]
    figures += [f"{kind}_{name}" for name in others for kind in (*MODELS, "newcomer")]
    figures = [ranking.figure] * (ranking.figure not in figures) + [*figures, "epsilon"]
    alone = not others and ranking.name == followed
    percents = [name for name in setting.metrics if ranking.measures[f"global_{name}"].sign]
    units = f", {'' if alone else ' and '.join(percents) + ' '}in percent" * bool(percents)
    order = ", lowest first" * (ranking.measure.better < 0)
    fairness = f" Fairness and the worst tenth are those of {followed}." * (not alone)
    failed = any(row.failures for row in setting.rows)
    places = Counter(row.rank for row in setting.rows)
    counts: dict[str, Callable[[Row], object]] = {
        "Seeds": lambda row: len(row.entries),
        **({"Failed": lambda row: len(row.failures)} if failed else {}),
        "Rank": lambda row: f"{'=' if places[row.rank] > 1 else ''}{row.rank}" if row.rank else "",
    }
    costs = [key for key in COST if key != "server_flops" or _is_spent(key, setting)]
    tables = [
        _table(
            followed.capitalize() if alone else "Scores",
            f"Mean ± standard deviation over seeds{units}. Ranked by {ranking.measure.phrase}"
            f"{order}; the seeds tell no two methods of one rank apart.{fairness}"
            f"{' Failed seeds are in no mean.' if failed else ''}{_tests([setting])}",
            setting,
            [*figures, *(key for key in COUNTS if _is_spent(key, setting))],
            counts,
        ),
        *_differences(setting),
        _table(
            "Cost",
            "What the clients compute, receive and send, with any training of their own models "
            "after the last round. Seconds are this machine's, without tests and checkpoints.",
            setting,
            costs,
        ),
    ]
    if setting.target is not None:
        measure = curve_measure(setting, setting.curve)
        title = f"Cost to reach {setting.target:g}{measure.sign} {measure.phrase}"
        side = "above" if measure.better > 0 else "below"
        note = f"Up to the first tested round at or {side} the target."
        if setting.curve.startswith("global") and ranking.kind == "personalized":
            note += " To follow personal models instead, run with eval.personal_every=1."
        tables.append(_table(title, note, setting, TO_TARGET))
    return tables + _by_client(setting) + _searches(setting)


def curve_measure(setting: Setting, figure: str) -> Measure:
    measure = setting.ranking.measures[figure]
    when = " after local training" * figure.startswith("validation")
    return replace(measure, title=measure.title + when)


def number(measure: Measure, mean: float, std: float | None = None) -> list[str]:
    """A mean and, if given, its spread: with the same decimals, and the unit at the end."""
    unit, scale = "", 1
    if measure.unit in UNITS:
        power = min(int(math.log10(max(mean, 1))) // 3, len(PREFIXES) - 1)
        unit, scale = f" {PREFIXES[power]}{UNITS[measure.unit]}", 1000**power
    if measure.unit == "percent":
        decimals = 2
    elif measure.unit == "score":
        decimals = max(3 - math.floor(math.log10(max(abs(mean), std or 0) or 1)), 0)
    elif scale == 1 and mean % 1 == 0 and not std:
        decimals = 0
    else:
        decimals = max(2 - math.floor(math.log10(abs(mean) / scale or 1)), 0)
    form = f",.{decimals}f" if abs(mean) < 1e9 * scale and decimals < 10 else ".3g"
    texts = [format(value / scale, form) for value in (mean, std) if value is not None]
    return [*texts[:-1], texts[-1] + unit]


def _table(
    title: str,
    note: str,
    setting: Setting,
    figures: Iterable[str],
    extras: Mapping[str, Callable[[Row], object]] | None = None,
) -> Table:
    measures = setting.ranking.measures
    columns = {measures[key].title: _column(setting.rows, key, setting) for key in figures}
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


def _differences(setting: Setting) -> list[Table]:
    measure, rows = setting.ranking.measure, []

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
    note += " Lower is better." * (measure.better < 0)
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
    measure, cells = setting.ranking.measures[figure], {}
    spreads = {row.label: spread for row in rows if (spread := row.spread(figure))}
    rivals = {r.label for r in rows if r.label in spreads and not (r.baseline or r.failures)}
    shown = {label: number(measure, spread.mean)[0] for label, spread in spreads.items()}
    leader = max(rivals, key=lambda label: measure.better * spreads[label].mean, default="")
    contest = bool(measure.better) and len({shown[label] for label in rivals}) > 1
    for row in rows:
        if spread := spreads.get(row.label):
            exact = spread.seeds == 1 or not (measure.unit in ("percent", "score") or spread.std)
            mean, *std = number(measure, spread.mean, None if exact else spread.std)
            best = contest and row.label in rivals and shown[row.label] == shown[leader]
            if row.judged_by and figure == row.judged_by.figure:
                best = row.rank == 1 and not row.failures and any((r.rank or 1) > 1 for r in rows)
            cells[row.label] = Cell(mean, "".join(std), best)
        elif gaps := [gap for entry in row.entries if (gap := entry.lacks(figure))]:
            cells[row.label] = Cell(gaps[0])
        elif figure in ("client_flops", "bytes") and row.figures:
            cells[row.label] = Cell("withheld" if keeps_secret(row.config) else "unknown")
        elif figure == "rounds_to_target" and any(e.curve(setting.curve) for e in row.entries):
            reached = sum(row.figures[own][figure] is not None for own in row.entries)
            text = f"in {reached} of {len(row.entries)} seeds" if reached else "not reached"
            cells[row.label] = Cell(text)
    return cells


def _by_client(setting: Setting) -> list[Table]:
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
    score = setting.ranking.metric
    measure = setting.ranking.measures[f"personalized_{score}"]

    def cell(row: Row, place: int) -> Cell:
        scores = [entry.score(entry.run.clients[place], score) for entry in row.entries]
        known = [own for own in scores if own is not None]
        if not 0 < len(known) == len(scores):
            scored = all(score in entry.summary.scored for entry in row.entries)
            return Cell("undefined" if scores and scored and roster[place][1] else "")
        spread = statistics.pstdev(known) if len(known) > 1 else None
        mean, *std = number(measure, statistics.fmean(known), spread)
        return Cell(mean, "".join(std))

    rows = [
        [Cell(name), Cell(f"{size:,}"), *(cell(row, place) for row in setting.rows)]
        for place, (name, size) in enumerate(roster)
    ]
    header = ["Client", "Test examples", *(row.label for row in setting.rows)]
    return [Table(f"Each client's {score}", "Few test examples give a rough figure.", header, rows)]


def _searches(setting: Setting) -> list[Table]:
    """One for each figure that has chosen."""
    tables: dict[str, Table] = {}
    for search in setting.searches:
        basis = "a recorded figure" if search.figure.startswith(RECORDED) else "validation data"
        note = f"Values are chosen on {basis}. The other tables hold only the chosen runs."
        header = ["Method", "Value", "", "Seeds", search.measure.title]
        table = tables.setdefault(search.figure, Table("Search", note, header, [], labels=3))
        cells = _column(search.candidates, search.figure, setting)
        for row in search.candidates:
            cell, chosen = cells.get(row.label, Cell()), row is search.chosen
            sides = [search.method, row.label, "chosen" * chosen, str(len(row.entries))]
            table.rows.append([*map(Cell, sides), Cell(cell.text, cell.spread, chosen)])
    return list(tables.values())
