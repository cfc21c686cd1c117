"""What all tables share: which column is what, and whether its cells are sound."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrt.base.errors import InputError, unknown
from fedrt.data.formats import cells
from fedrt.data.raw import TEXT, Array, Raw, Rows, Table, is_text
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, loose, meaning
from fedrt.data.unlabelled import Unlabelled

MAX_COLUMNS = 200_000
LABELS = ("label", "labels", "target", "class", "y", "fine_label", "character")
_CLIENTS = ("client", "client_id", "writer_id", "character_id")
_FILL = "Fill them in, or set data.missing=median or drop"
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "t", "1"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "0"), 0.0),
}
_IDENTIFIER = re.compile(
    r"(?i:|#|no\.?|index|idx|row|key|unnamed: \d+|__index_level_\d+__|(.*[\W_])?(id|uuid|guid)"
    r"|id[\W_].*|(row|record|serial|case|sample)[\W_]?(no\.?|num|number)"
    r"|(.*[\W_])?(date|datetime|timestamp)([\W_].*)?"
    r"|(user|client|customer|patient|row|record|sample|subject)id)|.*[a-z](Id|ID)"
)


@dataclass(frozen=True)
class Roles:
    labels: list[str]
    client: str | None
    features: list[str]
    categorical: list[str]
    refuses_gaps: bool
    notes: list[str]

    @property
    def measured(self) -> list[str]:
        """The columns that are numbers if their cells allow it."""
        return [name for name in (*self.features, *self.labels) if name not in self.categorical]

    @property
    def targets(self) -> list[str]:
        return [*self.labels, *([self.client] if self.client else [])]

    @property
    def transform(self) -> dict[str, Any]:
        return {"labels": self.labels} if len(self.labels) > 1 else {}


class Names:
    """A table's columns, found whatever their case and spacing."""

    def __init__(self, header: Collection[str], place: object) -> None:
        self.header, self.place = header, place
        self._similar: dict[str, list[str]] = {}
        for name in header:
            self._similar.setdefault(loose(name), []).append(name)

    def like(self, *names: str) -> list[str]:
        return [found for name in names for found in self._similar.get(loose(name), [])]

    def lookup(self, name: str) -> str:
        found = self.like(name)
        if name in found or len(found) == 1:
            return name if name in found else found[0]
        raise self.unknown(name)

    def unknown(self, name: str) -> InputError:
        return unknown(f"column in {self.place}", name, self.like(name) or list(self.header)[:200])


def assign(header: Collection[str], reading: Reading, place: object) -> Roles:
    names = Names(header, place)
    lookup = names.lookup
    # On the command line, a name in brackets reads as a list.
    asked = reading.labels
    asked = asked if not asked or names.like(*asked) else names.like(f"[{','.join(asked)}]")
    if reading.labels and not asked:
        raise Unlabelled(*names.unknown(reading.labels[0]).args)
    labels = list(map(lookup, asked)) or names.like(*LABELS)
    if len(set(labels)) < len(labels):
        raise InputError("data.label has a column twice. List each once.")
    if not reading.labels and len(labels) != 1:
        raise (InputError if labels else Unlabelled)(
            f"Set data.label to the column of {place} to predict: "
            f"{listed(labels or list(header), 50)}. If these are values, the file has no header: "
            "name its columns with data.columns."
        )
    clients = [lookup(reading.client)] if reading.client else names.like(*_CLIENTS)
    client = next((name for name in clients if name not in labels or reading.client), None)
    notes = [] if reading.label else [f"Column '{labels[0]}' is the label."]
    notes += [f"Column '{client}' names the clients."] if client and not reading.client else []
    taken = {*labels, client, *map(lookup, reading.ignore or [])}
    if reading.features:
        features = list(dict.fromkeys(map(lookup, reading.features)))
        if both := [label for label in labels if label in features]:
            raise InputError(f"'{both[0]}' is the label, so it cannot be in data.features too.")
    else:
        identifiers = [n for n in header if n not in taken and _IDENTIFIER.fullmatch(n)]
        features = [name for name in header if name not in taken and name not in identifiers]
        notes += [
            f"Column '{name}' is left out as an id or a date. data.features can bring it back."
            for name in identifiers
        ]
    if not features:
        raise InputError(f"{place} has no column left to learn from. {' '.join(notes)}")
    categorical = list(map(lookup, reading.categorical or []))
    return Roles(labels, client, features, categorical, reading.missing == "refuse", notes)


