"""Keeps a sweep one experiment: what one of its methods needs, all get."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.base.references import spell
from fedrt.base.toml import Layer
from fedrt.launcher.settings import under
from fedrt.results.stored import Damaged, StoredRun
from fedrt.studies.keys import assignment, shapes_experiment, show
from fedrt.studies.manifest import Manifest


@dataclass(frozen=True)
class Need:
    preset: str
    """Empty without one. Each preset of a sweep is an experiment of its own."""
    key: str
    value: Any
    who: str

    @property
    def plain(self) -> Any:
        """As a saved configuration has it."""
        return spell(self.value) if self.key.endswith(".name") or self.key == "loss" else self.value

    def __str__(self) -> str:
        return assignment(self.key, self.plain)


def needs_among(settings: Layer, preset: str, method: str) -> list[Need]:
    return [
        Need(preset, key, value, method)
        for key, value in settings.items()
        if (shapes_experiment(key) or under(key, ("devices",))) and show(value) != "none"
    ]


def agree(needs: Iterable[Need], folder: Path) -> list[Need]:
    """One for each key, with what the folder's earlier sweeps gave their methods."""
    agreed: dict[tuple[str, str], Need] = {}
    for need in needs:
        first = agreed.setdefault((need.preset, need.key), need)
        if str(first) != str(need):
            raise InputError(
                f"{first.who} needs {first} and {need.who} needs {need}, but a sweep gives all its "
                f"methods the same. Choose one: add, say, {first}."
            )
    if not (runs := sorted(path.parent for path in folder.glob("*/config.toml"))):
        return list(agreed.values())
    earlier = [
        Need(preset, key, value, "an earlier method of this folder")
        for preset, settings in Manifest.read(folder).shared.items()
        for key, value in settings.items()
    ]
    for need in agreed.values():
        if not any(str(own) == str(need) and own.preset == need.preset for own in earlier):
            _require_fit(need, runs, folder)
    return list(({(own.preset, own.key): own for own in earlier} | agreed).values())


def _require_fit(need: Need, runs: list[Path], folder: Path) -> None:
    found = []
    for run in runs:
        with contextlib.suppress(Damaged):
            found.append(assignment(need.key, StoredRun(run).settings.get(need.key)))
    if found and str(need) not in found:
        raise InputError(
            f"{need.who} needs {need}, but the runs in {folder} have {found[0]}, and methods are "
            f"compared only on one model and split. Set out to a new folder, where all methods "
            f"get {need}, or add {found[0]} if {need.who} can do with that."
        )
