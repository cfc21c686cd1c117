"""Turns a grid into the distinct runs that it asks for, without touching the data."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.base.references import spell
from fedrt.base.toml import Layer, flatten
from fedrt.launcher.api import as_layer
from fedrt.launcher.configure import CHOOSERS, configure, method_settings
from fedrt.launcher.settings import OPERATIONAL, read_source, under
from fedrt.results.versions import RENAMED, first_defaults
from fedrt.runtime.config import Config
from fedrt.studies.grid import MAX_RUNS, Grid
from fedrt.studies.keys import (
    assignment,
    comparable,
    method_title,
    printable,
    shapes_experiment,
    show,
)
from fedrt.studies.sharing import Need, agree, needs_among

TUNED = "+ft"


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    layers: list[Layer]
    config: Config
    settings: Layer
    """What tells one run from another: all that is not as format 1 had it by default."""
    choices: dict[str, str]
    """Its values of the keys that vary."""
    needs: list[Need]
    """Those of the sweep's methods that it takes on."""

    @property
    def label(self) -> str:
        return printable(" ".join(assignment(*choice) for choice in self.choices.items()))

    def digest(self, without: tuple[str, ...] = ()) -> str:
        kept = {key: value for key, value in self.settings.items() if not under(key, without)}
        # Stored runs are named in the words of format 1, unless a user's method has taken one.
        if kept.get("loss") == "auto":
            kept["loss"] = "cross_entropy"
        for former, key in RENAMED.items():
            if key in kept and former not in flatten(self.config.model_dump(mode="json")):
                kept[former] = kept.pop(key)
        return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Plan:
    points: list[Point]
    shared: list[Need]
    apart: list[str]
    """The keys of the experiment in which methods differ all the same."""


def plan(grid: Grid, folder: Path) -> Plan:
    """Seed by seed, so that a sweep that is cut short has compared every method."""
    axes = grid.axes
    if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"The grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    planner = _Planner(grid)
    order = sorted(axes, key=lambda key: (key != "seed", key == "algorithm"))
    products = itertools.product(*(axes[key] for key in order))
    drafts = [planner.draft(dict(zip(order, values, strict=True))) for values in products]
    needs = [need for draft in drafts for need in planner.needs(*draft)]
    shared = [] if grid.benchmark else agree(needs, folder)
    distinct: dict[str, Point] = {}
    for draft in drafts:
        point = planner.point(*draft, shared)
        twin = distinct.setdefault(point.digest(), point)
        if twin.choices.get("eval.metrics") != point.choices.get("eval.metrics"):
            raise InputError(
                "eval.metrics is no axis, since one run is scored by all of them. "
                "Give it one list, as in eval.metrics=[auc,f1]."
            )
    points = _without_untuned(list(distinct.values()))
    apart = {need.key for need in needs if grid.benchmark} | _differing(points)
    return Plan(points, shared, sorted(apart))


def _telling_apart(settings: Layer, varying: set[str]) -> Layer:
    """Without the settings that only spell out what holds anyway, or change nothing learnt."""
    kept = comparable(settings)
    kept |= {k: settings[k] for k in ("task.recode", "data.lazy") if k in varying & settings.keys()}
    if any(under(key, ("stop", "keep")) for key in kept):
        # Here the metrics do change it, since the first of them picks the round.
        kept["stop.metric"] = kept.get("stop.metric") or settings.get("eval.metrics") or "loss"
    usual = {"task.name": "auto", "stop.metric": "loss"}
    # A section's name is listed once any of its options is set, and the metrics must not do that.
    if [key for key in kept if under(key, ("eval",))] == ["eval.name"]:
        usual["eval.name"] = "current"
    return {key: value for key, value in kept.items() if (key, value) not in usual.items()}


def _without_untuned(points: list[Point]) -> list[Point]:
    # A run with fine-tuning is also scored before it, and so stands for the run without.
    tuned = {p.digest(("finetune",)) for p in points if p.config.finetune.epochs}
    return [p for p in points if p.config.finetune.epochs or p.digest(("finetune",)) not in tuned]


def _differing(points: list[Point]) -> set[str]:
    """The keys of the experiment whose values are not the same ones for every method."""
    methods = defaultdict(list)
    for point in points:
        methods[point.settings["algorithm.name"]].append(point.settings)

    def values(key: str) -> set[frozenset[str]]:
        return {frozenset(show(own.get(key)) for own in runs) for runs in methods.values()}

    keys = {key for point in points for key in point.settings}
    return {key for key in keys if shapes_experiment(key) and len(values(key)) > 1}


