"""What surrounds the model in a step: its batch, its loss and its update."""

import math
from typing import Any

import torch
from torch import Tensor

from fedrt.engine.kernels.compiler import Library
from fedrt.engine.kernels.structs import TableStruct, address, rows_address, stack_of


class Source:
    """Stored examples, which a model sees as `stored * scale + shift`, by channel."""

    def __init__(
        self, stored: Tensor, labels: Tensor, scale: Tensor | None, shift: Tensor | None
    ) -> None:
        self.stored, self.labels, self.shape = stored, labels, tuple(stored.shape[1:])
        by_channel = len(self.shape) == 3 or (scale is not None and scale.numel() > 1)
        self.channels = self.shape[0] if by_channel else 1
        self.scale, self.shift = (
            torch.full([self.channels], neutral, dtype=torch.float32)
            if values is None
            else values.flatten().expand(self.channels).contiguous()
            for values, neutral in ((scale, 1), (shift, 0))
        )

    @staticmethod
    def takes(stored: Tensor, labels: Tensor) -> bool:
        return stored.dtype in (torch.uint8, torch.float32) and labels.dtype == torch.int64

    def struct(self, channels_last: bool) -> TableStruct:
        count, in_bytes = len(self.stored), self.stored.dtype == torch.uint8
        return TableStruct(
            address(self.stored, torch.uint8 if in_bytes else torch.float32, self.stored.shape),
            address(self.labels, torch.int64, (count,)),
            *(address(own, torch.float32, (self.channels,)) for own in (self.scale, self.shift)),
            *(count, self.channels, math.prod(self.shape) // self.channels),
            *(in_bytes, channels_last),
        )

    def gather(self, rows: Tensor, channels_last: bool) -> Tensor:
        count = len(rows)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        batch = torch.empty(count, *self.shape, dtype=torch.float32, memory_format=layout)
        places = address(rows, torch.int64, (count,))
        Library("chain").call("gather", self.struct(channels_last), places, count, batch)
        return batch


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each example's loss, from logits as [examples, classes]."""
    losses: Tensor = _CrossEntropy.apply(logits.contiguous(), labels.contiguous())
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        count, classes = logits.shape
        given = address(logits, torch.float32, logits.shape), address(labels, torch.int64, (count,))
        losses, context.slopes = logits.new_empty(count), torch.empty_like(logits)
        Library("chain").call("cross_entropy", *given, count, classes, losses, context.slopes)
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.slopes * gradient.unsqueeze(1), None


def descend(weights: Tensor, gradient: Tensor, velocity: Tensor | None, **settings: float) -> None:
    """One step of SGD as PyTorch takes it, with `lr`, `momentum` and `weight_decay`."""
    clients, size = weights.shape
    width = gradient.stride(0)
    stack = stack_of(
        weights, gradient=None, velocity=velocity, offset=None, width=width, **settings
    )
    Library("chain").call("descend", stack, rows_address(gradient, (clients, size), width), size)
