"""Random streams keyed by what they are for, so that no result depends on who draws first."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*key: int | str) -> int:
    """A 63-bit seed from a key such as (seed, round, client, purpose)."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*key))


def seed_globals(*key: int | str) -> None:
    """Seeds the generators that users' code draws from without asking."""
    seed = derive(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    # torch.manual_seed would also queue a call for each backend that has not started.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seeds the global generators for a block, and restores them after it."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            seed_globals(*key)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
