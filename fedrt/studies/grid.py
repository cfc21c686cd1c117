"""Reads a sweep's grid from words, a file or Python."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError, unknown
from fedrt.base.toml import flatten, read_toml
from fedrt.launcher.settings import PRESETS, Word

# From a key to the values that it takes in turn. A fixed setting has one.
Axes = dict[str, list[Any]]

FORMAT_VERSION = 1
MAX_RUNS = 20_000
SWEEPS = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("fedrt.studies.sweeps").iterdir(), key=lambda f: f.name)
    if file.name.endswith(".toml")
}


@dataclass(frozen=True)
class Grid:
    name: str
    filed: Axes
    given: Axes
    """From words or Python. Each replaces the file's axis of that key."""
    benchmark: bool = False
    """Whether it is a named sweep, whose methods keep the settings that their benchmark gave."""

    @staticmethod
    def of(source: str | Path | None, given: Mapping[str, list[Any]]) -> "Grid":
        """`source` is a named sweep, a preset or a TOML file."""
        name = str(source or "sweep")
        built_in = name.lower() if not Path(name).is_file() else ""
        if source is None:
            filed = Axes()
        elif built_in in SWEEPS:
            name, filed = built_in, _axes(tomllib.loads(SWEEPS[built_in].read_text("utf-8")), name)
        elif built_in in PRESETS:
            name, filed = built_in, {"preset": [built_in]}
        elif built_in and re.fullmatch(r"[\w#-]+", name):
            raise unknown("sweep or preset", name, [*SWEEPS, *PRESETS])
        else:
            path = Path(name).expanduser()
            name, filed = path.stem, _axes(read_toml(path), path)
            if "preset" in filed:
                filed["preset"] = [_beside(path, preset) for preset in filed["preset"]]
        return Grid(name, _checked(filed), _checked(given), built_in in SWEEPS)

    @property
    def axes(self) -> Axes:
        return {k: values for k, values in self.filed.items() if k not in self.given} | self.given


def split_values(key: str, word: str) -> list[Word]:
    """Commas part the values, except between brackets or quotes. `0..4` is five integers."""
    pieces, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", word, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    values = []
    for piece in map(str.strip, pieces):
        if not piece:
            raise InputError(f"{key}={word} has an empty value. Write a,b,c without spaces.")
        if len(pieces) > 1 and re.fullmatch(r"0\d+", piece):
            raise InputError(
                f"{key}={word} is ambiguous: in a sweep, a comma parts values. "
                "Write decimals with a point."
            )
        if span := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", piece):
            numbers = range(int(span[1]), int(span[2]) + 1)
            if not 0 < len(numbers) <= MAX_RUNS:
                raise InputError(f"{key}={piece} must count upward, over at most {MAX_RUNS:,}.")
            values += [Word(number) for number in numbers]
        else:
            values.append(Word(piece))
    return values


def descriptions() -> dict[str, str]:
    return {name: file.read_text("utf-8").splitlines()[0][2:] for name, file in SWEEPS.items()}


def _axes(table: dict[str, Any], place: str | Path) -> Axes:
    table = {key.lower(): value for key, value in table.items()}
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"{place} has format_version {version!r}, and this fedrt reads {FORMAT_VERSION}. "
            "Upgrade fedrt, or correct it."
        )
    grid, cases = table.pop("grid", {}), table.pop("cases", [{}])
    if not isinstance(grid, dict):
        raise InputError(f"In {place}, write [grid], and under it lines such as seed = [0, 1, 2].")
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise InputError(f"In {place}, start each case with [[cases]], in double brackets.")
    axes: Axes = {key: [value] for key, value in flatten(table).items()}
    axes |= {key: own if isinstance(own, list) else [own] for key, own in flatten(grid).items()}
    return axes | {"cases": [flatten(case) for case in cases]}


def _beside(sweep: Path, preset: Any) -> Any:
    path = sweep.parent / str(preset)
    return str(path) if path.is_file() else preset


def _checked(axes: Mapping[str, list[Any]]) -> Axes:
    checked = Axes()
    for key, values in axes.items():
        if not values:
            raise InputError(f"{key} has no values. Give it at least one, or leave it out.")
        plain = [(type(v), v) for v in values if isinstance(v, str | int | float)]
        if len(set(plain)) < len(plain):
            raise InputError(
                f"{key} has the same value twice. List each once. "
                "If they are one value that is a list, put them in brackets."
            )
        section, dot, option = key.strip().partition(".")
        checked[section.lower() + (dot + option) * (option.lower() != "name")] = values
    return checked
