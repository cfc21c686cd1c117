"""One simulated device, as the client half of a method sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeAlias, TypeVar, overload

import numpy as np
from torch import Tensor, nn

from fedrt.plugin.local import Local
from fedrt.plugin.messages import Mixture
from fedrt.plugin.rules import Rule
from fedrt.plugin.weights import Weights

R = TypeVar("R", bound=Rule)
R_co = TypeVar("R_co", bound=Rule, covariant=True)
Split: TypeAlias = Literal["train", "validation"]


@dataclass(frozen=True)
class Trained(Generic[R_co]):
    """The result of local training."""

    start: Weights
    weights: Weights
    rule: R_co
    """The rule with its fields as training left them."""
    steps: int
    step_weight: float
    """How far a constant unit gradient would have moved a weight: `lr * steps` without momentum."""
    loss: float
    """The mean over steps of the batch's loss before the step."""
    progress: dict[str, Any]
    """The optimizer's memory, for `resume`. It may be kept in a state."""

    @property
    def update(self) -> Weights:
        return self.weights - self.start


@dataclass(frozen=True)
class Predictions:
    """A model's outputs on a whole split, with a row for each example."""

    logits: Tensor
    losses: Tensor
    labels: Tensor
    score: Callable[[], dict[str, Any]] = field(default=dict, repr=False)

    @property
    def outputs(self) -> Tensor:
        return self.logits

    @property
    def loss(self) -> float:
        return self.losses.mean().item()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The run's, by name. Without examples there are none."""
        return self.score()

    @property
    def accuracy(self) -> float | None:
        """In percent; None if it is not among the metrics."""
        return self.metrics.get("accuracy")


class Device(ABC):
    """A client's data and stored state. Test data is out of a method's reach."""

    id: int
    round: int
    size: int
    """The number of training examples."""
    state: dict[str, Any]
    """Kept between visits, and empty at the first. It may hold whatever a message may."""
    local: Local
    """The run's `local.*` settings, with this round's learning rate."""
    local_model: Weights | Mixture | None
    """What `eval=last_local` and the convergence curve score. `train` sets it to its result."""

    @overload
    async def train(self, model: Weights, rule: None = None, **options: Any) -> Trained[Rule]: ...

    @overload
    async def train(self, model: Weights, rule: R, **options: Any) -> Trained[R]: ...

    @abstractmethod
    async def train(self, model: Weights, rule: Rule | None = None, **options: Any) -> Trained[Any]:
        """Trains a copy of `model`, together with other devices that wait for the same work.

        `options` override `local`, such as `epochs=1`. There are four more:
            only: the part of `model` to train; the rest stays bit for bit as it is.
            extras: a tensor with a row for each training example, for `Batch.extras`.
            resume: an earlier `Trained.progress`, to go on with its optimizer and its next epoch.
            role: names another batch order. Calls in one round with one role have the same order.
        """

    @abstractmethod
    async def predict(self, model: Weights, split: Split = "train") -> Predictions:
        """One pass in evaluation mode."""

    @property
    @abstractmethod
    def initial(self) -> Weights:
        """Where personal models start: the first global model, or as `personal_init` says."""

    @abstractmethod
    def new_model(self, architecture: str = "") -> Weights:
        """This device's own random start for the run's model, or for another one by name."""

    @abstractmethod
    def random(self, purpose: str) -> np.random.Generator:
        """A stream that depends only on the seed, the round, this device and `purpose`."""

    @abstractmethod
    def examples(self, split: Split = "train") -> tuple[Tensor, Tensor]:
        """All inputs, as the model sees them, and their labels."""

    @abstractmethod
    def module(self, model: Weights) -> nn.Module:
        """A plain module with a copy of these weights, for a training loop of your own."""

    @abstractmethod
    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and labels that `train` would step on, for a training loop of your own."""
