"""Writes docs/reproduction.md from whatever results there are."""

import statistics
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedrt.studies.formats import markdown_table
from fedrt.studies.recipe import THRESHOLDS
from fedrt.studies.tables import Cell, Table

from . import claims
from .claims import FAIRNESS, GLOBAL, NEWCOMERS, PAPER, PERSONAL, TUNED
from .results import Results, pooled
from .studies import FEDBENCH

# A difference of more points than this needs an explanation.
TOLERANCE = 3
DEPARTURES = tomllib.loads(Path(__file__).with_name("departures.toml").read_text())
FEDZOO_TABLES = [
    ("Table V, global accuracy", "main", GLOBAL, ("gfl1", "gfl2")),
    ("Table IVa, personalized accuracy", "main", PERSONAL, ("pfl1", "pfl2")),
    ("Table IVb, fairness", "main", FAIRNESS, ("pfl1", "pfl2")),
    ("Table VI, newcomers", "newcomers", NEWCOMERS, ("pfl1", "pfl2")),
]
FEDBENCH_TABLES = [
    ("Table 3, accuracy", "main", PERSONAL, FEDBENCH),
    ("Table 5, by number of clients", "clients", PERSONAL, claims.PAIR),
    ("Table 6, by share of the data", "data_ratio", PERSONAL, claims.PAIR),
    ("Table 7, by alpha", "alpha", PERSONAL, claims.PAIR),
]
INTRODUCTION = """\
# Reproduction

fedrt's results beside those of two benchmarks. The published figures are their authors' work:

- **FedZoo-Bench:** Morafah, Wang and Lin, *A Practical Recipe for Federated Learning Under
  Statistical Heterogeneity Experimental Design*.
- **FedBench:** Matsuda, Sasaki, Xiao and Onizuka, *An Empirical Study of Personalized Federated
  Learning*.

```
python benchmarks/reproduce.py --list                 # the studies, and their sizes
python benchmarks/reproduce.py --data FOLDER          # runs them in turn, or goes on with them
python benchmarks/reproduce.py --data FOLDER gfl1_code algorithm=scaffold
python benchmarks/reproduce.py --document             # writes this page from benchmarks/results/
```

Figures are in percent, as the mean ± the standard deviation over seeds. Partitions, initial models
and cohorts come from other random streams than the papers', so only means can be compared. Methods
follow their own papers. "As its code" gives the result with the options that mimic the benchmark's
code where that departs from them; a figure without a spread is from one seed.

**FedZoo-Bench's settings are near the edge of stability.** Now and then one client's SGD blows up.
If its weights reach NaN, the run stops. If they stay finite, they can kill the global model. Either
run is shown as diverged and is in no mean, and none was replaced.
In the two blow-ups that we replayed, a plain PyTorch loop also blew up from the same
weights. The published spreads show no such runs, and we do not know why."""


def render(studies: Sequence[dict[str, Any]]) -> str:
    results = pooled(studies)
    blocks = [INTRODUCTION, "## Claims", *_claims(results), "## FedZoo-Bench"]
    blocks += [block for table in FEDZOO_TABLES for block in _beside(results, *table)]
    blocks += [*_thresholds(results), *_sample_rates(results), *_one_round(results), "## FedBench"]
    blocks += [block for table in FEDBENCH_TABLES for block in _beside(results, *table)]
    blocks += [*_costs(results), "## What was run", *_provenance(studies)]
    return "\n\n".join(blocks) + "\n"


def _claims(results: Results) -> Iterator[str]:
    verdicts = claims.judge(results)
    counts = Counter(verdict.status for verdict in verdicts)
    tally = (f"{counts[own]} {own}" for own in (claims.HELD, claims.NOT_HELD, claims.NOT_RUN))
    yield (
        f"Of the {len(verdicts)} claims: {', '.join(tally)}. Claims 1 to 11 are FedZoo-Bench's, "
        "and the rest FedBench's.\nA claim is held when all of its parts are, and not held "
        "when any "
        "part that was run is not.\nOnly claims 15 and 16 go by runs that were cut down."
    )
    rows = [
        [str(number), own.claim, own.status, DEPARTURES["claims"].get(str(number), "")]
        for number, own in enumerate(verdicts, 1)
    ]
    yield _table(["", "Claim", "Result", "Note"], rows, labels=4)
    parts = [
        [str(number), *part]
        for number, verdict in enumerate(verdicts, 1)
        if any(status != claims.NOT_RUN for _, status, _ in verdict.parts)
        for part in verdict.parts
    ]
    if parts:
        yield _table(["Claim", "Part, as it is read here", "Result", "Found"], parts, labels=4)


