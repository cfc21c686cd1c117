"""The reader of each kind of file, and what several files of a kind are to each other."""

from collections.abc import Callable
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
from fedrt.data.formats.headers import NoHeader
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading
from fedrt.data.unlabelled import Unlabelled

TABLES = {"table", "parquet", "workbook"}
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx", ".xls"}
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
    may_be_shards = sorts <= {"parquet", "hdf5"} and len(parts) > 1 and reading.names == "auto"
    if may_be_shards and names.are_shards(stems):
        return groups.pooled(raws, paths, reading).noting("The numbered files are pooled.")
    if sorts <= _CLIENTS:
        return groups.as_clients(raws, stems, split, paths, reading, "file")
    return groups.pooled(raws, paths, reading)


def _each(kinds: dict[Path, str], reading: Reading) -> dict[Path, Raw]:
    parts: dict[Path, Raw] = {}
    faults: dict[Path, InputError] = {}
    for path, kind in kinds.items():
        with blame(path):
            try:
                if kind == "workbook":
                    parts[path] = workbooks.read(path, reading, as_clients=len(kinds) == 1)
                else:
                    parts[path] = _ONE_BY_ONE[kind](path, reading)
            except (NoHeader, Unlabelled) as error:
                faults[path] = error
    # A file without the label is a client gone wrong, unless it is of a sort for notes and lists.
    expected = TABLE_SUFFIXES | {path.suffix.lower() for path in parts}
    for path, fault in faults.items():
        if not parts:
            raise fault
        if path.suffix.lower() in expected and kinds[path] != "workbook":
            raise InputError(fault)
    books = [path for path in parts if kinds[path] == "workbook"]
    if others := {names.stem(p): raw for p, raw in parts.items() if p not in books and books}:
        # Beside other tables, a workbook may be the source of one, or a code book.
        first, known = next(iter(others.values())), groups.rows_of(*others.values())
        for path in books:
            is_copy = names.stem(path) in others or groups.repeats(parts[path], known)
            if is_copy or not groups.are_related(parts[path], first):
                del parts[path]
    elif strays := [fault for path, fault in faults.items() if kinds[path] == "workbook" and books]:
        raise InputError(strays[0])
    return {path: replace(raw, used=(*raw.used, path)) for path, raw in parts.items()}
