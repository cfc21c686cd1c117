"""Digests of users' code, by which a change to it is noticed."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from fedrt.base import imports, reads
from fedrt.base.errors import InputError
from fedrt.results.identity import CODE, FILE, Identity

# Their versions stand for their code.
LIBRARIES = ("fedrt.", "torch.", "pydantic.")
PLAIN = bool | int | float | str
_LOADED: dict[Path, tuple[object, str | None]] = {}
"""For each module that a run has used, which import of it that was, and its digest then."""


@dataclass(frozen=True)
class UserCode:
    """A module counts by its file. A notebook has none, and a script also holds the calls."""

    identity: Identity
    files: list[Path]

    @staticmethod
    def of(items: Iterable[Any]) -> "UserCode":
        found, own, used = Identity(), list[Path](), list[Path]()
        for part in (part for item in items for part in _parts(item)):
            if part.__module__ == "__main__":
                walked = list(_walk(part, set()))
                used += [step for step in walked if isinstance(step, Path)]
                steps = [step for step in walked if not isinstance(step, Path)]
                found[CODE + part.__name__] = digest(repr(steps).encode())
            elif not part.__module__.startswith(LIBRARIES) and (path := _source_file(part)):
                own.insert(0, path)
        files = imports.with_imports([*own, *used])
        for file in files:
            # The shortest end of its path that is its alone, so that a project may lie anywhere.
            names = (CODE + "/".join(file.parts[-n:]) for n in range(1, len(file.parts) + 1))
            found[next(n for n in names if n not in found)] = imports.digest_of(file) or ""
        return UserCode(found, files)

    def reads(self) -> Identity:
        """What it has opened so far, on this host."""
        script = imports.file_of(sys.modules.get("__main__"))
        found = reads.read_by(["__main__", *map(str, self.files)]) if self.identity else {}
        return {f"{FILE}{f}": mark for f, mark in found.items() if f != script and f.exists()}

    def require_loaded(self) -> None:
        """An object from Python would run as it was imported, and be recorded as it is now."""
        for name, file in imports.loaded_modules().items() if self.files else ():
            if file in self.files:
                spec, mark = now = sys.modules[name].__spec__, imports.digest_of(file)
                then = _LOADED.get(file, now)
                if then[0] is spec and then[1] != mark:
                    raise InputError(
                        f"{file} has changed since Python imported it. Reload it, or restart."
                    )
                _LOADED[file] = now


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parts(item: Any) -> Iterator[Any]:
    """The classes and functions that an object is made of."""
    inner = [item.func] if isinstance(item, functools.partial) else []
    inner += {type(own): 0 for own in item.modules()} if isinstance(item, nn.Module) else []
    for own in inner:
        yield from _parts(own)
    item = item if inspect.isclass(item) or inspect.isfunction(item) else type(item)
    yield from getattr(item, "__mro__", [item])


def _walk(item: Any, seen: set[int]) -> Iterator[Any]:
    """What a class or a function does, with the script's other code and constants that it names.

    The paths among the steps are the user's modules that it draws on.
    """
    item = getattr(item, "fget", None) or getattr(item, "__func__", item)
    if isinstance(item, PLAIN):
        yield item
    elif getattr(item, "__module__", None) == "__main__" and id(item) not in seen:
        seen.add(id(item))
        if inspect.isclass(item):
            members = [own for name, own in vars(item).items() if name != "__doc__"]
            for member in (*item.__bases__, *members):
                yield from _walk(member, seen)
        elif inspect.isfunction(item):
            yield from (own for own in item.__defaults__ or () if isinstance(own, PLAIN))
            yield from _instructions(item.__code__, item.__globals__, seen)
            yield from imports.imported_by(item.__code__)
    elif isinstance(item, ModuleType):
        loaded = imports.loaded_modules().items()
        yield from (file for name, file in loaded if f"{name}.".startswith(f"{item.__name__}."))
    elif (home := getattr(item, "__module__", None)) in sys.modules and home != "__main__":
        yield from filter(None, [imports.file_of(sys.modules[str(home)])])


def _instructions(code: CodeType, names: dict[str, Any], seen: set[int]) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, names, seen)
        else:
            # A set's order differs from process to process.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield from _walk(names.get(step.argval), seen)


def _source_file(item: Any) -> Path | None:
    try:
        path = Path(inspect.getfile(item)).resolve()
    except (TypeError, OSError):
        return None
    return path if path.is_file() else None
