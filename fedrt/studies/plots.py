"""A comparison's plots."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from fedrt.studies.comparison import Comparison
from fedrt.studies.figures import CLOCKS, Measure
from fedrt.studies.formats import MARK
from fedrt.studies.keys import printable
from fedrt.studies.rows import Row, Setting
from fedrt.studies.tables import curve_measure

WIDTH = 10.0
# Okabe and Ito's colours, which readers with any colour vision tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
DASHES = ("-", "--", ":", "-.")
MARKERS = ("o", "s", "^", "D")
PHASES = {
    "compute": "#0072B2",
    "transfer": "#E69F00",
    "wait": "#CC79A7",
    "aggregate": "#009E73",
    "evaluate": "#9AA3AD",
    "checkpoint": "#D3D8DE",
}
MAX_POINTS, MAX_DOTS, MAX_ROWS = 500, 300, 40
# Costs that span more than this factor get a logarithmic axis.
WIDE_SPAN = 20
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "fedrt",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#6B7280",
    "axes.axisbelow": True,
    "grid.color": "#E5E7EB",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    figure: Figure

    def svg(self) -> bytes:
        file = io.BytesIO()
        with _styled():
            self.figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()


class Plotter:
    """A method keeps its colour from plot to plot."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.labels = sorted({row.label for own in comparison.settings for row in own.rows})

    def overviews(self, detailed: int) -> list[Plot]:
        """One for each figure that ranks. `detailed` is how many settings have their own plots."""
        settings = self.comparison.settings
        note = "Bars span one standard deviation over seeds."
        if len(settings) > detailed:
            note += (
                f" This plot holds up to {MAX_ROWS} settings, and the first {detailed} have plots "
                "of their own. To plot another, report on its runs alone."
            )
        return [
            Plot(
                "All settings",
                note,
                self._overview([s for s in settings if s.ranking.figure == own]),
            )
            for own in dict.fromkeys(setting.ranking.figure for setting in settings)
        ]

    def _overview(self, settings: list[Setting]) -> Figure:
        ranking = settings[0].ranking
        with _styled():
            figure = Figure((WIDTH, 1.4 + 0.34 * len(settings[:MAX_ROWS]) + len(self.labels) / 16))
            axes = figure.subplots()
            for place, setting in enumerate(settings[:MAX_ROWS]):
                for row in setting.rows:
                    if spread := row.spread(ranking.figure):
                        shift = 0.6 * (
                            (self.labels.index(row.label) + 0.5) / len(self.labels) - 0.5
                        )
                        style = self._style(row.label, linestyle="", linewidth=1)
                        axes.errorbar(spread.mean, place + shift, xerr=spread.std, **style)
                if place % 2 == 0:
                    axes.axhspan(place - 0.5, place + 0.5, color="#F3F4F6", zorder=0)
            _name_rows(axes, [setting.label for setting in settings[:MAX_ROWS]])
            axes.set_xlabel(_with_unit(ranking.measure))
            self._legend(figure, self.labels, linestyle="")
        return figure

    def setting(self, setting: Setting) -> list[Plot]:
        ranking = setting.ranking
        curves = [f"{kind}_{ranking.metric}" for kind in ("global", "personalized", "validation")]
        with _styled():
            plots = [self._curves(setting, own) for own in dict.fromkeys([*curves, ranking.figure])]
            plots += [_time(setting), self._clients(setting), _partition(setting)]
        return [plot for plot in plots if plot]

    def _curves(self, setting: Setting, kind: str) -> Plot | None:
        tested = {
            row.label: sorted(set.intersection(*(set(entry.curve(kind)) for entry in row.entries)))
            for row in setting.rows[:MAX_ROWS]
            if row.entries
        }

        def knows(row: Row, clock: str) -> bool:
            return all(entry.spent(clock, 0, kind) is not None for entry in row.entries)

        rows = [row for row in setting.rows if tested.get(row.label)]
        if not rows:
            return None
        clocks = [c for c in CLOCKS if any(knows(row, c) for row in rows)]
        figure = Figure((WIDTH, 3.1 + len(rows) / 20))
        panels = figure.subplots(1, len(clocks), sharey=True, squeeze=False)[0]
        for axes, clock in zip(panels, clocks, strict=True):
            ends = []
            for row in rows:
                if knows(row, clock):
                    ends.append(self._line(axes, row, kind, clock, tested[row.label]))
            if clock != "rounds" and ends and 0 < WIDE_SPAN * min(ends) < max(ends):
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            else:
                axes.set_xlim(left=0)
                ticks = MaxNLocator(13 // len(clocks), integer=clock in ("rounds", "bytes"))
                axes.xaxis.set_major_locator(ticks)
            unit = {"bytes": "B", "flops": ""}.get(CLOCKS[clock].unit)
            axes.xaxis.set_major_formatter("{x:,g}" if unit is None else EngFormatter(unit))
            if kind == setting.curve and setting.target is not None:
                axes.axhline(setting.target, color="#6B7280", linewidth=0.8, linestyle=(0, (1, 3)))
            axes.set_xlabel(CLOCKS[clock].title + (" (FLOP)" if unit == "" else ""))
            axes.grid()
        panels[0].set_ylabel(_with_unit(setting.ranking.measures[kind]))
        self._legend(figure, [row.label for row in rows], marker="")
        note = "Lines are means over seeds, and bands span one standard deviation."
        if any(len({len(entry.run.rounds) for entry in row.entries}) > 1 for row in rows):
            note += " A line ends where its shortest run does."
        aim = " The grey horizontal line is the target." * (kind == setting.curve)
        return Plot(curve_measure(setting, kind).title, note + aim, figure)

    def _line(self, axes: Axes, row: Row, kind: str, clock: str, indices: list[int]) -> float:
        """Returns where the line ends."""
        indices = indices[:: -math.ceil(len(indices) / MAX_POINTS)][::-1]
        curves = [entry.curve(kind) for entry in row.entries]
        values = np.array([[curve[index] for index in indices] for curve in curves])
        costs = [[entry.spent(clock, index, kind) for index in indices] for entry in row.entries]
        spent = np.array(costs, float).mean(axis=0)
        mean, std = values.mean(axis=0), values.std(axis=0)
        style = self._style(row.label, marker="") if len(indices) > 1 else self._style(row.label)
        axes.plot(spent, mean, **style)
        axes.fill_between(spent, mean - std, mean + std, color=style["color"], alpha=0.13, lw=0)
        return float(spent[-1])

    def _clients(self, setting: Setting) -> Plot | None:
        name = setting.ranking.metric
        scores = {
            row.label: np.sort(own)
            for row in setting.rows[:MAX_ROWS]
            if (own := [value for entry in row.entries for value in entry.scores(name)])
        }
        if not scores:
            return None
        figure = Figure((WIDTH, 0.9 + 0.32 * len(scores)))
        axes, jitter = figure.subplots(), np.random.default_rng(0)
        for place, (label, values) in enumerate(scores.items()):
            dots = values[np.linspace(0, len(values) - 1, min(len(values), MAX_DOTS)).astype(int)]
            heights = place + jitter.uniform(-0.22, 0.22, len(dots))
            axes.plot(dots, heights, ".", color=self._style(label)["color"], alpha=0.6, mew=0, ms=7)
            low, median, high = np.percentile(values, [25, 50, 75])
            axes.barh(
                place, high - low, 0.6, low, fill=False, edgecolor="#111827", lw=0.8, zorder=3
            )
            axes.vlines(median, place - 0.3, place + 0.3, "#111827", lw=1.8, zorder=3)
        axes.use_sticky_edges = False
        _name_rows(axes, list(scores))
        axes.set_xlabel(_with_unit(self.comparison.criteria.metrics[name].of("a client's")))
        note = "A dot is one client under one seed. Boxes mark the quartiles and the median."
        return Plot(f"Per-client {name}", note, figure)

    def _style(self, label: str, **changes: Any) -> dict[str, Any]:
        # Neighbours differ in dashes too, so that curves that coincide both show.
        index = self.labels.index(label)
        return {
            "color": COLOURS[index % len(COLOURS)],
            "linestyle": DASHES[index % len(DASHES)],
            "marker": MARKERS[index % len(MARKERS)],
            "markersize": 4.5,
            "linewidth": 1.5,
        } | changes

    def _legend(self, figure: Figure, labels: Sequence[str], **style: str) -> None:
        handles = [Line2D([], [], **self._style(label, **style)) for label in labels[:MAX_ROWS]]
        names = [_short(label) for label in labels[:MAX_ROWS]]
        columns = max(110 // (max(map(len, names)) + 7), 1)
        figure.legend(handles, names, loc="outside upper center", ncols=columns)


def to_pdf(plots: Sequence[Plot]) -> bytes:
    """A page a plot."""
    file = io.BytesIO()
    with _styled(), PdfPages(file, metadata={"Creator": MARK, "CreationDate": None}) as pages:
        for plot in plots:
            pages.savefig(plot.figure)
    return file.getvalue()


def _time(setting: Setting) -> Plot | None:
    timed = (row for row in setting.rows if row.entries and all(e.timed for e in row.entries))
    if not (rows := [row for row in timed if not row.entries[0].tuned][:MAX_ROWS]):
        return None
    figure = Figure((WIDTH, 1.2 + 0.3 * len(rows)))
    axes, left = figure.subplots(), np.zeros(len(rows))
    for phase, colour in PHASES.items():
        seconds = [
            np.mean(
                [own.seconds.get(phase, 0) for entry in row.entries for own in entry.run.rounds]
            )
            for row in rows
        ]
        axes.barh(range(len(rows)), seconds, 0.62, left, color=colour, label=phase)
        left = left + seconds
    _name_rows(axes, [row.label for row in rows])
    axes.set_xlabel("Seconds a round")
    axes.set_xlim(0, 1.03 * left.max(initial=0) or 1)
    figure.legend(loc="outside upper center", ncols=len(PHASES))
    note = "As the coordinator sees it. Transfer includes the moving of clients' stored state."
    return Plot("Where a round's time goes", note, figure)


def _partition(setting: Setting) -> Plot | None:
    entry = (setting.entries or setting.rows[0].attempts)[0]
    counted = [client for client in entry.run.clients if client.class_counts]
    clients = counted or entry.run.clients[:MAX_POINTS]
    if not clients or len({len(client.class_counts or ()) for client in clients}) > 1:
        return None
    figure = Figure((WIDTH, 3.4 if counted else 2))
    panels = figure.subplots(2, sharex=True, height_ratios=(1, 3)) if counted else [figure.gca()]
    sizes = [client.train_size for client in clients]
    panels[0].stairs(sizes, np.arange(len(clients) + 1) - 0.5, fill=True, color="#9AA3AD")
    panels[0].set_ylabel("Examples")
    if counted:
        counts = np.array([client.class_counts for client in clients]).T
        image = panels[1].imshow(
            np.ma.masked_equal(counts, 0),
            cmap=matplotlib.colormaps["YlGnBu"].with_extremes(bad="white"),
            norm=PowerNorm(0.5, vmin=0, vmax=max(counts.max(), 1)),
            aspect="auto",
            interpolation="none",
        )
        figure.colorbar(image, ax=panels[1], label="Examples (white: none)", pad=0.01)
        panels[1].set_ylabel("Class")
        panels[1].yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ticks = range(0, len(clients), math.ceil(len(clients) / 20))
    panels[-1].set_xticks(ticks, [str(clients[tick].client) for tick in ticks])
    panels[-1].set_xlabel("Client")
    shown = f" {len(clients):,} clients are shown." * (len(clients) < entry.config["clients"])
    return Plot("The partition", f"Training examples under seed {entry.seed}.{shown}", figure)


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # A browser draws an SVG's text, with fonts for scripts that matplotlib's lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _name_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), [_short(label, 70) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _short(label: str, width: int = 50) -> str:
    """Both ends are kept, as labels often differ only in the last."""
    text = printable(label)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def _with_unit(measure: Measure) -> str:
    return f"{measure.title} ({measure.sign})" if measure.sign else measure.title
