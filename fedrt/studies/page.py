"""The report as one HTML page that needs no other file, no script and no network."""

import base64
from collections.abc import Sequence
from importlib import resources

import jinja2

import fedrt
from fedrt.studies.comparison import Comparison
from fedrt.studies.formats import MARK, Section
from fedrt.studies.keys import counted, printable
from fedrt.studies.plots import Plot


def to_html(
    comparison: Comparison,
    sections: Sequence[Section],
    plots: Sequence[Sequence[Plot]],
    warnings: Sequence[str],
) -> str:
    """`plots` has each section's."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["address"] = _address
    entries = [entry for setting in comparison.settings for entry in setting.entries]
    machines = {_machine(entry.summary.hardware) for entry in entries}
    rankings = dict.fromkeys(own.ranking.measure.phrase for own in comparison.settings)
    facts = [
        counted(len({entry.run for entry in entries}), "run"),
        counted(len({entry.method for entry in entries}), "method"),
        counted(len(comparison.settings), "setting"),
        f"ranked by {' or '.join(rankings)}",
    ]
    template = resources.files("fedrt.studies").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        mark=MARK,
        version=fedrt.__version__,
        datasets=", ".join(sorted({str(own.usual("data.name")) for own in comparison.settings})),
        facts=facts,
        machines=sorted(filter(None, machines)),
        warnings=warnings,
        sections=list(zip(sections, plots, strict=True)),
    )


def _address(plot: Plot) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(plot.svg()).decode()}"


def _machine(hardware: dict[str, object]) -> str:
    cores = f"{hardware['cores']} cores" if hardware.get("cores") else None
    return ", ".join(str(own) for own in (hardware.get("cpu"), cores, hardware.get("gpus")) if own)
