"""What a reader finds in a file, before labels are numbered and a test split is made."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.data.lazy import Lazy

Array = NDArray[Any]
TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class Windows:
    """Runs of `width` tokens that overlap in one text. Indexing copies only the rows asked for."""

    text: Array
    starts: Array
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.text.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Array:
        positions = np.asarray(self.starts[rows])[..., None] + np.arange(self.width)
        return np.asarray(self.text[positions])


@dataclass(frozen=True)
class Table:
    """Columns of numbers or text by name. Their encoding waits for the test split."""

    columns: dict[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


@dataclass(frozen=True)
class Rows:
    inputs: Array | Windows | Table | Lazy
    """An array of text holds one sentence for each example."""
    labels: Array
    owners: Array | None = None
    """The name of each example's client."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array) -> "Rows":
        inputs = self.inputs
        if isinstance(inputs, Windows):
            inputs = Windows(inputs.text, inputs.starts[rows], inputs.width)
        elif isinstance(inputs, Table):
            inputs = Table({name: column[rows] for name, column in inputs.columns.items()})
        elif isinstance(inputs, Lazy):
            inputs = inputs.take(rows)
        else:
            inputs = inputs[rows]
        return Rows(inputs, self.labels[rows], None if self.owners is None else self.owners[rows])


@dataclass(frozen=True)
class Raw:
    train: Rows
    test: Rows | None = None
    classes: int | None = None
    """Set where the format fixes how many classes there are, present or not."""
    vocabulary: int | None = None
    label_names: tuple[str, ...] = ()
    """What the labels from 0 stand for, where the format says."""
    empty_clients: tuple[str, ...] = ()
    named: bool = False
    """Whether the format has named columns or arrays for `data.label` to choose from."""
    ready: bool = False
    """Whether inputs are laid out and scaled for a model already."""
    unpaired: bool = False
    """Whether training and test clients have the same numbers, but nothing else in common."""
    bits: int = 0
    """How many bits the brightest pixel of any 16-bit training image needs."""
    name: str = ""
    """That of the only file, which may turn out to be a client's."""
    used: tuple[Path, ...] = ()
    """The files and whole folders that were read."""
    transform: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "Raw":
        return replace(self, notes=(*self.notes, *notes))


def is_text(array: Array) -> bool:
    return array.dtype.kind in "TU"


def owned_by(name: str, count: int) -> Array:
    return np.full(count, name, TEXT)
