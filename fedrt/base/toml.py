"""Reads TOML as people save it, and turns its tables into dotted keys."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.base.text import encoding_of

Layer = dict[str, Any]
"""Settings by their dotted keys."""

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
    text = re.sub(r"\r\n?", "\n", data.decode(encoding_of(data)))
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
        return parse(f"{text}\n")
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


def nest(layer: Layer) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in layer.items():
        *path, last = key.split(".")
        table = tables
        for name in path:
            table = table.setdefault(name, {})
        table[last] = value
    return tables


def parse(text: str) -> dict[str, Any]:
    # The parser's time is quadratic in a key's depth, and it recurses into brackets.
    if re.search(rf"(?m)^[ \t\[]*(?:[^.=#\n]*\.){{{8 * DEEPEST}}}", text):
        raise ValueError("a key is nested too deep")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its brackets are nested too deep") from None
