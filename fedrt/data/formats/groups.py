"""Several files or sheets of one split: each a client, or all the parts of one whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedrt.base.errors import InputError
from fedrt.data.formats.names import Split, clients, mentions_test
from fedrt.data.merging import agreeing, merge
from fedrt.data.raw import TEXT, Array, Raw, Rows, Table, owned_by
from fedrt.data.reading import Reading
from fedrt.data.spelling import loose, note

# Two tables may share fewer rows than this by chance.
_COINCIDENCES = 30


def pooled(parts: Sequence[Raw], places: Sequence[object], reading: Reading) -> Raw:
    """Merged, once their training rows agree."""
    parts, filled = list(parts), [index for index, part in enumerate(parts) if len(part.train)]
    if len(filled) > 1:
        agreed = agreeing([parts[i].train for i in filled], [places[i] for i in filled], reading)
        for index, rows in zip(filled, agreed, strict=True):
            parts[index] = replace(parts[index], train=rows)
    return merge(parts, places)


def as_clients(
    parts: Sequence[Raw],
    stems: list[str],
    split: Split | None,
    places: Sequence[object],
    reading: Reading,
    unit: str,
) -> Raw:
    """Parts that name their own clients keep them."""
    names = clients(stems, split)
    if len(parts) == 1:
        return replace(parts[0], name=names[0])
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        first, second, *_ = (p for p, name in zip(places, names, strict=True) if name == twice[0])
        raise InputError(f"{first} and {second} are both '{twice[0]}'. Rename or remove one.")

    def named(raw: Raw, name: str) -> Raw:
        def owned(rows: Rows) -> Rows:
            return replace(rows, owners=owned_by(name, len(rows)))

        if raw.train.owners is not None:
            return raw
        raw = replace(raw, train=owned(raw.train), test=raw.test and owned(raw.test))
        return raw.noting(f"A {unit} is a client.")

    raw = replace(pooled(list(map(named, parts, names)), places, reading), name="")
    doubtful = filter(mentions_test, names if not split and reading.names == "auto" else ())
    return raw.noting(*note("These train too, as data.test_path does not name them", doubtful))


def rows_of(*parts: Raw) -> set[int]:
    """A hash of each distinct row of the tables."""
    found: set[int] = set()
    for part in parts:
        if columns := _columns(part):
            # NaN equals nothing, so it is spelt out.
            cells = (columns[name].astype(TEXT).tolist() for name in sorted(columns))
            found.update(map(hash, zip(*cells, strict=True)))
    return found


def repeats(part: Raw, known: set[int]) -> bool:
    own = rows_of(part)
    return len(own & known) >= max(_COINCIDENCES, min(len(own), len(known)) / 2)


def are_related(first: Raw, second: Raw) -> bool:
    """A code book, though it may have a column called label, shares no feature with the data."""
    ours, theirs = _columns(first), _columns(second)
    return not (ours or theirs) or not ours.keys().isdisjoint(theirs)


def _columns(part: Raw) -> dict[str, Array]:
    inputs = part.train.inputs
    return {loose(n): c for n, c in inputs.columns.items()} if isinstance(inputs, Table) else {}
