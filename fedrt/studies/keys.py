"""What a run's settings mean for a comparison."""

from typing import Any

from fedrt.base.toml import Layer
from fedrt.launcher.settings import OPERATIONAL, under

# fmt: off
# They change its speed, what it records on the way, and at most its rounding or its luck.
INCIDENTAL = (
    *OPERATIONAL, "engine", "transfer", "format_version", "eval.every", "eval.personal_every",
    "eval.convergence", "eval.batch_size", "privacy.seed",
)
# They state the problem. Where several would tell the same runs apart, the first does.
CONDITIONS = (
    "data.name", "data.path", "partition.name", "model.name", "data", "task", "partition",
    "clients", "local.epochs", "cohort", "rounds", "eval.newcomers", "loss", "model", "attack",
    # A deadline, over-selection and partial work are ways to solve it.
    "devices.name", "devices.availability", "devices.dropout", "devices.step_seconds",
    "devices.down_mbit_per_s", "devices.up_mbit_per_s", "devices.latency_seconds",
    "devices.charge",
)
# Fair comparisons let each method have its own.
METHODS_OWN = ("algorithm", "finetune", "local.lr", "eval.name", "personal_init", "stop")
# The first changes nothing that is learnt. Where the second does, the data's digest shows it.
IMMATERIAL = ("eval.metrics", "task.recode")
# One value of these is a list.
LISTS = ("eval.metrics", "local.betas", "data.positive")

BASELINES = ("local", "centralized")
_SPELLINGS = (
    "FedAvg", "FedProx", "FedNova", "SCAFFOLD", "FedDF", "MOON", "FedBN", "LG-FedAvg", "FedPer",
    "FedRep", "Per-FedAvg", "Ditto", "APFL", "pFedMe", "IFCA", "HypCluster", "CFL", "PACFL",
    "SubFedAvg", "MTL", "FedEM", "FedFomo", "FML", "FedMe", "Local", "Centralized", "FedAvgM",
    "FedAdam", "FedYogi", "FedAdagrad", "FedBuff", "FedAsync",
)
# fmt: on
_TITLES = {title.lower().replace("-", ""): title for title in _SPELLINGS}


def shapes_experiment(key: str) -> bool:
    """Whether it decides the model or who holds which rows. The head only names some layers."""
    sections = ("model", "data", "task", "partition", "clients", "loss", "eval.newcomers")
    return under(key, sections) and key != "model.head"


def is_tunable(key: str) -> bool:
    """Whether `select` chooses its value when it names a figure and no key."""
    sections = ("algorithm", "local", "finetune", "stop")
    return "." in key and under(key, sections) and key not in ("algorithm.name", *CONDITIONS)


def comparable(settings: Layer) -> Layer:
    """Without what tells no two runs apart. `auto` took the place of `cross_entropy`."""
    kept = {key: value for key, value in settings.items() if key not in IMMATERIAL}
    if kept.get("data.lazy") is False:
        # It is the default for most data, and for the rest the data's digest shows it.
        del kept["data.lazy"]
    return kept | ({"loss": "auto"} if kept.get("loss") == "cross_entropy" else {})


def method_title(name: str) -> str:
    """A built-in method as its paper spells it, and a user's by its class."""
    return _TITLES.get(name) or name.rpartition(":")[2]


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def assignment(key: str, value: Any) -> str:
    """A setting as it is typed."""
    return f"{key.removesuffix('.name')}={show(value)}"


def printable(text: str) -> str:
    """Without line breaks, escape codes and marks that turn the direction of writing."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
