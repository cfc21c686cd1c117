"""Examples that stay in the user's dataset until a batch needs them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.base.inputs import each_input

Draw = int | str
"""Which of an example's random variants is meant. A step's number comes from the run's seed."""
USUAL: Draw = "usual"
"""The variant that everything but a training step sees."""


@dataclass(frozen=True)
class Lazy:
    """It stands where an array of inputs would, with the shape and the type of the first input."""

    fetch: Callable[[Sequence[int], Sequence[Draw]], tuple[Any, NDArray[Any]]]
    """From indices of the dataset, and a draw for each, to arrays of inputs and their labels."""
    indices: NDArray[np.int64]
    labels: NDArray[Any]
    """As the dataset gives them, before any numbering."""
    sample: Any
    """The inputs of a few examples."""
    digest: str
    """Of the examples that have been read."""
    random: bool
    repeats: bool
    """Whether a draw is the same whenever it is read."""
    collate: Callable[[list[Any]], Any] | None
    """From examples to inputs, if the user's function makes the batches. Shapes may then differ."""
    as_given: bool
    """Whether the inputs reach the model as they are, not as one array that we scale or crop."""
    outlined: tuple[int, ...] | None = None
    """The shape of a label, if `labels` holds only an outline of each."""
    encode: Callable[[Any], Any] = lambda inputs: inputs

    @property
    def collated(self) -> bool:
        return self.collate is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *each_input(self.sample)[0].shape[1:]

    @property
    def dtype(self) -> Any:
        return each_input(self.sample)[0].dtype

    @property
    def example_bytes(self) -> int:
        """Near enough, as a model sees the inputs and a loss the label."""
        arrays = each_input(self.sample)
        inputs = sum(own.size * max(own.itemsize, 4) for own in arrays) // len(arrays[0])
        return int(inputs + 8 * math.prod(self.outlined or self.labels.shape[1:]))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: NDArray[Any]) -> "Lazy":
        return replace(self, indices=self.indices[rows], labels=self.labels[rows])

    def encoded(self, encode: Callable[[Any], Any]) -> "Lazy":
        return replace(self, sample=encode(self.sample), encode=encode)

    def read(self, rows: NDArray[Any], draws: Sequence[Draw] = ()) -> tuple[Any, NDArray[Any]]:
        inputs, labels = self.fetch(self.indices[rows].tolist(), draws or [USUAL] * len(rows))
        return self.encode(inputs), labels
