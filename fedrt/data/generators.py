"""The generators that a dataset draws from: the global ones, and any that it holds itself."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedrt.base.streams import derive
from fedrt.data.belongings import held_by

_KINDS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator


class Generators:
    """Threads share them, so nothing else may draw while a dataset is read."""

    def __init__(self, *holders: Any) -> None:
        own = [x for x in held_by(holders, _KINDS) if not isinstance(x, random.SystemRandom)]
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
