"""The data that the user's code names, which may be from a file that was read before the run."""

import argparse
import contextlib
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from fedrt.base.imports import file_of, imported_by, nested
from fedrt.transport.packing import DEEPEST, pack

_SCALAR = bool | int | float | str | bytes | Path | None
_HOLDER = (Mapping, list, tuple, np.ndarray, Tensor, argparse.Namespace, SimpleNamespace)


class Constants:
    """Follows names from some classes and functions, through all of the user's code."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.digests: dict[str, str] = {}
        """Of each table, list or array by its name."""
        self.modules: dict[Path, None] = {}
        self.texts: set[str] = set()
        self._seen: dict[int, Any] = {}
        for part in parts:
            self._follow(part)

    def _follow(self, item: Any) -> None:
        item = item.fget if isinstance(item, property) else item
        item = item.__func__ if isinstance(item, classmethod | staticmethod | MethodType) else item
        if not (inspect.isclass(item) or inspect.isfunction(item)):
            item = type(item)
        if id(item) in self._seen or not self._is_users(sys.modules.get(item.__module__)):
            return
        self._seen[id(item)] = item
        if inspect.isclass(item):
            for own in (*item.__bases__, *vars(item).values()):
                self._follow(own)
            return
        codes = list(nested(item.__code__))
        names = [name for code in codes for name in code.co_names]
        self.texts.update(own for code in codes for own in code.co_consts if isinstance(own, str))
        self._take(item.__globals__, names)
        enclosed = list(_enclosed(item))
        for own in (*enclosed, *(item.__defaults__ or ())):
            self._follow(own)
        # A module's file covers its imports and what it hands to a factory. A script has none.
        if item.__module__ == "__main__":
            self.modules |= dict.fromkeys(imported_by(item.__code__))
            if enclosed:
                self._note(f"what {item.__qualname__} encloses", enclosed)

    def _take(self, namespace: Mapping[str, Any], names: list[str]) -> None:
        for name in filter(namespace.__contains__, dict.fromkeys(names)):
            value = namespace[name]
            if isinstance(value, ModuleType):
                if id(value) not in self._seen and self._is_users(value):
                    self._seen[id(value)] = value
                    self._take(vars(value), names)
                    del self._seen[id(value)]
            elif isinstance(value, _HOLDER):
                home = namespace.get("__name__") != "__main__" and namespace.get("__file__")
                self._note(f"{name} in {Path(home).name}" if home else name, value)
            else:
                self.texts.update([str(value)] if isinstance(value, str | Path) else [])
                self._follow(value)

    def _note(self, name: str, value: Any) -> None:
        digest = hashlib.sha256()
        for piece in self._pieces(value, ()):
            digest.update(piece)
        self.digests[name] = digest.hexdigest()

    def _pieces(self, value: Any, above: tuple[int, ...]) -> Iterator[Any]:
        value = vars(value) if isinstance(value, argparse.Namespace | SimpleNamespace) else value
        if isinstance(value, _SCALAR):
            yield f"{value!r},".encode()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield value.tobytes()
        elif isinstance(value, Tensor) and not value.is_sparse:
            yield pack(value).buffer.cpu().numpy().data
        elif id(value) in above or len(above) > DEEPEST:
            return
        elif isinstance(value, Mapping | list | tuple):
            for own in value.items() if isinstance(value, Mapping) else value:
                yield from self._pieces(own, (*above, id(value)))
        else:
            self._follow(value)

    def _is_users(self, module: ModuleType | None) -> bool:
        if module and module.__name__ == "__main__":
            return True
        if file := file_of(module):
            self.modules[file] = None
        return bool(file)


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
