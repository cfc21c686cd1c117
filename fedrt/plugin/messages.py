"""What travels between the two halves of a method.

A message holds `Weights`, tensors, numbers, strings, None, and lists, tuples and dicts of these.
Tensors and numbers are payload: a number takes 8 bytes, and a bool tensor a bit an element.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fedrt.plugin.weights import Weights

Upload: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Mean:
    """An upload that the server needs only as a weighted mean over clients."""

    value: Any
    weight: float | None = None
    """By default, the device's number of training examples."""


@dataclass(frozen=True)
class Sum:
    """An upload that the server needs only as a sum over clients."""

    value: Any


@dataclass(frozen=True)
class Each:
    """A download that differs by client: a mapping or a function from the client's id."""

    values: Mapping[int, Any] | Callable[[int], Any]

    def __getitem__(self, client: int) -> Any:
        return self.values(client) if callable(self.values) else self.values[client]


@dataclass
class Reply:
    """The uploads of one exchange, by name.

    A `Mean` or a `Sum` arrives as one value. Anything else arrives as a dict from client to value,
    in the order of the ids. A name that nobody uploaded is absent.
    """

    clients: list[int]
    """Those that answered. Some of those that were asked may have dropped out."""
    values: dict[str, Any] = field(default_factory=dict)
    round: int = 0
    """When they were asked."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            raise KeyError(f"No client uploaded '{name}'; the reply has {sorted(self.values)}.")
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values


@dataclass(frozen=True)
class Mixture:
    """A personal model that predicts with the mean of its members' probabilities or values."""

    members: list[Weights]
    shares: list[float]
