"""`fedrt list`: the parts and their options, read from the code that declares them."""

import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic.fields import FieldInfo

from fedrt import data, models, partitions, simulation, tasks
from fedrt.base.errors import unknown
from fedrt.base.options import Options, Part
from fedrt.launcher import methods
from fedrt.launcher.configure import SECTIONS
from fedrt.launcher.settings import PRESETS
from fedrt.runtime.config import Config


def print_listing(topics: Sequence[str]) -> None:
    for topic in topics or [topic for topic in TOPICS if topic != "options"]:
        topic = {"algorithms": "methods", "datasets": "data"}.get(topic, topic)
        if topic not in TOPICS:
            raise unknown("topic", topic, TOPICS)
        print(f"{topic}:", *(f"  {line}" for line in TOPICS[topic]()), "", sep="\n")


def _methods() -> Iterator[str]:
    for name in methods.names():
        kind = methods.choose(name)
        yield f"{name}: {_first_paragraph(kind.__doc__)}"
        yield f"    {_first_paragraph(sys.modules[kind.__module__].__doc__)}"
        yield from _options(kind, "    algorithm.", Part)


def _parts(
    key: str, names: Mapping[str, str], choose: Callable[[str], type[Part]]
) -> Iterator[str]:
    for name, description in names.items():
        yield f"{name}: {description}"
        yield from _options(choose(name), f"    {key}.", SECTIONS[key])


def _simulation() -> Iterator[str]:
    for key, kinds in simulation.KINDS.items():
        names = {name: _first_paragraph(kind.__doc__) for name, kind in kinds.items()}
        for line in _parts(key, names, kinds.__getitem__):
            yield line if line.startswith(" ") else f"{key}={line}"


def _presets() -> Iterator[str]:
    for name, file in PRESETS.items():
        yield f"{name}: {file.read_text('utf-8').splitlines()[0].lstrip('# ')}"


def _all_options() -> Iterator[str]:
    for key, field in Config.model_fields.items():
        if key not in SECTIONS:
            yield _line(key, field)
            continue
        if name := SECTIONS[key].model_fields.get("name"):
            yield _line(key, name, field.description)
        yield from _options(SECTIONS[key], f"{key}.", Part)


def _options(kind: type[Options], prefix: str, base: type[Options]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        if name not in base.model_fields:
            # A subclass that only changes a default keeps the help.
            inherited = (getattr(own, "model_fields", {}).get(name) for own in kind.__mro__)
            help = next((own.description for own in inherited if own and own.description), None)
            yield _line(prefix + name, field, help)


def _line(key: str, field: FieldInfo, help: str | None = None) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    shown = "" if default is None else "=" + json.dumps(default, default=str).strip('"')
    literal = typing.get_origin(field.annotation) is typing.Literal
    choices = " | ".join(map(str, typing.get_args(field.annotation))) if literal else ""
    return "  ".join(
        filter(
            None,
            [key + shown, choices and f"({choices})", _first_paragraph(help or field.description)],
        )
    )


def _first_paragraph(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())


TOPICS: dict[str, Callable[[], Iterator[str]]] = {
    "methods": _methods,
    "data": lambda: _parts("data", data.NAMES, data.choose),
    "models": lambda: _parts("model", models.NAMES, models.choose),
    "tasks": lambda: _parts("task", tasks.NAMES, tasks.choose),
    "partitions": lambda: _parts("partition", partitions.NAMES, partitions.choose),
    "simulation": _simulation,
    "presets": _presets,
    "options": _all_options,
}
