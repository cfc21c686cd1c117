"""Where a private run's noise and cohorts come from."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedrt.base.streams import stream

BLOCK = 2**20


@dataclass(frozen=True)
class PublicNoise:
    privacy_seed: int
    run_seed: int

    def stream(self, *key: int | str) -> np.random.Generator:
        # Runs with other seeds get other noise, or their spread would leave the noise's out.
        return stream(*dict.fromkeys([self.privacy_seed, self.run_seed]), *key)

    def normal(self, round: int, size: int) -> Tensor:
        return torch.from_numpy(self.stream(round, "server", "privacy").standard_normal(size))


@dataclass(frozen=True)
class SecretNoise:
    """From SHAKE-256, since a weight without a gradient shows its noise to everyone."""

    secret: bytes = field(repr=False)

    def stream(self, *key: int | str) -> np.random.Generator:
        """Only for draws that are never shown."""
        return np.random.default_rng(int.from_bytes(self._bytes(32, *key)))

    def normal(self, round: int, size: int) -> Tensor:
        values = torch.empty(size, dtype=torch.float64)
        for index, block in enumerate(values.split(BLOCK)):
            words = np.frombuffer(self._bytes(8 * len(block), round, "noise", index), "<u8")
            torch.special.ndtri(torch.from_numpy(((words >> 12) + 0.5) / 2**52), out=block)
        return values

    def _bytes(self, count: int, *key: int | str) -> bytes:
        return hashlib.shake_256(self.secret + "/".join(map(str, key)).encode()).digest(count)
