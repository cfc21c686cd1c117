"""Says which approach a setting rewards: from the paper's tables, or by trying them."""

import math
import shlex
import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from fedrt.base.errors import InputError
from fedrt.base.toml import Layer
from fedrt.data.catalog import SETS
from fedrt.launcher.settings import read_source
from fedrt.studies.criteria import Criteria
from fedrt.studies.failures import DIVERGED
from fedrt.studies.grid import Axes
from fedrt.studies.recipe import Advice, Approach, Situation, level_of, look_up
from fedrt.studies.rows import Row
from fedrt.studies.tables import number

SEEDS = 3
VALIDATION_SHARE = 0.2


def advise(
    source: str | Path | None = None, /, *, measure: bool = False, **settings: Any
) -> Advice:
    """Takes what `fedrt.run` takes. `measure` trains FedAvg, FedAvg+FT and Local to find out."""
    from fedrt.launcher.api import as_layer

    return (from_runs if measure else from_tables)(source, as_layer(settings))


class _Plain(BaseModel, extra="forbid", allow_inf_nan=False):
    """The keys that the tables go by, with a run's defaults."""

    data: str = "digits"
    partition: str = "iid"
    alpha: float = Field(0.5, alias="partition.alpha", gt=0)
    held: int = Field(2, alias="partition.classes", ge=1)
    local_test: Literal["matched", "by_class", "whole"] = Field(
        "matched", alias="partition.local_test"
    )
    epochs: int = Field(2, alias="local.epochs", ge=0)
    clients: int = Field(10, ge=1)
    cohort: int | None = Field(None, ge=1)
    sample_rate: float = Field(1.0, gt=0, le=1)


def from_tables(source: str | Path | None, layer: Layer) -> Advice:
    preset = read_source(source) if source else {}
    return look_up(plain_situation(source, preset, layer) or full_situation([preset, layer]))


def plain_situation(source: str | Path | None, preset: Layer, layer: Layer) -> Situation | None:
    """The quick way, without torch, for a built-in dataset and settings that are plainly right."""
    if source and Path(source).is_file():
        return None
    keys = {field.alias or name for name, field in _Plain.model_fields.items()}
    settings = {k: v for key, v in preset.items() if (k := key.removesuffix(".name")) in keys}
    if rivals := layer.keys() & {"cohort", "sample_rate"}:
        settings = {k: v for k, v in settings.items() if k not in ("cohort", "sample_rate")}
    try:
        plain = _Plain.model_validate(settings | layer)
    except ValidationError:
        return None
    classes = SETS[plain.data].classes if plain.data in SETS else None
    options = {"iid": "", "dirichlet": "partition.alpha", "label_skew": "partition.classes"}
    if not (
        classes
        and len(rivals) < 2
        and plain.partition in options
        and ("partition" in settings | layer or plain.data == "digits")
        and {key for key in layer if key.startswith("partition.")}
        <= {options[plain.partition], "partition.local_test"}
        and plain.held < classes
        and (plain.cohort or 0) <= plain.clients
    ):
        return None
    level = level_of(plain.partition, plain.alpha, plain.held, classes)
    cohort = plain.cohort or max(math.floor(plain.sample_rate * plain.clients + 1e-9), 1)
    rate = cohort / plain.clients
    chosen = plain.partition != "iid" or "local_test" in plain.model_fields_set
    rule = plain.local_test if chosen else "whole"
    return Situation(plain.data, plain.partition, level, plain.epochs, plain.clients, rate, rule)


def full_situation(layers: list[Layer]) -> Situation:
    """The data is read only where the answer depends on it, to spare a download."""
    from fedrt.launcher.configure import configure
    from fedrt.launcher.prepare import load_job

    try:
        config = configure(layers, partition="natural")
    except InputError:
        config = configure(layers)
    name = config.data.model_dump()["name"]
    classes, clients = SETS[name].classes if name in SETS else None, config.clients or 10
    named = any(key.lower() in ("partition", "partition.name") for own in layers for key in own)
    if not named or name not in SETS:
        job = load_job(layers)
        config, classes, clients = job.config, job.dataset.classes, job.partition.clients
    options = config.partition.model_dump()
    if (config.cohort or 0) > clients:
        raise InputError(f"cohort={config.cohort} is more than the {clients:,} clients. Lower it.")
    if classes and options.get("classes", 0) >= classes:
        raise InputError(f"partition.classes must be below the data's {classes} classes. Lower it.")
    level = level_of(options["name"], options.get("alpha"), options.get("classes"), classes or 0)
    cohort = config.cohort or max(math.floor((config.sample_rate or 1) * clients + 1e-9), 1)
    data = "your own data" if name not in SETS else name
    epochs, rate = config.local.epochs, cohort / clients
    return Situation(data, options["name"], level, epochs, clients, rate, options["local_test"])


