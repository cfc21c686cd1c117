"""Dropout whose mask is a hash of the client's key and the element's position.

A client therefore gets the same mask on either engine, at any place in a stack, on a CPU or a GPU,
and inside a CUDA graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrt.base.streams import stream
from fedrt.engine.context import Context

# Odd multipliers that mix well, as signed 32-bit integers.
FIRST, SECOND, GOLDEN = 0x7FEB352D, 0x846CA68B - 2**32, 0x9E3779B1


def dropout(
    context: Context,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    by_channel: bool = False,
) -> Tensor:
    if not training or p == 0:
        return input
    shape = (*input.shape[:2], *[1] * (input.dim() - 2)) if by_channel else input.shape
    count = int(np.prod(shape)) // context.clients
    context.dropouts += 1
    salt = context.dropouts * GOLDEN % 2**31
    # Some models keep dropout on when they are evaluated.
    keys = context.keys if context.keys is not None else _noise(1, input.device)[:1]
    bits = _noise(1 << count.bit_length(), input.device)[:count] ^ (keys[:, None] ^ salt)
    bits *= FIRST
    bits ^= (bits >> 16) & 0xFFFF
    bits *= SECOND
    kept = bits.expand(context.clients, count) >= min(round(p * 2**32), 2**32 - 1) - 2**31
    scale = kept.reshape(shape).to(input.dtype).mul_(1 / (1 - p) if p < 1 else 0)
    return input.mul_(scale) if inplace else input * scale


@functools.cache
def _noise(length: int, device: torch.device) -> Tensor:
    """Fixed random bits. A longer table begins with the shorter one."""
    bits = stream("dropout").integers(-(2**31), 2**31, length, dtype=np.int32)
    return torch.from_numpy(bits).to(device)


DROPOUTS: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: dropout,
    functional.dropout1d: functools.partial(dropout, by_channel=True),
    functional.dropout2d: functools.partial(dropout, by_channel=True),
    functional.dropout3d: functools.partial(dropout, by_channel=True),
}
