"""Digests of users' code, by which a change to it is noticed."""

import dis
import functools
import hashlib
import importlib.machinery
import inspect
import itertools
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

from fedrt.base import imports, reads
from fedrt.base.errors import InputError
from fedrt.results.identity import CODE, VALUE, Identity, file_key
from fedrt.runtime.constants import Constants

# Their versions stand for their code.
LIBRARIES = ("fedrt.", "torch.", "pydantic.")
INERT = ("__doc__", "__firstlineno__")
PLAIN = bool | int | float | str
_LOADED: dict[Path, tuple[object, str | None]] = {}
"""For each module that a run has used, which import of it that was, and its digest then."""


@dataclass(frozen=True)
class UserCode:
    """A module counts by its file. A notebook has none, and a script also holds the calls."""

    identity: Identity
    files: list[Path]
    parts: list[Any]

    @staticmethod
    def of(items: Iterable[Any]) -> "UserCode":
        found, own = Identity(), list[Path]()
        parts = [part for item in items for part in _parts(item)]
        for part in parts:
            if part.__module__ == "__main__":
                found[CODE + part.__name__] = digest(repr(list(_walk(part, set()))).encode())
            elif not part.__module__.startswith(LIBRARIES) and (path := _source_file(part)):
                own.insert(0, path)
        constants = Constants(parts)
        files = imports.with_imports([*own, *constants.modules])
        for file in files:
            # The shortest end of its path that is its alone, so that a project may lie anywhere.
            names = (CODE + "/".join(file.parts[-n:]) for n in range(1, len(file.parts) + 1))
            found[next(n for n in names if n not in found)] = imports.digest_of(file) or ""
        found |= {VALUE + name: mark for name, mark in constants.digests.items()}
        # Their reader opens them outside Python, where no hook hears it.
        weights = sorted(text for text in constants.texts if text.endswith(".safetensors"))
        for name, folder in itertools.product(weights, [Path(), *(f.parent for f in files)]):
            if mark := imports.digest_of(path := (folder / name).resolve()):
                found[file_key(folder / name, path)] = mark
        return UserCode(found, files, parts)

    def moved(self) -> set[str]:
        """The keys of values that the run itself has changed, such as a log. They are no input."""
        now = Constants(self.parts).digests if any(VALUE in key for key in self.identity) else {}
        values = {key: mark for key, mark in self.identity.items() if key.startswith(VALUE)}
        return {key for key, mark in values.items() if now.get(key.removeprefix(VALUE)) != mark}

    def reads(self) -> Identity:
        """What it has opened so far, on this host."""
        script = imports.file_of(sys.modules.get("__main__"))
        found = reads.read_by(["__main__", *map(str, self.files)]) if self.identity else {}
        return {
            file_key(Path(name), file): mark
            for file, (name, mark) in found.items()
            if file != script and file.exists()
        }

    def require_loaded(self) -> None:
        """An object from Python would run as it was imported, and be recorded as it is now."""
        for name, file in imports.loaded_modules().items() if self.files else ():
            if file in self.files:
                spec, mark = now = sys.modules[name].__spec__, imports.digest_of(file)
                then = _LOADED.get(file, now)
                if (then[0] is spec and then[1] != mark) or _outran_its_bytecode(spec, file):
                    raise InputError(
                        f"{file} has changed since Python imported it. Reload it, or restart."
                    )
                _LOADED[file] = now


def _outran_its_bytecode(spec: Any, file: Path) -> bool:
    """An import stamps the cached bytecode with the source's time and size, if it can write."""
    plain = spec and type(spec.loader) is importlib.machinery.SourceFileLoader
    if sys.dont_write_bytecode or not (plain and spec.cached and os.access(spec.cached, os.W_OK)):
        return False
    with Path(spec.cached).open("rb") as cached:
        _, by_hash, *stamp = struct.unpack("<4I", cached.read(16).ljust(16))
    status = file.stat()
    return not by_hash and stamp != [int(status.st_mtime) % 2**32, status.st_size % 2**32]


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
    """What a class or a function does, with the script's other code and constants that it names."""
    item = getattr(item, "fget", None) or getattr(item, "__func__", item)
    if isinstance(item, PLAIN):
        yield item
    elif getattr(item, "__module__", None) == "__main__" and id(item) not in seen:
        seen.add(id(item))
        if inspect.isclass(item):
            members = [own for name, own in vars(item).items() if name not in INERT]
            for member in (*item.__bases__, *members):
                yield from _walk(member, seen)
        elif inspect.isfunction(item):
            yield from (own for own in item.__defaults__ or () if isinstance(own, PLAIN))
            yield from _instructions(item.__code__, item.__globals__, seen)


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
