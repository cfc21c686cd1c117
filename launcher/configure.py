"""Merges layers of settings into a checked `Config`. Later layers win."""

import difflib
import functools
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from fedrt import data, models, partitions, simulation, tasks
from fedrt.algorithms.centralized import Centralized
from fedrt.base.errors import InputError, unknown
from fedrt.base.options import Options, Part
from fedrt.base.references import is_reference, spell
from fedrt.base.toml import Layer
from fedrt.launcher import methods
from fedrt.launcher.settings import Word
from fedrt.results.versions import FORMAT_VERSION, migrate_settings, renamed
from fedrt.runtime.config import Config

T = TypeVar("T", bound=Options)

# The parts whose name decides which options there are.
CHOOSERS: dict[str, Callable[[Any], type[Part]]] = {
    "algorithm": methods.choose,
    "data": data.choose,
    "model": models.choose,
    "task": tasks.choose,
    "partition": partitions.choose,
    **{key: functools.partial(simulation.choose, key) for key in simulation.KINDS},
}
SECTIONS: dict[str, type[Options]] = {
    key: field.annotation
    for key, field in Config.model_fields.items()
    if inspect.isclass(field.annotation) and issubclass(field.annotation, Options)
}
PARTS = [key for key, section in SECTIONS.items() if issubclass(section, Part)]
# Of two rival keys, the last one given wins. A budget may stand beside the noise that it limits.
RIVALS = {"cohort": "sample_rate", "privacy.epsilon": "privacy.noise_multiplier"}
RIVALS |= {second: first for first, second in RIVALS.items()}
PER_METHOD = "methods."