def _beside(
    results: Results, title: str, table: str, figure: str, presets: Sequence[str]
) -> Iterator[str]:
    yield f"### {title}"
    absent = []
    for preset in presets:
        own = results.where(table=table, preset=preset)
        if not own.values(figure):
            absent.append(f"`{preset}`")
            continue
        scale = "full" if own.where(scale="full").values(figure) else "cut"
        cut = ", **cut down**, and so not to be compared with the paper" * (scale == "cut")
        yield f"`{preset}`{cut}:"
        yield _rows(own.where(scale=scale), PAPER.where(table=table, preset=preset), figure, scale)
    if absent:
        yield f"Not run: {', '.join(absent)}."


def _rows(ours: Results, paper: Results, figure: str, scale: str) -> str:
    printed = {(r["method"], r["level"]): r for r in paper.records if figure in r}
    # The paper leaves some fairness cells blank. Ours are shown for every method of its table.
    keys = dict.fromkeys([*printed, *((r["method"], r["level"]) for r in paper.records)])
    columns: dict[str, list[str]] = {}
    for method, level in keys:
        own, theirs = ours.where(method=method, level=level), printed.get((method, level))
        defined, mimicked = (own.where(variant=variant) for variant in ("definition", "code"))
        values, mimic = defined.values(figure), mimicked.values(figure)
        if not (values or theirs):
            continue
        cells = {
            "Method": method,
            "Level": "" if level is None else f"{level:g}",
            "Published": f"{theirs[figure]:.2f} ± {theirs['std']:.2f}" if theirs else "",
            "Ours": _outcome(defined, figure) or "not run",
            "Seeds": str(len(defined.records) or ""),
            "Difference": "",
            "As its code": _outcome(mimicked, figure),
            "Note": "",
        }
        if defined.records and theirs and scale == "full":
            if values:
                cells["Difference"] = f"{statistics.fmean(values) - theirs[figure]:+.2f}"
            cells["Note"] = _note(theirs, figure, values, mimic)
        for name, cell in cells.items():
            columns.setdefault(name, []).append(cell)
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    return _table(list(filled), list(zip(*filled.values(), strict=True)), labels=len(filled))


def _note(row: dict[str, Any], figure: str, ours: list[float], mimic: list[float]) -> str:
    def is_near(values: list[float]) -> bool:
        return bool(values) and abs(statistics.fmean(values) - row[figure]) <= TOLERANCE

    def known(kind: str) -> str | None:
        places = f"{row['table']}.{row['preset']}.", f"{row['table']}.", f"{row['preset']}.", ""
        names = [place + row["method"] for place in places]
        found = (DEPARTURES[kind].get(name) for name in names if row["preset"] not in FEDBENCH)
        return next(filter(None, found), None)

    if row["preset"] == "fb_sent140":
        return "No target: the published model mixes the tweets of a batch."
    if reason := known("no_target"):
        return f"No target: {reason}."
    if is_near(ours):
        return ""
    reason = known("differs")
    differs = f" The benchmark's code differs: {reason}." if reason else ""
    if is_near(mimic):
        return f"Within {TOLERANCE} points as its code.{differs}"
    finding = known("found")
    return f"{finding}." if finding else f"Unexplained.{differs}"


def _thresholds(results: Results) -> Iterator[str]:
    yield "### Table I, which approach a setting rewards"
    own, methods = results.where(table="thresholds", scale="full"), ("FedAvg", TUNED, "Local")
    if not own.records:
        yield "Not run."
        return
    yield (
        "FedAvg's global accuracy against the others' personalized accuracy. The paper gives only "
        "thresholds and\nplots, so the levels were chosen around the values that its text names."
    )
    rows = []
    cases = {(r["partition"], r["epochs"], r.get("level")) for r in own.records}
    for partition, epochs, level in sorted(cases, key=lambda c: (c[0] == "iid", *c[:2], c[2] or 0)):
        # The iid runs are in both studies.
        case = own.where(partition=partition, epochs=epochs, level=level)
        case = case.where(study=case.distinct("study")[0])
        values = [case.where(method=m).values(claims.study_figure(m)) for m in methods]
        cells = [_outcome(case.where(method=m), claims.study_figure(m)) for m in methods]
        found = ""
        if values[0] and values[1]:
            ahead = statistics.fmean(values[1]) > statistics.fmean(values[0])
            found = "personalized" if ahead else "global"
        expected = "global"
        if level is not None:
            gap = level / (10 if partition == "label_skew" else 1) - THRESHOLDS[partition][epochs]
            expected = "threshold" if gap == 0 else "personalized" if gap < 0 else "global"
        sides = [partition, "" if level is None else f"{level:g}", str(epochs), expected, found]
        rows.append([*sides, *cells])
    yield _table(["Partition", "Level", "E", "Published", "Ours", *methods], rows, labels=5)


