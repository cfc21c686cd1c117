"""Faulty clients, on which to try robust aggregation."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.base.streams import derive
from fedrt.plugin.weights import Weights
from fedrt.simulation.compression import is_bare


class Attack(Part):
    """Every client is honest."""

    name: Any = "none"


class Faulty(Attack):
    fraction: float = Field(0.2, ge=0, le=1)
    """The share of the clients that is faulty. They are the same ones in every round."""

    def strikes(self, client: int, clients: int, seed: int) -> bool:
        """Exactly `fraction` of the clients, at no cost for a large population."""
        stride, start = _shuffle(clients, seed)
        return (client * stride + start) % clients < round(self.fraction * clients)

    def corrupt(self, upload: Any, random: np.random.Generator) -> Any:
        """Spares buffers, since a negative variance would only give NaN."""
        if isinstance(upload, Weights):
            return upload | self.replace(upload.parameters, random)
        if isinstance(upload, dict):
            return {name: self.corrupt(item, random) for name, item in upload.items()}
        if isinstance(upload, list | tuple):
            return [self.corrupt(item, random) for item in upload]
        if is_bare(upload):
            raise InputError(
                f"attack={self.name} acts on Weights, but this method uploads a bare tensor. "
                "Choose another method, or attack=label_flip."
            )
        return upload

    def replace(self, parameters: Weights, random: np.random.Generator) -> Weights:
        raise NotImplementedError


class SignFlip(Faulty):
    """Faulty clients upload a multiple of the opposite of their weights."""

    scale: PositiveFloat = 10.0

    def replace(self, parameters: Weights, random: np.random.Generator) -> Weights:
        return parameters * -self.scale


class Noise(Faulty):
    """Faulty clients upload Gaussian noise in place of their weights."""

    std: PositiveFloat = 1.0

    def replace(self, parameters: Weights, random: np.random.Generator) -> Weights:
        noise = torch.from_numpy(random.normal(0, self.std, parameters.size))
        return parameters.like(noise.to(parameters.flat))


class LabelFlip(Faulty):
    """Faulty clients train with class K - 1 - y in place of y, out of K."""

    def corrupt(self, upload: Any, random: np.random.Generator) -> Any:
        return upload


KINDS: dict[str, type[Part]] = {
    "none": Attack,
    "sign_flip": SignFlip,
    "label_flip": LabelFlip,
    "noise": Noise,
}


@functools.cache
def _shuffle(clients: int, seed: int) -> tuple[int, int]:
    """A stride that shares no factor with the count visits every client once."""
    strides = itertools.count(derive(seed, "faulty", "stride") % clients)
    stride = next(own for own in strides if math.gcd(own, clients) == 1)
    return stride, derive(seed, "faulty", "start") % clients
