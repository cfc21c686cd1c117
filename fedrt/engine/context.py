"""What a forward pass must know besides its weights and inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from fedrt.base.inputs import Inputs


@dataclass
class Context:
    """A stack's batch is client-major: rows `k * width` to `(k + 1) * width` are client k's."""

    clients: int
    width: int
    training: bool
    real: Tensor | None = None
    """[clients, width], False at the rows that pad a short batch; None if no batch is short."""
    keys: Tensor | None = None
    """[clients] int32, from which dropout draws its masks."""
    dropouts: int = 0
    """How many dropout calls this pass has made."""
    weights: Tensor | None = None
    """[clients, size]: the flat weights, of which a network's tensors are views."""
    gradient: Tensor | None = None
    """[clients, parameters]: where kernels have put their part of the gradient, if any has."""


Network: TypeAlias = Callable[[Sequence[Tensor], Inputs, Context], tuple[Tensor, Tensor]]
"""From a layout's tensors, each with a leading client axis, and inputs, to logits and features."""
