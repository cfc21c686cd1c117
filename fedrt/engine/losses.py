"""The run's loss, as one number for each example."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import describe, is_reference, resolve, spell
from fedrt.engine import kernels
from fedrt.engine.context import Context


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def mse(outputs: Tensor, labels: Tensor) -> Tensor:
    """The mean over outputs of the squared error. Classes count as one-hot targets."""
    outputs = outputs.reshape(len(labels), -1)
    if not labels.is_floating_point():
        labels = torch.zeros_like(outputs).scatter_(1, labels[:, None], 1)
    return (outputs - labels).square().mean(1)


BUILT_IN = {"cross_entropy": cross_entropy, "mse": mse}


class Loss:
    """A user's `loss(outputs, labels)` may give a row an example, or the batch's mean."""

    def __init__(self, name: Any, compiled: bool, device: torch.device) -> None:
        if not is_reference(name) and name not in BUILT_IN:
            raise unknown("loss", name, BUILT_IN)
        found = resolve(name) if is_reference(name) else BUILT_IN[name]
        self.name, self.built_in = name, not is_reference(name)
        self.function: Callable[..., Tensor] = found() if isinstance(found, type) else found
        if isinstance(self.function, nn.Module):
            self.function = copy.deepcopy(self.function).to(device)
        self.reduces = False
        self.compiled = compiled and self.function is cross_entropy

    def fit(self, logits: Tensor, labels: Tensor) -> None:
        """Learns from a sample batch which kind of function it is."""
        try:
            shape = self.function(logits, labels).shape
        except Exception as error:
            raise InputError(
                f"The loss {spell(self.name)} failed on outputs of shape {list(logits.shape)} and "
                f"labels of shape {list(labels.shape)}: {describe(error)}"
            ) from error
        self.reduces = shape.numel() == 1
        self.compiled &= labels.dim() == 1
        if not self.reduces and shape[0] != len(labels):
            raise InputError(
                f"The loss {spell(self.name)} gave shape {list(shape)} for {len(labels)} examples. "
                "Return a value for each example, or their mean."
            )

    def __call__(self, logits: Tensor, labels: Tensor, context: Context) -> Tensor:
        if not self.reduces:
            in_c = self.compiled and logits.dim() == 2 and logits.dtype == torch.float32
            losses = (kernels.cross_entropy if in_c else self.function)(logits, labels)
            return losses if losses.dim() == 1 else losses.reshape(len(labels), -1).mean(1)
        sizes = [context.width] * context.clients
        if context.real is not None:
            sizes = context.real.sum(1).tolist()
        batches = zip(logits.split(context.width), labels.split(context.width), sizes, strict=True)
        means = [
            self.function(own[:size], truth[:size]).reshape(()) for own, truth, size in batches
        ]
        return torch.stack(means).repeat_interleave(context.width)
