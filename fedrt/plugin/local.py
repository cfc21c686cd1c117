"""The settings of local training."""

import math
from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedrt.base.options import Options

BETAS = (0.9, 0.999)
Beta = Annotated[float, Field(ge=0, lt=1)]


class Local(Options):
    """How a device trains. The optimizer starts afresh at every call of `Device.train`."""

    epochs: int = Field(2, ge=0)
    """Passes over the device's training data, each in a new order."""
    steps: int | None = Field(None, ge=0)
    """Stop after this many optimizer steps, even inside an epoch."""
    batch_size: int = Field(16, ge=1)
    """Examples a batch."""
    drop_last: bool = False
    """Leave out an epoch's short last batch, unless it is the device's only one."""
    accumulate: int = Field(1, ge=1)
    """Batches a step. They run one at a time, and the step follows their examples' mean gradient.
    An epoch's last step takes the batches that are left."""
    lr: float = Field(0.1, ge=0)
    """The learning rate, before `warmup` and `schedule` scale it."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = False
    """Whether SGD's momentum is Nesterov's."""
    betas: tuple[Beta, Beta] = BETAS
    """How slowly `adam` and `adamw` forget the gradient and its square."""
    weight_decay: float = Field(0.0, ge=0)
    """As in PyTorch's optimizers: added to the gradient, but decoupled under `adamw`."""
    clip: float | None = Field(None, gt=0)
    """The largest norm of a step's gradient."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each label that is spread evenly over all classes, in training only."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    schedule: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """How the learning rate falls from round to round."""
    decay: float | None = Field(None, gt=0, le=1)
    """The schedule's factor: by default 0.1 for `step` and 0.99 for `exponential`."""
    decay_every: int | None = Field(None, ge=1)
    """Rounds between the drops of `step`: by default a third of the run."""
    warmup: int = Field(0, ge=0)
    """Rounds, not steps, over which the learning rate rises: until then, round r has r / warmup
    of the rate that `schedule` gives it."""

    @field_validator("betas", mode="before")
    @classmethod
    def _require_a_pair(cls, betas: Any) -> Any:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise ValueError("Give two numbers, as [0.9,0.99], or in fedrt.sweep as a tuple")
        return betas

    @model_validator(mode="after")
    def _refuse_idle_options(self) -> Self:
        if self.nesterov and not self._sgd_momentum:
            raise ValueError(
                "nesterov is a kind of SGD's momentum. Leave it out, or set local.optimizer=sgd "
                "and a local.momentum above 0"
            )
        if self.betas != BETAS and self.optimizer == "sgd":
            raise ValueError("SGD has no betas. Leave them out, or set local.optimizer=adam")
        return self

    @property
    def _sgd_momentum(self) -> float:
        return self.momentum if self.optimizer == "sgd" else 0.0

    def sets_only(self, supported: Container[str]) -> bool:
        """Whether all other fields have their defaults, as a fast path must ask."""
        fields = type(self).model_fields
        return all(name in supported or own == fields[name].default for name, own in self)

    def in_round(self, round: int, rounds: int) -> Self:
        """These settings with the learning rate that warm-up and schedule give to a round."""
        done = max(round - 1, 0)
        factor = {
            "constant": 1.0,
            "step": (self.decay or 0.1) ** (done // (self.decay_every or math.ceil(rounds / 3))),
            "exponential": (self.decay or 0.99) ** done,
            "cosine": (1 + math.cos(math.pi * done / rounds)) / 2,
        }[self.schedule]
        rise = min((done + 1) / max(self.warmup, 1), 1)
        return self.replace(lr=self.lr * factor * rise)

    def replace(self, **changes: Any) -> Self:
        """A change of optimizer or momentum takes away the options that depended on it."""
        if not changes:
            return self
        kept = dict(self) | changes
        if kept["optimizer"] == "sgd":
            del kept["betas"]
        if kept["optimizer"] != "sgd" or not kept["momentum"]:
            del kept["nesterov"]
        return self.model_validate(kept | changes)

    def step_weight(self, steps: int, earlier: int = 0) -> float:
        """How far a constant unit gradient moves a weight in so many steps, after `earlier` ones.

        Adam's steps are then each as long as the learning rate, whatever its betas.
        """
        momentum = self._sgd_momentum
        # Nesterov's step is the one that plain momentum would take next.
        lag = momentum ** (earlier + 1 + self.nesterov) * (1 - momentum**steps) / (1 - momentum)
        return self.lr * (steps - lag) / (1 - momentum)
