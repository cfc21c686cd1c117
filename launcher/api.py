"""fedrt from Python."""

import importlib
from pathlib import Path
from typing import Any

from fedrt.base.options import Part
from fedrt.base.streams import seeded
from fedrt.base.toml import Layer, flatten
from fedrt.launcher import torchrun
from fedrt.launcher.configure import PARTS, SECTIONS
from fedrt.launcher.result import Result
from fedrt.launcher.settings import read_source
from fedrt.launcher.start import OnRound, saved_layers, start
from fedrt.results.folder import RunFolder

# Importing it draws from the caller's `random`, and scikit-learn imports it during a run.
with seeded("imports"):
    importlib.import_module("rich.style")


def run(
    source: str | Path | None = None, /, *, on_round: OnRound | None = None, **settings: Any
) -> Result:
    """Trains, as `fedrt run` does.

    `source` is a preset or a TOML file. A setting is `rounds=10`, `local={"lr": 0.1}` or
    `**{"local.lr": 0.1}`. `algorithm`, `model`, `data`, `task`, `loss` and `eval.metrics` also
    take Python objects.
    `on_round` is called with each round's record, in this process (under torchrun, on rank 0).
    If it requires a second argument, that offers `model()` and `stop()`.
    """
    with torchrun.together():
        layers = [read_source(source) if source else {}, as_layer(settings)]
    return Result(start(layers, on_round), objects_in(layers[1]))


def resume(
    folder: str | Path, /, *, force: bool = False, on_round: OnRound | None = None, **settings: Any
) -> Result:
    """Goes on from a run's last checkpoint. Objects that came from Python are passed again."""
    objects = load(folder, **settings).changes
    start(saved_layers(Path(folder), objects), on_round, RunFolder(Path(folder)), force)
    return Result(Path(folder), objects)


def load(folder: str | Path, /, **settings: Any) -> Result:
    """Opens a run folder. To rebuild models, objects that came from Python are passed again."""
    layer = as_layer(settings)
    changes = objects_in(layer)
    saved_layers(Path(folder), {})
    own = tuple(f"{part}." for part in changes if isinstance(settings.get(part), Part))
    rest = {key: value for key, value in layer.items() if key.removesuffix(".name") not in changes}
    return Result(Path(folder), changes | {k: v for k, v in rest.items() if not k.startswith(own)})


def as_layer(settings: dict[str, Any]) -> Layer:
    layer = Layer()
    for key, value in settings.items():
        if key in ("algorithm", "task") and isinstance(value, Part):
            options = {name: getattr(value, name) for name in value.model_fields_set - {"name"}}
            layer |= {key: type(value)} | {f"{key}.{k}": v for k, v in options.items()}
        elif key in SECTIONS and isinstance(value, dict) and "x_train" not in value:
            layer |= {f"{key}.{option}": own for option, own in value.items()}
        elif isinstance(value, dict) and key not in SECTIONS and "." not in key:
            layer |= flatten(value, f"{key}.")
        else:
            layer[key] = value
    return layer


def objects_in(layer: Layer) -> Layer:
    named = {key.removesuffix(".name"): value for key, value in layer.items()}
    keys = (*PARTS, "loss", "eval.metrics")
    return {key: own for key, own in named.items() if key in keys and not isinstance(own, str)}
