"""The population and the global model, as the server half of a method sees them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

import numpy as np

from fedrt.plugin.device import Device
from fedrt.plugin.local import Local
from fedrt.plugin.messages import Reply, Upload
from fedrt.plugin.weights import Weights

T = TypeVar("T")
Procedure = Callable[..., Coroutine[Any, Any, Upload | None]]


class Federation(ABC):
    round: int
    """From 1; 0 during `Algorithm.setup`."""
    rounds: int
    model: Weights
    state: dict[str, Any]
    """Kept between rounds and saved with the run. It may hold whatever a message may."""
    local: Local
    """The run's `local.*` settings, with this round's learning rate."""
    population: int
    """The number of clients that can be sampled: those with training data, less the newcomers."""
    cohort: int
    """The number of clients a round."""
    private: bool = False
    """Whether privacy hides the cohort: `sample()` can then only be handed to `ask`."""

    @property
    @abstractmethod
    def seconds(self) -> float:
        """The simulated clock. It stands still unless `devices` is set."""

    @abstractmethod
    def sample(self, count: int | None = None, busy: Collection[int] | None = None) -> list[int]:
        """This round's cohort, drawn uniformly, in id order. It is the same for every method.

        With `busy`, each call draws anew, among the available clients outside it.
        """

    def everyone(self) -> list[int]:
        return self.sample(self.population)

    @abstractmethod
    def size(self, client: int) -> int:
        """A client's number of training examples."""

    @abstractmethod
    def initial(self, client: int) -> Weights:
        """A client's `Device.initial`. It follows from the seed, so it need not be sent."""

    @abstractmethod
    def ask(self, procedure: Procedure, clients: Iterable[int], /, **download: Any) -> Reply:
        """Runs `procedure(device, **download)`, an async method of the algorithm, on clients.

        If none of them answers, the round ends here.
        """

    @abstractmethod
    def dispatch(
        self, procedure: Procedure, clients: Iterable[int], /, **download: Any
    ) -> dict[str, Any]:
        """The first half of `ask`. Its result is plain data, which may wait in `state`."""

    @abstractmethod
    def collect(self, pending: dict[str, Any]) -> Reply:
        """The second half of `ask`, which does the work."""

    @abstractmethod
    def collect_first(self, pendings: list[dict[str, Any]]) -> Reply:
        """Takes from the list, and collects, the dispatch that ends first in simulated time."""

    @abstractmethod
    def record(self, **figures: Any) -> None:
        """Adds plain JSON data to this round's line of rounds.jsonl."""

    @abstractmethod
    def new_model(self, purpose: str, architecture: str = "") -> Weights:
        """An independent random start, which depends only on the seed and `purpose`."""

    @abstractmethod
    def random(self, purpose: str) -> np.random.Generator:
        """A stream that depends only on the seed, the round and `purpose`."""

    @property
    @abstractmethod
    def unlabelled(self) -> Device:
        """The server's own examples (`partition.unlabelled`) as a device. Its labels are all 0."""

    @property
    @abstractmethod
    def pooled(self) -> Device:
        """Every client's examples as one device on the server, for baselines."""

    @abstractmethod
    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Finishes work on a server's device, such as `fed.run(fed.pooled.train(model))`."""