class _Planner:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.read = grid, functools.cache(read_source)
        self.filed, self.given = (
            [_expand(key, value) for key, values in axes.items() for value in values]
            for axes in (grid.filed, grid.given)
        )
        _refuse_lookalikes(grid)
        self.varying = {"algorithm", "seed"}
        for key, values in grid.axes.items():
            if len(values) > 1:
                self.varying.update(*(_expand(key, value) for value in values))

    def draft(self, values: dict[str, Any]) -> tuple[Layer, Layer]:
        """One run's settings from the file, and from words or Python."""
        filed, given = Layer(), Layer()
        for key in self.grid.axes:
            (given if key in self.grid.given else filed).update(_expand(key, values[key]))
        filed = {key: value for key, value in filed.items() if key not in given}
        typed = filed | given
        filed, given = (self._applicable(layer, typed) for layer in (filed, given))
        if (methods := _names("algorithm", self.filed)) and (
            _base(typed.get("algorithm")) not in methods
        ):
            # Another method's option of the same name means something else.
            filed = {key: value for key, value in filed.items() if not key.startswith("algorithm.")}
        return filed, given

    def needs(self, filed: Layer, given: Layer) -> list[Need]:
        preset, *own = self._layers(filed, given)
        typed = filed | given
        with _hinting(filed):
            settings = method_settings(preset, own[0] | own[1])
        method = method_title(_text(_base(typed.get("algorithm", "the method"))))
        return needs_among(settings, str(typed.get("preset", "")).lower(), method)

    def point(self, filed: Layer, given: Layer, shared: list[Need]) -> Point:
        typed = filed | given
        preset, *own = self._layers(filed, given)
        name = str(typed.get("preset", "")).lower()
        needs = [
            need
            for need in shared
            if need.preset == name and need.key.removesuffix(".name") not in typed
        ]
        choices = {k: _text(v) for k, v in typed.items() if k in self.varying}
        with _hinting(filed):
            return self._configured(
                typed, [preset, {n.key: n.value for n in needs}, *own], choices, needs
            )

    def _layers(self, filed: Layer, given: Layer) -> list[Layer]:
        """The preset's, and then these as `configure` takes them."""
        typed = filed | given
        layers = [self.read(str(typed["preset"])) if "preset" in typed else {}]
        for layer in (filed, given):
            layers.append({k: v for k, v in layer.items() if k != "preset"})
            if "algorithm" in layer:
                layers[-1]["algorithm"] = _base(layer["algorithm"])
        return layers

    def _configured(
        self, typed: Layer, layers: list[Layer], choices: dict[str, str], needs: list[Need]
    ) -> Point:
        config = configure(layers)
        name = typed.get("algorithm")
        if isinstance(name, str) and name.lower().endswith(TUNED):
            # As many epochs as FedAvg trains for. A preset may give Centralized shorter rounds.
            usual = configure([_for_fedavg(layer) for layer in layers]).local.epochs
            layers.append({"finetune.epochs": typed.get("finetune.epochs", usual)})
            config = configure(layers)
        settings = {
            key: value
            for key, value in flatten(config.model_dump(mode="json", exclude_defaults=True)).items()
            if key in self.varying or not under(key, OPERATIONAL)
        }
        # A stored run's name must mean the same after a default has changed.
        whole = flatten(config.model_dump(mode="json"))
        for key, former in first_defaults(whole).items():
            settings[key] = whole[key]
            if whole[key] == former:
                del settings[key]
        settings = _telling_apart(settings, self.varying)
        method = choices.pop("algorithm", None) or _text(config.algorithm.name)
        choices = {"algorithm": method} | {k: v for k, v in choices.items() if k != "seed"}
        return Point(layers, config, settings, choices | {"seed": str(config.seed)}, needs)

    def _applicable(self, layer: Layer, typed: Layer) -> Layer:
        """Drops an option that this point's part lacks and another part of the sweep has."""

        def lapses(key: str) -> bool:
            part, _, option = key.partition(".")
            if part == "methods" and "algorithm" in typed:
                owner = option.partition(".")[0]
                CHOOSERS["algorithm"](owner)
                return bool(owner != _base(typed["algorithm"]))
            if part not in CHOOSERS or not option or part not in typed:
                return False
            others = _names(part, self.filed + self.given)
            return not _has(part, _base(typed[part]), option) and any(
                _has(part, other, option) for other in others
            )

        return {key: value for key, value in layer.items() if not lapses(key)}


@contextlib.contextmanager
def _hinting(filed: Layer) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        lists = [k for k, v in filed.items() if isinstance(v, list) and k in str(error)]
        hint = " Values to sweep go under [grid]." if lists else ""
        raise InputError(f"{error}{hint}") from None


def _expand(key: str, value: Any) -> Layer:
    """One value of an axis as settings. A case, a table or a method from Python holds several."""
    layer = value if key == "cases" and isinstance(value, dict) else as_layer({key: value})
    return {k.removesuffix(".name") if k.count(".") == 1 else k: v for k, v in layer.items()}


def _for_fedavg(layer: Layer) -> Layer:
    return {key: value for key, value in layer.items() if not under(key, ("algorithm",))}


def _names(part: str, layers: list[Layer]) -> list[Any]:
    return [_base(layer[part]) for layer in layers if part in layer]


def _base(name: Any) -> Any:
    """A part's name without `+ft`."""
    if not isinstance(name, str):
        return name
    name = name[: -len(TUNED)] if name.lower().endswith(TUNED) else str(name)
    return name.strip().lower() if name.strip().isidentifier() else name


def _has(part: str, name: Any, option: str) -> bool:
    fields = {field.lower() for field in CHOOSERS[part](name).model_fields}
    return option.partition(".")[0].lower() in fields


def _text(value: Any) -> str:
    plain = value is None or isinstance(value, str | int | float | list | tuple)
    text = str(value) if plain or hasattr(value, "__fspath__") else spell(value)
    return text.rpartition(":")[2] if ".py:" in text or text.startswith("<python>:") else text


def _refuse_lookalikes(grid: Grid) -> None:
    """A saved configuration knows an object from Python by its name alone."""
    for key in (*CHOOSERS, "loss"):
        objects = {id(own): own for own in _objects(key, grid.axes.get(key, []))}
        if len({spell(own) for own in objects.values()}) < len(objects):
            raise InputError(
                f"Two values of {key} have the same name in Python, so their runs could not be "
                "told apart. Pass functions or classes with different names."
            )


def _objects(key: str, values: list[Any]) -> Iterator[Any]:
    for value in values:
        if not isinstance(own := _expand(key, value).get(key, ""), str):
            yield own
