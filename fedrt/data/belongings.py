"""Finds what a user's dataset holds, however deep: its generators and its open files."""

import contextlib
import io
import os
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

# Enough for a transform in a list in a transform, under several subsets and wrappers.
_DEEPEST = 12
# A longer list holds data.
_LONGEST = 1000
_READERS: weakref.WeakSet[Any] = weakref.WeakSet()
_positions: dict[int, int] = {}


def held_by(holders: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    """Among their attributes and the variables that their functions name, always in one order."""
    seen: set[int] = set()

    def search(own: Any, depth: int) -> Iterator[Any]:
        if id(own) in seen or not depth or isinstance(own, ModuleType | type | torch.Tensor):
            return
        seen.add(id(own))
        if isinstance(own, kinds):
            yield own
        else:
            for inner in _inside(own):
                yield from search(inner, depth - 1)

    return [found for holder in holders for found in search(holder, _DEEPEST)]


def reopen_when_forked(reader: Any) -> None:
    """Forked ranks would share each file's position, and read each other's examples."""
    _READERS.add(reader)


def _inside(holder: Any) -> list[Any]:
    if isinstance(holder, list | tuple | dict):
        inner = holder.values() if isinstance(holder, dict) else holder
        return list(inner) if len(inner) <= _LONGEST else []
    if isinstance(holder, FunctionType):
        names = holder.__globals__
        named = [names.get(name) for name in holder.__code__.co_names]
        # The functions of other modules would lead through whole libraries.
        named = [x for x in named if not isinstance(x, FunctionType) or x.__globals__ is names]
        return [*named, *(holder.__closure__ or ()), holder.__defaults__]
    if isinstance(holder, CellType):
        with contextlib.suppress(ValueError):
            return [holder.cell_contents]
    if isinstance(holder, MethodType | BuiltinMethodType):
        return [holder.__self__, getattr(holder, "__func__", None)]
    if isinstance(holder, partial):
        return [holder.func, holder.args, holder.keywords]
    methods = [getattr(type(holder), name, None) for name in ("__getitem__", "__call__")]
    return [*getattr(holder, "__dict__", {}).values(), *methods]


def _note_positions() -> None:
    _positions.clear()
    for reader in _READERS:
        for file in held_by(reader.parts, (io.BufferedReader, io.FileIO, io.TextIOWrapper)):
            with contextlib.suppress(OSError, ValueError):
                if not file.writable():
                    _positions[file.fileno()] = os.lseek(file.fileno(), 0, os.SEEK_CUR)


def _reopen() -> None:
    for number, position in _positions.items():
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, number, inheritable=False)
            os.close(own)


os.register_at_fork(before=_note_positions, after_in_child=_reopen)
