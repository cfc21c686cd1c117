"""What surrounds the model in a step: its batch, its loss and its update."""

from typing import Any

import torch
from torch import Tensor

from fedrt.engine.kernels.compiler import Library
from fedrt.engine.kernels.stack import Stack, require


def gather(
    images: Tensor, rows: Tensor, scale: Tensor, shift: Tensor, channels_last: bool
) -> Tensor:
    """`images[rows] * scale + shift`, by channel, from uint8 [examples, channels, y, x]."""
    stored, channels, height, width = images.shape
    count = rows.numel()
    require(images, torch.uint8, images.shape)
    require(rows, torch.int64, (count,))
    require(scale, torch.float32, (channels,))
    require(shift, torch.float32, (channels,))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    batch = torch.empty(count, channels, height, width, dtype=torch.float32, memory_format=layout)
    source = (images, stored, channels, height * width)
    Library("step").call("gather", *source, rows, count, scale, shift, channels_last, batch)
    return batch


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each example's loss, from logits as [examples, classes]."""
    losses: Tensor = _CrossEntropy.apply(logits.contiguous(), labels.contiguous())
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        count, classes = logits.shape
        require(logits, torch.float32, logits.shape)
        require(labels, torch.int64, (count,))
        losses, context.slopes = logits.new_empty(count), torch.empty_like(logits)
        Library("step").call(
            "cross_entropy", logits, labels, count, classes, losses, context.slopes
        )
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.slopes * gradient.unsqueeze(1), None


def descend(stack: Stack, gradient: Tensor) -> None:
    """One step of SGD as PyTorch takes it, for a stack that keeps no gradient of its own."""
    require(gradient, torch.float32, stack.weights.shape)
    Library("step").call("descend", stack.address, gradient)
