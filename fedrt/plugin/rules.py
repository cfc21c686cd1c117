"""Step rules: what one step of local training does, written once for any number of clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from torch import Tensor

from fedrt.plugin.weights import Weights

Gradients = TypeVar("Gradients", bound=Weights | tuple[Weights, ...])


class Output(ABC):
    """One forward pass. The tensors have a row for each example of the batch."""

    logits: Tensor
    features: Tensor
    """The input of the model's last linear layer."""

    @property
    @abstractmethod
    def loss(self) -> Tensor:
        """The run's loss for each example."""

    @abstractmethod
    def divergence(self, teacher: Tensor, temperature: float = 1.0) -> Tensor:
        """From a teacher's outputs, for each example: τ² KL of logits, else the squared error."""

    @abstractmethod
    def gradient(self, loss: Tensor | None = None) -> Weights:
        """The gradient of the batch mean of a per-example loss, by default `self.loss`."""


class Batch(ABC):
    """One step's examples. It may hold several clients' batches, so treat each row by itself."""

    lr: float
    following: Sequence["Batch"]
    """The step's other batches, when `Rule.batches` asks for more than one."""

    @property
    @abstractmethod
    def labels(self) -> Tensor: ...

    @property
    @abstractmethod
    def extras(self) -> Tensor:
        """This batch's rows of the `extras` given to `Device.train`."""

    @abstractmethod
    def forward(self, model: Weights) -> Output:
        """Runs in training mode, which updates `model`'s BatchNorm statistics in place.

        Every pass over one batch has the same dropout masks.
        """

    @abstractmethod
    def predict(self, model: Weights) -> Output:
        """Runs in evaluation mode, without a gradient."""

    def accumulate(self, gradient: Callable[["Batch"], Gradients]) -> Gradients:
        """The mean of `gradient` over the `local.accumulate` batches of this step, by examples.

        When that option is above 1, `Rule.step` can reach the examples only through this.
        """
        return gradient(self)

    @abstractmethod
    def descend(self, model: Weights, gradient: Weights) -> None:
        """Takes an optimizer step in place, and may overwrite `gradient`.

        `model` is the one in training or a field of the rule; each has its own momentum.
        """


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Rule:
    """A plain step. A subclass overrides `loss`, `gradient` or `step`, whichever says least.

    Subclasses are dataclasses. Fields that are `Weights` or tensors are copied and stacked over
    clients; change them in place only, and read them afterwards from `Trained.rule`. Clients
    train together when their other fields are equal.
    """

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)

    @property
    def batches(self) -> int:
        """How many batches a gradient takes. An epoch has at least one step."""
        return 1

    def loss(self, batch: Batch, output: Output) -> Tensor:
        return output.loss

    def gradient(self, batch: Batch, model: Weights) -> Weights:
        output = batch.forward(model)
        return output.gradient(self.loss(batch, output))

    def step(self, batch: Batch, model: Weights) -> None:
        batch.descend(model, _accumulated(self, batch, model))


class Pull(Rule):
    """Adds `strength * (model - anchor)` to the gradient.

    With `outside`, the term is applied after the step instead, past clipping and momentum.
    """

    anchor: Weights
    strength: float
    outside: bool = False

    def step(self, batch: Batch, model: Weights) -> None:
        gradient = _accumulated(self, batch, model)
        if self.outside:
            batch.descend(model, gradient)
            model.add_(model.only(gradient) - self.anchor, -batch.lr * self.strength)
        else:
            batch.descend(model, gradient.add_(model.only(gradient) - self.anchor, self.strength))


class Shift(Rule):
    """Adds a constant to the gradient. `outside` is as for `Pull`."""

    offset: Weights
    outside: bool = False

    def step(self, batch: Batch, model: Weights) -> None:
        gradient = _accumulated(self, batch, model)
        if self.outside:
            batch.descend(model, gradient)
            model.add_(self.offset.only(gradient), -batch.lr)
        else:
            batch.descend(model, gradient.add_(self.offset))


def _accumulated(rule: Rule, batch: Batch, model: Weights) -> Weights:
    return batch.accumulate(lambda part: rule.gradient(part, model))
