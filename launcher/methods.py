"""Finds a method by name: built in, installed as an entry point, or in a user's file."""

import importlib
import inspect
import pkgutil
from importlib.metadata import entry_points
from typing import Any

import fedrt.algorithms
from fedrt.base.errors import InputError, unknown
from fedrt.base.references import is_reference, resolve, spell
from fedrt.plugin.algorithm import Algorithm

GROUP = "fedrt.algorithms"
BUILT_IN = [m.name for m in pkgutil.iter_modules(fedrt.algorithms.__path__) if m.name[0] != "_"]


def names() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group=GROUP).names})


def choose(name: Any) -> type[Algorithm]:
    if is_reference(name):
        found = resolve(name)
    elif name in BUILT_IN:
        members = vars(importlib.import_module(f"{GROUP}.{name}"))
        found = next(v for k, v in members.items() if k.lower() == name and inspect.isclass(v))
    elif installed := entry_points(group=GROUP, name=name):
        found = resolve(installed[name].value)
    else:
        raise unknown("algorithm", name, names())
    if not (inspect.isclass(found) and issubclass(found, Algorithm)):
        raise InputError(f"{spell(name)} is not a subclass of fedrt.Algorithm.")
    if inspect.isabstract(found):
        raise InputError(f"{spell(name)} needs a method server(self, fed) that runs one round.")
    return found
