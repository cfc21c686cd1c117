"""What every reader produces and the rest of fedrt consumes."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from fedrt.data.synthetic import Devices


@dataclass(frozen=True)
class Examples:
    """One split. The arrays are usually maps of a cache that all ranks on a host share."""

    inputs: NDArray[Any]
    """[examples, ...]: uint8 images as [channels, height, width], floats, or integer tokens."""
    labels: NDArray[Any]
    """int64 classes from 0 as [examples], or numbers as [examples, ...]."""
    owners: NDArray[Any] | None = None
    """Each example's natural client, as an index into `Dataset.client_names`."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    train: Examples
    test: Examples
    classes: int | None
    """The number of classes, or None unless each label is one."""
    client_names: tuple[str, ...] = ()
    devices: "Devices | None" = None
    """Set if examples are made on demand. A split can then be indexed, but never read whole."""
    vocabulary: int | None = None
    """The number of token ids when inputs are tokens, which reach the model as int64."""
    embedding: NDArray[Any] | None = None
    """Pretrained vectors for the tokens, as [vocabulary, width]."""
    scale: tuple[float, ...] = ()
    shift: tuple[float, ...] = ()
    """A model sees `stored * scale + shift`, by channel. Both are empty if it sees `stored`."""
    crop_padding: int = 0
    """Training images are padded with this many black pixels and cropped back at random."""
    flip: bool = False
    """Whether training images are mirrored at random."""
    transform: dict[str, Any] = field(default_factory=dict)
    """JSON data, saved with the model, on turning raw inputs and labels into the model's."""
    notes: tuple[str, ...] = ()
    """Choices made for the user, such as a test split. They are printed and recorded."""
    fitted: tuple[str, ...] = ()
    """The `data.*` options whose part of the transform or the model's shape came from the rows."""
    fingerprint: str = ""
    """A hash of the stored examples, which hosts and resumed runs compare."""
    target_shape: tuple[int, ...] = ()
    """The shape that each label was given in."""
    width: int | None = None
    """How many outputs a model that sizes itself gets, if the task has its own number."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def outputs(self) -> int:
        return self.width or self.classes or math.prod(self.train.labels.shape[1:])
