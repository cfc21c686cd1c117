"""Reads settings from presets, TOML files and `key=value` words, as layers of dotted keys."""

import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, unknown
from fedrt.base.toml import Layer, flatten, parse, read_toml

# They change how a run is carried out, and not what it learns.
# fmt: off
OPERATIONAL = (
    "workers", "device", "engine.graphs", "checkpoint", "faults", "metrics", "state", "profile",
    "quiet",
)
# fmt: on
PRESETS = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("fedrt.presets").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
}


def under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


class Word(str):
    """A value from the command line, whose type its option decides."""

    @property
    def value(self) -> Any:
        try:
            return parse(f"value = {self}")["value"]
        except ValueError:
            if self.startswith("[") and self.endswith("]"):
                return [Word(item.strip()).value for item in self[1:-1].split(",")]
            return str(self)


def parse_words(words: Iterable[str]) -> tuple[str | None, Layer]:
    """The preset or file, if one is named, and the settings."""
    source, layer = None, Layer()
    for word in words:
        key, equals, value = word.partition("=")
        if word.startswith("-"):
            example = word.lstrip("-") if equals else f"{word.lstrip('-')}=VALUE"
            raise InputError(f"Options have no dashes. Write {example.replace('-', '_')}.")
        if equals and not (word.endswith(".toml") and Path(word).is_file()):
            if not key or not value:
                raise InputError(f"'{word}' is incomplete. Write key=value, without spaces.")
            # Moved to the end, since the last one given wins.
            layer.pop(key, None)
            layer[key] = Word(value)
        elif source is None:
            source = word
        else:
            raise InputError(f"'{word}' is not key=value, and '{source}' is already the preset.")
    return source, layer


def read_source(source: str | Path) -> Layer:
    name = str(source)
    if name.lower() in PRESETS and not Path(name).is_file():
        return flatten(parse(PRESETS[name.lower()].read_text("utf-8")))
    if re.fullmatch(r"[\w#-]+", name) and not Path(name).exists():
        raise unknown("preset", name, PRESETS)
    return flatten(read_toml(Path(source).expanduser()))
