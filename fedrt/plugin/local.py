"""The settings of local training."""

import math
from typing import Any, Literal, Self

from pydantic import Field

from fedrt.base.options import Options


class Local(Options):
    """How a device trains. The optimizer starts afresh at every call of `Device.train`."""

    epochs: int = Field(2, ge=0)
    """Passes over the device's training data, each in a new order."""
    steps: int | None = Field(None, ge=0)
    """Stop after this many steps, even inside an epoch."""
    batch_size: int = Field(16, ge=1)
    """Examples a step. An epoch's short last batch is kept."""
    lr: float = Field(0.1, ge=0)
    """The learning rate in round 1."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: float = Field(0.0, ge=0)
    """As in PyTorch's optimizers: added to the gradient, but decoupled under `adamw`."""
    clip: float | None = Field(None, gt=0)
    """The largest norm of a step's gradient."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    schedule: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """How the learning rate falls from round to round."""
    decay: float | None = Field(None, gt=0, le=1)
    """The schedule's factor: by default 0.1 for `step` and 0.99 for `exponential`."""
    decay_every: int | None = Field(None, ge=1)
    """Rounds between the drops of `step`: by default a third of the run."""

    def in_round(self, round: int, rounds: int) -> Self:
        """These settings with the learning rate that the schedule gives to a round."""
        done = max(round - 1, 0)
        factor = {
            "constant": 1.0,
            "step": (self.decay or 0.1) ** (done // (self.decay_every or math.ceil(rounds / 3))),
            "exponential": (self.decay or 0.99) ** done,
            "cosine": (1 + math.cos(math.pi * done / rounds)) / 2,
        }[self.schedule]
        return self.replace(lr=self.lr * factor)

    def replace(self, **changes: Any) -> Self:
        return self.model_validate(dict(self) | changes) if changes else self

    def step_weight(self, steps: int) -> float:
        """How far a constant unit gradient moves a weight in so many SGD steps."""
        momentum = self.momentum if self.optimizer == "sgd" else 0.0
        lag = momentum * (1 - momentum**steps) / (1 - momentum)
        return self.lr * (steps - lag) / (1 - momentum)
