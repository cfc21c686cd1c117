"""The generators that a dataset draws from: the global ones, and any that it holds itself."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fedrt.base.streams import derive

_KINDS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
# Enough for a transform in a list in a transform, under several subsets and wrappers.
_DEEPEST = 12
# A longer list holds data.
_LONGEST = 1000


class Generators:
    """Threads share them, so nothing else may draw while a dataset is read."""

    def __init__(self, *holders: Any) -> None:
        seen: set[int] = set()
        own = [found for holder in holders for found in _held(holder, seen, _DEEPEST)]
        self._all: list[Any] = [random, np.random, torch.default_generator, *own]

    def seed(self, *key: int | str) -> None:
        for number, own in enumerate(self._all):
            seed = derive(*key, number)
            if isinstance(own, torch.Generator):
                own.manual_seed(seed)
            elif isinstance(own, np.random.Generator):
                kind: Any = type(own.bit_generator)
                own.bit_generator.state = kind(seed).state
            else:
                own.seed(seed if own is random else seed % 2**32)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """They are left as they were found."""
        states = list(map(_state, self._all))
        try:
            yield
        finally:
            for own, state in zip(self._all, states, strict=True):
                if isinstance(own, np.random.Generator):
                    own.bit_generator.state = state
                else:
                    (own.setstate if hasattr(own, "setstate") else own.set_state)(state)

    def next_numbers(self) -> list[float]:
        """They differ once any generator has been drawn from."""
        with self.borrowed():
            return [
                torch.rand((), generator=own, device=own.device).item()
                if isinstance(own, torch.Generator)
                else own.random()
                for own in self._all
            ]


def _state(own: Any) -> Any:
    if isinstance(own, np.random.Generator):
        return own.bit_generator.state
    return own.getstate() if hasattr(own, "getstate") else own.get_state()


def _held(holder: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Among its attributes, and the variables that its functions name."""
    if id(holder) in seen or not depth or isinstance(holder, ModuleType | type | torch.Tensor):
        return
    seen.add(id(holder))
    if isinstance(holder, _KINDS):
        yield from () if isinstance(holder, random.SystemRandom) else (holder,)
        return
    inner: Any
    if isinstance(holder, list | tuple | dict):
        inner = holder.values() if isinstance(holder, dict) else holder
        inner = inner if len(inner) <= _LONGEST else ()
    elif isinstance(holder, FunctionType):
        names = holder.__globals__
        named = [names.get(name) for name in holder.__code__.co_names]
        # The functions of other modules would lead through whole libraries.
        inner = [x for x in named if not isinstance(x, FunctionType) or x.__globals__ is names]
        inner += [*(holder.__closure__ or ()), holder.__defaults__]
    elif isinstance(holder, MethodType):
        inner = [holder.__self__, holder.__func__]
    elif isinstance(holder, partial):
        inner = [holder.func, holder.args, holder.keywords]
    else:
        inner = [*getattr(holder, "__dict__", {}).values()]
        inner += [getattr(type(holder), name, None) for name in ("__getitem__", "__call__")]
        inner += _contents(holder)
    for own in inner:
        yield from _held(own, seen, depth - 1)


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents] if isinstance(cell, CellType) else []
    except ValueError:
        return []