def _sample_rates(results: Results) -> Iterator[str]:
    yield "### The sample rate"
    own = results.where(table="sample_rate", scale="full")
    rates = sorted(own.distinct("sample_rate"))
    rows = []
    for partition, epochs, method in sorted(
        {(r["partition"], r["epochs"], r["method"]) for r in own.records}
    ):
        case, figure = own.where(partition=partition, epochs=epochs), claims.study_figure(method)
        cells = (_outcome(case.where(method=method, sample_rate=r), figure) for r in rates)
        rows.append([partition, str(epochs), method, *cells])
    header = ["Partition", "E", "Method", *(f"C={rate:g}" for rate in rates)]
    yield _table(header, rows, labels=3) if rows else "Not run."


def _costs(results: Results) -> Iterator[str]:
    yield "### Table 4, traffic, and the time of a round"
    if results.where(table="cost").records:
        yield (
            "Parameters that one client receives and sends in a round: the measured payload bytes "
            "over 4.\nSeconds are those of the last round of a **cut-down** run, so only their "
            "order means anything."
        )
    absent = []
    for preset in FEDBENCH:
        own = results.where(table="cost", preset=preset)
        if not own.records:
            absent.append(f"`{preset}`")
            continue
        rows = []
        for printed in PAPER.where(table="cost", preset=preset).records:
            method, published = printed["method"], printed["traffic_params"]
            cells = ["not run", "", ""]
            if own.where(method=method).values("traffic_params"):
                sent, seconds = (own.mean(f, method=method) for f in ("traffic_params", "seconds"))
                cells = [f"{sent:,.0f}", f"{sent - published:+,.0f}", f"{seconds:.2f}"]
            rows.append([method, f"{published:,.0f}", *cells])
        random = ", on **random data** of the same shape" * ("random" in own.distinct("scale"))
        model = " Its corrected model has 221,472 parameters, and the published one 80,672."
        yield f"`{preset}`{random}.{model * (preset == 'fb_sent140')}"
        yield _table(["Method", "Published", "Ours", "Difference", "Seconds"], rows)
    if absent:
        yield f"Not run: {', '.join(absent)}."


def _one_round(results: Results) -> Iterator[str]:
    own = results.where(table="one_round")
    if not own.records:
        return
    yield "### One round of the CIFAR-100 presets"
    yield (
        "**Cut down** to show that every method runs on ResNet-9, with no accuracy. Traffic is in "
        "parameters that\none client receives and sends."
    )
    rows = [
        [r["preset"], r["method"], "diverged" if "diverged" in r else f"{r['traffic_params']:,.0f}"]
        for r in own.records
        if not r["method"].endswith("+FT")
    ]
    yield _table(["Preset", "Method", "Traffic"], rows, labels=2)


def _provenance(studies: Sequence[dict[str, Any]]) -> Iterator[str]:
    if not studies:
        yield "Nothing yet."
        return
    scales = {"full": "full", "cut": "cut down", "random": "cut down, random data"}
    rows = [
        [
            own["study"],
            scales[own["scale"]],
            own["data"],
            " ".join(own["changes"]),
            f"{len({record['run'] for record in own['records']})} of {own['planned']}",
        ]
        for own in studies
    ]
    yield _table(["Study", "Size", "Data", "Changes to its sweep", "Runs"], rows, labels=4)
    failures = [[own["study"], *item] for own in studies for item in own["failures"].items()]
    if failures:
        yield _table(["Study", "Failed run", "Cause"], failures, labels=3)
    if machines := sorted({machine for own in studies for machine in own["machines"]}):
        yield f"Measured on: {'; '.join(machines)}."


def _outcome(runs: Results, figure: str) -> str:
    if runs.always_diverged:
        return "diverged"
    values, diverged = runs.values(figure), len(runs.values("diverged"))
    mean = f"{statistics.fmean(values):.2f}" if values else ""
    spread = f" ± {statistics.pstdev(values):.2f}" if len(values) > 1 else ""
    return mean + spread + f" ({diverged} diverged)" * bool(diverged)


def _table(header: list[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    return markdown_table(Table("", "", header, [list(map(Cell, row)) for row in rows], labels))
