"""Several files or sheets of one split: each a client, or all the parts of one whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedrt.base.errors import InputError
from fedrt.data.merging import merge, require_one_spelling
from fedrt.data.raw import Raw, Rows, owned_by
from fedrt.data.reading import Reading


def pooled(parts: Sequence[Raw], places: Sequence[object], reading: Reading) -> Raw:
    filled = {place: p.train for p, place in zip(parts, places, strict=True) if len(p.train)}
    if len(filled) > 1:
        require_one_spelling(list(filled.values()), list(filled), reading)
    return merge(parts, places)


def as_clients(
    parts: Sequence[Raw], names: list[str], places: Sequence[object], reading: Reading, unit: str
) -> Raw:
    """Parts that name their own clients keep them."""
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

    return replace(pooled(list(map(named, parts, names)), places, reading), name="")