def build(columns: dict[str, Array], roles: Roles, where: Callable[[int], str]) -> Raw:
    """`columns` holds numbers where the reader found them. `where` names a row for messages."""
    labels, owners = targets(columns, roles, where)
    first = columns[roles.features[0]]
    inputs: Array | Table
    transform = roles.transform
    if len(roles.features) == 1 and not roles.categorical and _are_sentences(first):
        inputs, transform = first, transform | {"column": roles.features[0]}
        if roles.refuses_gaps:
            refuse(cells.gaps(first), roles.features[0], first, where, _FILL)
    else:
        inputs = Table(
            {name: _feature(columns[name], name, roles, where) for name in roles.features}
        )
    return Raw(Rows(inputs, labels, owners), named=True, transform=transform).noting(*roles.notes)


def targets(
    columns: dict[str, Array], roles: Roles, where: Callable[[int], str]
) -> tuple[Array, Array | None]:
    absent = {name: _unlabelled(columns[name], name in roles.categorical) for name in roles.labels}
    if all(own.all() for own in absent.values()):
        raise Unlabelled(
            f"{where(0)}, has no value in column '{roles.labels[0]}', nor has any other."
        )
    for name, own in absent.items():
        refuse(own, name, columns[name], where, "Give those rows a label, or drop them")
    owners = columns[roles.client] if roles.client else None
    if roles.client and owners is not None:
        refuse(_empty(owners), roles.client, owners, where, "Name their client, or drop them")
        if is_text(owners) and roles.client not in roles.categorical:
            _require_one_spelling(owners, roles.client, where)
    if len(roles.labels) == 1:
        return _checked(columns[roles.labels[0]], roles.labels[0], roles, where), owners
    return np.stack([_answers(columns[name], name, where) for name in roles.labels], 1), owners


def in_range(column: Array, name: str, where: Callable[[int], str]) -> Array:
    refuse(np.abs(column) > np.finfo(np.float32).max, name, column, where, "Mend those cells")
    return column.astype(np.float64, copy=False)


def _unlabelled(labels: Array, is_categorical: bool) -> Array:
    if is_categorical:
        return _empty(labels)
    return cells.gaps(labels) | (is_text(labels) and "+" not in labels and labels == "-")


def _answers(column: Array, name: str, where: Callable[[int], str]) -> Array:
    """One of several labels, as numbers."""
    if not is_text(column):
        return in_range(column, name, where)
    values = np.array([_ANSWERS.get(cell.lower(), np.nan) for cell in column.tolist()])
    remedy = "Each of several labels is a number, yes or no, or true or false"
    refuse(np.isnan(values), name, column, where, remedy)
    return values


def _empty(column: Array) -> Array:
    return np.asarray(column == "" if is_text(column) else np.isnan(column))


def _are_sentences(column: Array) -> bool:
    return is_text(column) and np.strings.count(column, " ").mean() >= 2


def _feature(column: Array, name: str, roles: Roles, where: Callable[[int], str]) -> Array:
    absent = cells.gaps(column)
    if roles.refuses_gaps:
        refuse(absent, name, column, where, _FILL)
    if absent.all() and name not in roles.categorical:
        return np.full(len(column), np.nan)
    return _checked(column, name, roles, where)


def _checked(column: Array, name: str, roles: Roles, where: Callable[[int], str]) -> Array:
    if name in roles.categorical:
        whole = not is_text(column) and (np.nan_to_num(column) % 1 == 0).all()
        return np.strings.replace(column.astype(TEXT), ".0", "") if whole else column.astype(TEXT)
    if is_text(column):
        if name in roles.labels or not cells.are_unique(len(set(column.tolist())), len(column)):
            _require_one_spelling(column, name, where)
        return column
    return in_range(column, name, where)


def _require_one_spelling(column: Array, name: str, where: Callable[[int], str]) -> None:
    distinct = [cell for cell in dict.fromkeys(column.tolist()) if not cells.is_gap(cell)]
    spellings: dict[str, str] = {}
    for cell in distinct:
        if (first := spellings.setdefault(meaning(cell), cell)) != cell:
            raise InputError(
                f"{where(int((column == cell).argmax()))}, has '{cell}' in column '{name}', and "
                f"an earlier row has '{first}'. Spell them alike, or list the column in "
                "data.categorical if they differ."
            )


def refuse(bad: Array, name: str, column: Array, where: Callable[[int], str], remedy: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"{where(row)}, has no usable value in column '{name}' ('{column[row]}'; "
            f"{bad.sum():,} of {len(bad):,} rows). {remedy}."
        )