def from_runs(source: str | Path | None, layer: Layer) -> Advice:
    from fedrt.launcher.prepare import load_job
    from fedrt.studies.running import Sweep

    layer = dict(layer)
    out, quiet = layer.pop("out", Path("runs", "advise")), layer.get("quiet", False)
    if any(key.lower().startswith("algorithm") for key in layer):
        raise InputError("advise runs FedAvg, FedAvg+FT and Local. Leave out algorithm.")
    config = load_job([read_source(source) if source else {}, layer]).config
    axes: Axes = {key: [value] for key, value in layer.items() if key != "quiet"}
    axes |= {
        "algorithm": ["fedavg+ft", "local"],
        "seed": list(range(config.seed, config.seed + SEEDS)),
        "partition.validation": [config.partition.validation or VALIDATION_SHARE],
    }
    if config.partition.local_test in ("by_class", "whole") and config.partition.name != "iid":
        axes["eval.validation"] = ["as_test"]
    sweep = Sweep.of(None, ({"preset": [str(source)]} if source else {}) | axes, out)
    failures = sweep.run(quiet=bool(quiet) and config.quiet)
    if failures:
        raise InputError(f"There is no answer, since a run failed: {next(iter(failures.values()))}")
    (setting,) = sweep.report().comparison.settings
    for row in setting.rows:
        if blown := [own for own in row.failures.values() if own.startswith(DIVERGED)]:
            raise InputError(f"There is no answer, since {row.label} {blown[0]}. Lower local.lr.")
    return verdict({row.label: Row(row.label, row.attempts) for row in setting.rows}, sweep.out)


def verdict(rows: dict[str, Row], folder: Path) -> Advice:
    """It goes by validation data, so the test data stays fit for judging what is then chosen."""
    entries = [entry for row in rows.values() for entry in row.entries]
    measures = Criteria(entries).selecting(entries)
    figure = next((f for f in measures if all(row.spread(f) for row in rows.values())), None)
    if figure is None:
        raise InputError("The clients have no validation data. Raise partition.validation.")
    measure, scores, lines = measures[figure], {}, []
    for label in ("FedAvg", "FedAvg+FT", "Local"):
        scores[label] = [measure.better * own for own in rows[label].by_seed(figure).values()]
        spread = rows[label].spread(figure)
        assert spread
        lines.append(f"  {label:<10} {' ± '.join(number(measure, *spread[:2]))}")

    def better(*labels: str) -> str:
        return max(labels, key=lambda label: statistics.fmean(scores[label]))

    def contest(first: str, second: str) -> tuple[str | None, str]:
        gaps = [own - other for own, other in zip(scores[first], scores[second], strict=True)]
        if min(gaps) <= 0 <= max(gaps):
            return None, f"Between {first} and {second}, the seeds disagree or tie."
        ahead, behind = (first, second) if gaps[0] > 0 else (second, first)
        margin = number(measure, abs(statistics.fmean(gaps)))[0]
        return ahead, f"{ahead} is ahead of {behind} under every seed, by {margin} on average."

    leader, finding = contest("FedAvg", better("FedAvg+FT", "Local"))
    approach: Approach | None = None
    if leader:
        approach = "global" if leader == "FedAvg" else "personalized"
    federated = better("FedAvg", "FedAvg+FT")
    winner, against_local = contest(federated, "Local")
    answers = {federated: "Yes", "Local": "No", None: "Unclear"}
    reasons = (
        f"{measure.title}, as the mean over clients, with its spread over {SEEDS} seeds:",
        *lines,
        finding,
        f"Does federating beat training alone? {answers[winner]}: {against_local}",
        f"For test scores, and each client's: fedrt report {shlex.quote(str(folder))}",
    )
    return Advice(approach, reasons)
