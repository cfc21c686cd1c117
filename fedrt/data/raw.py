"""What a reader finds in a file, before labels are numbered and a test split is made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrt.base.errors import InputError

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
    inputs: Array | Windows | Table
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
    named: bool = False
    """Whether the format has named columns or arrays for `data.label` to choose from."""
    ready: bool = False
    """Whether inputs are laid out and scaled for a model already."""
    transform: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def is_text(array: Array) -> bool:
    return array.dtype.kind in "TU"


def owned_by(name: str, count: int) -> Array:
    return np.full(count, name, TEXT)


def merge(parts: Sequence[Raw], places: Sequence[object]) -> Raw:
    """Several files or clients as one. `places` names them for messages."""
    tested = [(p.test, place) for p, place in zip(parts, places, strict=True) if p.test is not None]
    return replace(
        next((part for part in parts if len(part.train)), parts[0]),
        train=_join([part.train for part in parts], places),
        test=_join(*zip(*tested, strict=True)) if tested else None,
        vocabulary=max(part.vocabulary or 0 for part in parts) or None,
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def with_test(train: Raw, test: Raw) -> Raw:
    return replace(
        train,
        test=test.train if test.test is None else test.test,
        vocabulary=max(train.vocabulary or 0, test.vocabulary or 0) or None,
        notes=train.notes + test.notes,
    )


def _join(parts: Sequence[Rows], places: Sequence[object]) -> Rows:
    filled = [(part, place) for part, place in zip(parts, places, strict=True) if len(part)]
    if len(filled) < 2:
        return filled[0][0] if filled else parts[0]
    for part, place in filled[1:]:
        require_alike(filled[0][0], part, filled[0][1], place)
    for part, place in filled:
        if len(part.inputs) != len(part):
            raise InputError(
                f"{place} has {len(part.inputs):,} inputs but {len(part):,} labels. Mend the file."
            )
    parts = [part for part, _ in filled]
    owners = [part.owners.astype(TEXT) for part in parts if part.owners is not None]
    return Rows(
        _join_inputs([part.inputs for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate(owners) if owners else None,
    )


def require_alike(first: Rows, second: Rows, here: object, there: object) -> None:
    ours, theirs = _traits(first), _traits(second)
    if ours != theirs:
        raise InputError(
            f"{here} has {', '.join(sorted(ours - theirs)[:5]) or 'no such thing'}, but {there} "
            f"has {', '.join(sorted(theirs - ours)[:5]) or 'no such thing'}. Make them agree"
            + (", or list the column in data.categorical." if _is_table(first) else ".")
        )


def _is_table(rows: Rows) -> bool:
    return isinstance(rows.inputs, Table)


def _traits(rows: Rows) -> set[str]:
    def kind(array: Array | Windows) -> str:
        return "text" if array.dtype.kind in "TU" else "numbers"

    traits = {f"labels that are {kind(rows.labels)}"}
    if rows.labels.ndim > 1:
        traits.add(f"labels of shape {rows.labels.shape[1:]}")
    if rows.owners is not None:
        traits.add("clients")
    if isinstance(rows.inputs, Table):
        return traits | {f"a column '{n}' of {kind(c)}" for n, c in rows.inputs.columns.items()}
    return traits | {f"inputs of shape {rows.inputs.shape[1:]} that are {kind(rows.inputs)}"}


def _join_inputs(parts: list[Any]) -> Array | Windows | Table:
    first = parts[0]
    if isinstance(first, Table):
        return Table(
            {n: np.concatenate([part.columns[n] for part in parts]) for n in first.columns}
        )
    if isinstance(first, Windows):
        offsets = np.cumsum([0] + [len(part.text) for part in parts[:-1]])
        starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
        text = np.concatenate([part.text for part in parts])
        return Windows(text, np.concatenate(starts), first.width)
    return np.concatenate(parts)
