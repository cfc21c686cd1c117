"""Reads settings from presets, TOML files and `key=value` words, as layers of dotted keys."""

import codecs
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, unknown

Layer = dict[str, Any]

# They change how a run is carried out, and not what it learns.
OPERATIONAL = ("workers", "device", "checkpoint", "faults", "metrics", "state", "profile", "quiet")
LARGEST_FILE = 2**20
DEEPEST = 8
PASTED = {
    "\xa0": "It has a non-breaking space, as text from a web page may. Type a plain one.",
    "```": "Delete the lines with ```.",
}
USUAL_FAULTS = (
    'Text needs straight quotes, as in algorithm = "fedavg", and decimals a point. '
    "A part with options is a table."
)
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
            return _parse(f"value = {self}")["value"]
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
        return flatten(_parse(PRESETS[name.lower()].read_text("utf-8")))
    if re.fullmatch(r"[\w#-]+", name) and not Path(name).exists():
        raise unknown("preset", name, PRESETS)
    return flatten(read_toml(Path(source).expanduser()))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Name a preset or a TOML file."
        ) from error
    if len(data) > LARGEST_FILE:
        raise InputError(
            f"{path} is past {LARGEST_FILE:,} bytes, so it is no configuration. "
            f"If it is data, write data.path={path}."
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        # What older Windows editors save.
        text = data.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text)
    if not text.strip():
        raise InputError(f"{path} is empty. Put settings in it, or leave it out for the defaults.")
    # Between double quotes, "data\new.csv" would silently hold a line break.
    if escaped := re.search(r'(?m)^[^#\'"\n]*"(?:[^"\\\n]|\\[\\"])*\\[^\\"u].*', text):
        line = text.count("\n", 0, escaped.start()) + 1
        raise InputError(
            f"{path}, line {line}: a backslash between double quotes starts an escape. "
            "Put a Windows path between single quotes, or use forward slashes."
        )
    try:
        # With a last line break, an error there has a line number too.
        return _parse(f"{text}\n")
    except ValueError as error:
        hint = next((hint for mark, hint in PASTED.items() if mark in text), USUAL_FAULTS)
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from error


def flatten(table: Mapping[str, Any], prefix: str = "") -> Layer:
    if prefix.count(".") > DEEPEST:
        raise InputError(f"The key {prefix[:60]}... is nested more than {DEEPEST} deep.")
    layer = Layer()
    for key, value in table.items():
        if isinstance(value, dict):
            layer |= flatten(value, f"{prefix}{key}.")
        else:
            layer[f"{prefix}{key}"] = value
    return layer


def _parse(text: str) -> dict[str, Any]:
    # The parser's time is quadratic in a key's depth, and it recurses into brackets.
    if re.search(rf"(?m)^[ \t\[]*(?:[^.=#\n]*\.){{{8 * DEEPEST}}}", text):
        raise ValueError("a key is nested too deep")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its brackets are nested too deep") from None
