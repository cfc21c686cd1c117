"""The reader of each kind of file, and what several files of a kind are to each other."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedrt.base.errors import InputError
from fedrt.data.files import blame
from fedrt.data.formats import (
    delimited,
    groups,
    leaf,
    names,
    npz,
    parquet,
    pfllib,
    plays,
    published,
    sent140,
    tff,
    workbooks,
)
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading
from fedrt.data.unlabelled import Unlabelled

TABLES = {"table", "parquet", "workbook"}
_CLIENTS = TABLES | {"npz", "hdf5"}
_ONE_BY_ONE: dict[str, Callable[[Path, Reading], Raw]] = {
    "npz": npz.read,
    "table": delimited.read,
    "parquet": parquet.read,
    "json": leaf.read,
    "hdf5": tff.read,
    "pfllib": pfllib.read,
    "sent140": sent140.read,
    "pickle": published.cifar,
    "matlab": published.svhn,
    "libsvm": published.usps,
}
_TOGETHER: dict[str, Callable[[list[Path], Reading], Raw]] = {
    "npy": npz.read_loose,
    "play": plays.read,
    "idx": published.idx,
}
KINDS = {*_ONE_BY_ONE, *_TOGETHER, "workbook"}


def read(kinds: dict[Path, str], reading: Reading, split: names.Split | None) -> Raw:
    """The files are of one kind, or all tables."""
    sorts = set(kinds.values())
    for option, needs in (("sheets", {"workbook"}), ("columns", {"workbook", "table"})):
        if getattr(reading, option) and not sorts & needs:
            raise InputError(f"data.{option} does not apply to {min(kinds)}. Remove it.")
    if together := _TOGETHER.get(min(sorts)):
        return replace(together(list(kinds), reading), used=tuple(kinds))
    parts = _each(kinds, reading)
    stems, raws, paths = list(map(names.stem, parts)), list(parts.values()), list(parts)
    if sorts <= {"parquet", "hdf5"} and len(parts) > 1 and names.are_shards(stems):
        return groups.pooled(raws, paths, reading).noting("The numbered files are pooled.")
    if sorts <= _CLIENTS:
        return groups.as_clients(raws, names.clients(stems, split), paths, reading, "file")
    return groups.pooled(raws, paths, reading)


def _each(kinds: dict[Path, str], reading: Reading) -> dict[Path, Raw]:
    others = {names.stem(path) for path in kinds if kinds[path] != "workbook"}
    parts, faults = {}, []
    for path, kind in kinds.items():
        with blame(path):
            try:
                if kind != "workbook":
                    parts[path] = _ONE_BY_ONE[kind](path, reading)
                elif not others:
                    parts[path] = workbooks.read(path, reading, as_clients=len(kinds) == 1)
                elif names.stem(path) not in others:
                    # Beside other tables, a workbook may be the source of one, or a code book.
                    with suppress(Unlabelled):
                        parts[path] = workbooks.read(path, reading, as_clients=False)
            except Unlabelled as error:
                faults.append(error)
    if faults:
        raise InputError(faults[0]) if parts else faults[0]
    return {path: replace(raw, used=(*raw.used, path)) for path, raw in parts.items()}
