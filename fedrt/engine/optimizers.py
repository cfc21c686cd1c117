"""SGD, Adam and AdamW as PyTorch defines them, on a stack's flat weights."""

from typing import Any

import torch
from torch import Tensor

from fedrt.engine import kernels
from fedrt.plugin.layout import overlap
from fedrt.plugin.local import Local
from fedrt.plugin.weights import Weights

EPSILON = 1e-8
# The `local.*` fields that the kernel follows, and those that have had their effect before it runs.
# fmt: off
ONE_PASS_SUPPORTS = frozenset({
    "lr", "momentum", "weight_decay",
    "epochs", "steps", "batch_size", "drop_last", "accumulate", "label_smoothing", "clip",
    "schedule", "decay", "decay_every", "warmup",
})
# fmt: on


class Optimizer:
    """One model's optimizer. Its memory, for so many clients, is made at the first step."""

    def __init__(self, local: Local, memory: dict[str, Any], clients: int, compiled: bool) -> None:
        self.local, self.clients = local, clients
        self.in_one_pass = compiled and local.sets_only(ONE_PASS_SUPPORTS)
        self.memory: dict[str, Tensor] = memory

    def descend(self, model: Weights, gradient: Weights, descent: Tensor | float) -> None:
        """`descent` is minus the learning rate, as a tensor where a graph must follow it."""
        local, direction = self.local, gradient.flat
        if local.clip is not None:
            direction.mul_((local.clip / (gradient.norm() + 1e-6)).clamp(max=1)[:, None])
        if self.in_one_pass and _suits_kernels(direction):
            self._descend_in_one_pass(model, gradient)
            return
        if local.weight_decay and local.optimizer == "adamw":
            model.add_(model.only(gradient), descent * local.weight_decay)
        elif local.weight_decay:
            gradient.add_(model, local.weight_decay)
        if local.optimizer != "sgd":
            direction = self._adam(direction)
        elif local.momentum:
            velocity = self._recall("velocity", direction)
            torch.add(direction, velocity, alpha=local.momentum, out=velocity)
            direction = (
                direction.add_(velocity, alpha=local.momentum) if local.nesterov else velocity
            )
        model.add_(gradient.like(direction), descent)

    def _descend_in_one_pass(self, model: Weights, gradient: Weights) -> None:
        local = self.local
        velocity = self._recall("velocity", gradient.flat) if local.momentum else None
        for mine, theirs in overlap(model.layout, gradient.layout):
            kernels.descend(
                model.flat[:, mine],
                gradient.flat[:, theirs],
                None if velocity is None else velocity[:, theirs],
                lr=local.lr,
                momentum=local.momentum,
                weight_decay=local.weight_decay,
            )

    def _adam(self, gradient: Tensor) -> Tensor:
        betas = self.local.betas
        # The count is a tensor because a CUDA graph replays no Python.
        steps = self._recall("steps", gradient[:, :1].double()).add_(1)
        mean = self._recall("mean", gradient).lerp_(gradient, 1 - betas[0])
        square = self._recall("square", gradient).mul_(betas[1])
        square.addcmul_(gradient, gradient, value=1 - betas[1])
        first, second = ((1 - beta**steps).to(gradient.dtype) for beta in betas)
        scale = torch.div(square, second, out=gradient).sqrt_().add_(EPSILON).mul_(first)
        return torch.div(mean, scale, out=gradient)

    def _recall(self, name: str, like: Tensor) -> Tensor:
        if name not in self.memory:
            self.memory[name] = like.new_zeros(self.clients, *like.shape[1:])
        return self.memory[name][: len(like)]


def _suits_kernels(gradient: Tensor) -> bool:
    return gradient.dtype == torch.float32 and gradient.dim() == 2 and gradient.is_contiguous()