def configure(layers: Sequence[Layer], model: str = "mlp", partition: str = "iid") -> Config:
    """A layer's `methods.NAME.key` settings apply, just after it, when that method is chosen."""
    chosen = _merge(_canonical(layer) for layer in layers)
    method = chosen.get("algorithm.name", "fedavg")
    algorithm = methods.choose(method)
    canonical = functools.partial(_canonical, centralized=_has_former_patience(algorithm))
    expanded = [canonical(algorithm.defaults)]
    for layer in layers:
        expanded += [migrate_settings(canonical(layer)), canonical(_for_method(layer, method))]
    source = "file" if "data.path" in chosen else "digits"
    names = {"algorithm": "fedavg", "data": source, "model": model, "partition": partition}
    names |= {"task": "auto"} | {key: next(iter(kinds)) for key, kinds in simulation.KINDS.items()}
    settings = {f"{part}.name": name for part, name in names.items()} | _merge(expanded)
    if isinstance(version := settings.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"This configuration has format {version}. Upgrade fedrt to read it.")

    values = {key: value for key, value in settings.items() if "." not in key}
    for key, kind in SECTIONS.items():
        options = {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{key}.")}
        kind = CHOOSERS[key](options["name"]) if key in CHOOSERS else kind
        values[key] = build_options(kind, options, f"{key}.")
    return build_options(Config, values, "")


def method_settings(preset: Layer, typed: Layer) -> Layer:
    """What the chosen method gets by its defaults or the preset, where the user has not spoken."""
    general, own = _canonical(preset), _canonical(typed)
    method = (general | own).get("algorithm.name", "fedavg")
    defaults = _canonical(methods.choose(method).defaults)
    found = {key: value for key, value in defaults.items() if key not in general}
    found |= _canonical(_for_method(preset, method))
    own |= _canonical(_for_method(typed, method))
    return {key: value for key, value in found.items() if key not in own}


def _has_former_patience(algorithm: type[Part]) -> bool:
    """Centralized does, and a subclass that declares none of its own."""
    return issubclass(algorithm, Centralized) and bool(algorithm.model_fields["patience"].exclude)


def _for_method(layer: Layer, method: Any) -> Layer:
    own = Layer()
    for key, value in layer.items():
        if key.lower().startswith(PER_METHOD):
            # A file's name has a point of its own, before the colon.
            table = re.fullmatch(r"((?:.*:)?[^.]+)\.(.+)", key[len(PER_METHOD) :])
            if not table:
                raise InputError(f"'{key}' is incomplete. Write methods.NAME.KEY.")
            name = table[1] if is_reference(table[1]) else table[1].lower()
            if not is_reference(name) and name not in methods.BUILT_IN:
                methods.choose(name)
            if name == method:
                own[table[2]] = value
    return own


def _canonical(layer: Mapping[str, Any], centralized: bool = False) -> Layer:
    """Every key as `setting` or `section.option`, and built-in names in lower case."""
    result = Layer()
    for key, value in layer.items():
        section, dot, option = key.strip().partition(".")
        section = section.lower()
        if key.lower().startswith(PER_METHOD):
            continue
        if section not in Config.model_fields or bool(dot) > (section in SECTIONS):
            raise _unknown_key(key)
        if section in SECTIONS and not dot:
            if section not in PARTS:
                example = next(iter(SECTIONS[section].model_fields))
                raise InputError(f"'{section}' takes options, such as {section}.{example}=VALUE.")
            dot, option = ".", "name"
        key = f"{section}{dot}{'name' if option.lower() == 'name' else option}"
        key = renamed(key, centralized)
        if key.endswith(".name") or key == "loss":
            if isinstance(value, int | float | list):
                hint = " For natural clients, give examples as (input, label, client)."
                hint *= section == "data" and isinstance(value, list)
                raise InputError(f"{section} takes a name, not {reprlib.repr(value)}.{hint}")
            if isinstance(value, str):
                is_path = is_reference(value) or simulation.devices.is_file(value)
                value = str(value) if is_path else value.strip().lower()
        result[key] = value
    return result


def _merge(layers: Iterable[Layer]) -> Layer:
    settings = Layer()
    for layer in layers:
        for part, choose in CHOOSERS.items():
            if (name := layer.get(f"{part}.name")) is not None:
                # A preset's options for another part lapse, unless the new part has them too.
                kept = {f"{part}.{option}" for option in choose(name).model_fields}
                if part == "algorithm" and name != settings.get("algorithm.name", name):
                    kept.clear()
                settings = {
                    k: v for k, v in settings.items() if k in kept or k.split(".")[0] != part
                }
        for key, value in layer.items():
            if key in RIVALS and str(value).lower() != "none":
                is_limit = key.startswith("privacy.") and RIVALS[key] in layer
                if not is_limit:
                    settings.pop(RIVALS[key], None)
            settings[key] = value
    return settings


def build_options(kind: type[T], options: Mapping[str, Any], prefix: str) -> T:
    fields = {name.lower(): name for name in kind.model_fields} | {n: n for n in kind.model_fields}
    given: dict[str, Any] = {}
    for option, value in options.items():
        top, *nested = option.split(".")
        field = fields.get(top) or fields.get(top.lower())
        if field is None or (nested and not isinstance(given.get(field, {}), dict)):
            owner = f" for {prefix[:-1]}={spell(options['name'])}" if "name" in options else ""
            kinds = simulation.KINDS.get(prefix[:-1], {})
            if others := [name for name, other in kinds.items() if top in other.model_fields]:
                raise InputError(f"{prefix}{top} needs {prefix[:-1]}={' or '.join(others)}.")
            valid = [prefix + name for name in kind.model_fields]
            raise unknown(f"key{owner}", prefix + option, valid)
        for key in reversed(nested):
            value = {key: value}
        given[field] = given.get(field, {}) | value if nested else value
    # Each value is tried as what it looks like, and then in its other readings.
    readings = {key: [own] if key == "name" else _readings(own) for key, own in given.items()}
    complaints: dict[str, str] = {}
    while True:
        try:
            return kind.model_validate({field: own[0] for field, own in readings.items()})
        except ValidationError as error:
            problem = error.errors()[0]
        field = str(problem["loc"][0]) if problem["loc"] else ""
        complaint = complaints.setdefault(field, problem["msg"].removeprefix("Value error, "))
        if field not in readings:
            raise InputError(f"{prefix}{field}".rstrip(".") + f": {complaint}.")
        if len(readings[field]) == 1:
            key = prefix[:-1] if field == "name" else prefix + field
            choices = problem.get("ctx", {}).get("expected", "").split("'")[1::2]
            if choices:
                raise unknown(key, str(given[field]), choices)
            raise InputError(f"{key}={given[field]} is impossible. {complaint}.")
        del readings[field][0]


def _readings(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return [value]
    readings = [value.value] if isinstance(value, Word) else []
    if value.lower() == "none":
        readings.insert(0, None)
    readings += [str(value), value.lower()]
    return readings + [Word(f"[{value}]").value] * isinstance(value, Word)


def _unknown_key(key: str) -> InputError:
    """A bare option, such as `lr`, is most likely one of a section's."""
    dotted = [f"{name}.{option}" for name, kind in SECTIONS.items() for option in kind.model_fields]
    valid = [*Config.model_fields, *(key for key in dotted if not key.endswith(".name"))]
    nearest = [own for own in valid if own.endswith(f".{key.lower()}")]
    nearest = nearest or difflib.get_close_matches(key.lower(), valid, n=1, cutoff=0.6)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown key '{key}'.{guess} `fedrt list options` shows them all.")
