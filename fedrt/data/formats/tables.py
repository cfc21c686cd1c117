"""What all tables share: which column is what, and whether its cells are sound."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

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
_IDENTIFIER = re.compile(
    r"(?i:|#|no\.?|index|idx|row|key|unnamed: \d+|__index_level_\d+__|(.*[\W_])?(id|uuid|guid)"
    r"|id[\W_].*|(row|record|serial|case|sample)[\W_]?(no\.?|num|number)"
    r"|(.*[\W_])?(date|datetime|timestamp)([\W_].*)?"
    r"|(user|client|customer|patient|row|record|sample|subject)id)|.*[a-z](Id|ID)"
)


@dataclass(frozen=True)
class Roles:
    label: str
    client: str | None
    features: list[str]
    categorical: list[str]
    refuses_gaps: bool
    notes: list[str]

    @property
    def measured(self) -> list[str]:
        """The columns that are numbers if their cells allow it."""
        return [name for name in (*self.features, self.label) if name not in self.categorical]


def assign(header: Collection[str], reading: Reading, place: object) -> Roles:
    similar: dict[str, list[str]] = {}
    for name in header:
        similar.setdefault(loose(name), []).append(name)

    def lookup(name: str) -> str:
        found = similar.get(loose(name), [])
        if name in found or len(found) == 1:
            return name if name in found else found[0]
        raise unknown(f"column in {place}", name, found or list(header)[:200])

    def usual(names: Iterable[str]) -> list[str]:
        return [found for name in names for found in similar.get(loose(name), [])]

    if reading.label and loose(reading.label) not in similar:
        raise Unlabelled(*unknown(f"column in {place}", reading.label, list(header)[:200]).args)
    labels = [lookup(reading.label)] if reading.label else usual(LABELS)
    if len(labels) != 1:
        raise (InputError if labels else Unlabelled)(
            f"Set data.label to the column of {place} to predict: "
            f"{listed(labels or list(header), 50)}. If these are values, the file has no header: "
            "name its columns with data.columns."
        )
    label = labels[0]
    clients = [lookup(reading.client)] if reading.client else usual(_CLIENTS)
    client = next((name for name in clients if name != label or reading.client), None)
    notes = [] if reading.label else [f"Column '{label}' is the label."]
    notes += [f"Column '{client}' names the clients."] if client and not reading.client else []
    taken = {label, client, *map(lookup, reading.ignore or [])}
    if reading.features:
        features = list(dict.fromkeys(map(lookup, reading.features)))
        if label in features:
            raise InputError(f"'{label}' is the label, so it cannot be in data.features too.")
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
    return Roles(label, client, features, categorical, reading.missing == "refuse", notes)


def build(columns: dict[str, Array], roles: Roles, where: Callable[[int], str]) -> Raw:
    """`columns` holds numbers where the reader found them. `where` names a row for messages."""
    labels, owners = targets(columns, roles, where)
    first = columns[roles.features[0]]
    inputs: Array | Table
    if len(roles.features) == 1 and not roles.categorical and _are_sentences(first):
        inputs = first
        if roles.refuses_gaps:
            _refuse(cells.gaps(first), roles.features[0], first, where, _FILL)
    else:
        inputs = Table(
            {name: _feature(columns[name], name, roles, where) for name in roles.features}
        )
    return Raw(Rows(inputs, labels, owners), named=True, notes=tuple(roles.notes))


def targets(
    columns: dict[str, Array], roles: Roles, where: Callable[[int], str]
) -> tuple[Array, Array | None]:
    labels, owners = columns[roles.label], columns[roles.client] if roles.client else None
    absent = _empty(labels) if roles.label in roles.categorical else cells.gaps(labels)
    if is_text(labels) and roles.label not in roles.categorical and "+" not in labels:
        absent |= labels == "-"
    if absent.all():
        raise Unlabelled(f"{where(0)}, has no value in column '{roles.label}', nor has any other.")
    _refuse(absent, roles.label, labels, where, "Give those rows a label, or drop them")
    if roles.client and owners is not None:
        _refuse(_empty(owners), roles.client, owners, where, "Name their client, or drop them")
        if is_text(owners) and roles.client not in roles.categorical:
            _require_one_spelling(owners, roles.client, where)
    return _checked(labels, roles.label, roles, where), owners


def _empty(column: Array) -> Array:
    return np.asarray(column == "" if is_text(column) else np.isnan(column))


def _are_sentences(column: Array) -> bool:
    return is_text(column) and np.strings.count(column, " ").mean() >= 2


def _feature(column: Array, name: str, roles: Roles, where: Callable[[int], str]) -> Array:
    absent = cells.gaps(column)
    if roles.refuses_gaps:
        _refuse(absent, name, column, where, _FILL)
    if absent.all() and name not in roles.categorical:
        return np.full(len(column), np.nan)
    return _checked(column, name, roles, where)


def _checked(column: Array, name: str, roles: Roles, where: Callable[[int], str]) -> Array:
    if name in roles.categorical:
        whole = not is_text(column) and (np.nan_to_num(column) % 1 == 0).all()
        return np.strings.replace(column.astype(TEXT), ".0", "") if whole else column.astype(TEXT)
    if is_text(column):
        if name == roles.label or not cells.are_unique(len(set(column.tolist())), len(column)):
            _require_one_spelling(column, name, where)
        return column
    _refuse(np.abs(column) > np.finfo(np.float32).max, name, column, where, "Mend those cells")
    return column.astype(np.float64, copy=False)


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


def _refuse(bad: Array, name: str, column: Array, where: Callable[[int], str], remedy: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"{where(row)}, has no usable value in column '{name}' ('{column[row]}'; "
            f"{bad.sum():,} of {len(bad):,} rows). {remedy}."
        )
