"""The columns of a table whose rows need no label: a file, or one of Python's many forms."""

import io
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.files import blame, open_text
from fedrt.data.formats import delimited, parquet, workbooks
from fedrt.data.formats.headers import NoHeader
from fedrt.data.formats.sniff import kind_of
from fedrt.data.formats.tables import LABELS, Names
from fedrt.data.frames import flattened
from fedrt.data.holdings import is_from
from fedrt.data.raw import Array
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, loose

PLACE = "the rows"


@dataclass(frozen=True)
class Frame:
    names: Names
    cells: Callable[[str], Array]
    """A column by its own name: numbers, text, or objects of both sorts."""
    where: Callable[[int], str]
    separator: str = ","

    def column(self, name: str) -> Array:
        if not self.names.like(name):
            raise InputError(
                f"The model needs the column '{name}', which is not in {self.names.place}. Add it, "
                f"with gaps where it is unknown. Found: {listed(list(self.names.header))}."
            )
        return self.cells(self.names.lookup(name))


def read(rows: Any, features: list[str], reading: Reading) -> Frame:
    """`features` are the columns that will be asked for, in the model's order."""
    if isinstance(rows, str | Path):
        return _from_file(Path(rows).expanduser(), features, reading)
    found = _by_name(rows, features, reading)
    if len(lengths := {len(column) for column in found.values()}) > 1:
        raise InputError(f"The columns have {listed(sorted(lengths))} rows. Make them agree.")
    if not any(lengths):
        raise InputError("There are no rows to predict. Give at least one.")
    return Frame(
        Names(found, PLACE), lambda name: _cells(found[name]), "The row at index {}".format
    )


def _layouts(features: list[str], reading: Reading) -> list[list[str]]:
    """What columns without names may be, if the training data had none either."""
    if not (columns := reading.columns):
        return []
    labels = set(map(loose, reading.labels or LABELS)) - set(map(loose, features))
    return [columns, [name for name in columns if loose(name) not in labels]]


def _from_file(path: Path, features: list[str], reading: Reading) -> Frame:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of one table, or its rows.")
    kind = kind_of(path)
    with blame(path):
        if kind == "parquet":
            if not len(table := parquet.table_of(path)):
                raise InputError(f"{path} has no rows. Check the file.")
            return Frame(
                Names(table.column_names, path),
                lambda name: parquet.cells_of(table[name]),
                lambda row: f"{path}, row {row + 1}",
            )
        if kind == "workbook":
            return _from_workbook(path, features, reading)
        if kind not in ("table", "text", "play", "sent140"):
            raise InputError(f"{path} is no table with rows. Give CSV, parquet or a workbook.")
        with open_text(path) as file:
            return _from_lines(list(file), features, reading, path)


def _from_workbook(path: Path, features: list[str], reading: Reading) -> Frame:
    frames, faults = {}, []
    for name, text in workbooks.sheets(path, reading.model_copy(update={"sheets": None}))[
        0
    ].items():
        try:
            lines = list(io.StringIO(text))
            frames[name] = _from_lines(lines, features, reading, f"{path}, sheet '{name}'")
        except NoHeader as error:
            faults.append(error)
    if not frames:
        raise InputError(faults[0] if faults else f"{path} has only empty sheets. Check the file.")
    if len(frames) > 1:
        raise InputError(f"{path} has rows in the sheets {listed(list(frames))}. Keep just one.")
    return next(iter(frames.values()))


def _from_lines(lines: list[str], features: list[str], reading: Reading, place: object) -> Frame:
    separator, numbers, found = delimited.unlabelled(
        lines, features, _layouts(features, reading), place
    )
    return Frame(
        Names(found, place),
        found.__getitem__,
        lambda row: f"{place}, line {numbers[row]}",
        separator,
    )


def _by_name(rows: Any, features: list[str], reading: Reading) -> Mapping[str, Any]:
    rows = flattened(rows) if is_from(rows, "pandas", "DataFrame") else rows
    fields = getattr(getattr(rows, "dtype", None), "names", None)
    names = fields or getattr(rows, "column_names", getattr(rows, "columns", None))
    if names is not None:
        if len(set(names)) < len(names):
            raise InputError("The rows have a column's name twice. Rename one.")
        return {str(name): rows[name] for name in names}
    # One column of a DataFrame has keys too, which are not its name.
    if hasattr(rows, "keys") and (isinstance(rows, Mapping) or _has_any(rows.keys(), features)):
        found = {str(name): cell for name, cell in rows.items()}
        several = {name: cell for name, cell in found.items() if _is_several(cell)}
        if not _has_any(several, features) and len(several) < len(found):
            return {name: [cell] for name, cell in found.items()}
        if _has_any(found.keys() - several.keys(), features):
            raise InputError("Give one value for each column, or a list of values for each.")
        return several
    if not _is_several(rows):
        raise InputError(
            f"A {type(rows).__name__} holds no rows. Give a DataFrame, a list of dicts, or a path."
        )
    if getattr(rows, "ndim", 1) == 2:
        return dict(zip(_in_order(rows.shape[1], features, reading), rows.T, strict=True))
    rows = _listed(rows)
    if all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        for name in (name for name in names if _has_any([name], features)):
            if lacking := [index for index, row in enumerate(rows) if name not in row]:
                raise InputError(
                    f"The row at index {lacking[0]} has no '{name}'. Add it, as None for a gap."
                )
        return {str(name): [row.get(name) for row in rows] for name in names}
    if not any(map(_is_several, rows)) and len(features) == 1:
        return {features[0]: rows}
    if not all(map(_is_several, rows)) or len(set(map(len, rows))) > 1:
        raise InputError("The rows are not all of one length. Give a list of rows, even for one.")
    columns = zip(*map(_listed, rows), strict=True)
    return dict(zip(_in_order(len(rows[0]), features, reading), columns, strict=True))


def _has_any(names: Any, features: list[str]) -> bool:
    return not set(map(loose, features)).isdisjoint(loose(str(name)) for name in names)


def _in_order(width: int, features: list[str], reading: Reading) -> list[str]:
    # The order of data.features need not be that of the training file.
    is_plain = len(reading.features or ()) < 2
    layouts = [*_layouts(features, reading), *([features] if is_plain else [])]
    if found := next((names for names in layouts if len(names) == width), None):
        return found
    raise InputError(
        f"The rows have {width} values and no names, so it is unclear which is which. Give a "
        f"DataFrame or dicts with these columns: {listed(features, 50)}."
    )


def _is_several(value: Any) -> bool:
    is_ordered = hasattr(value, "__len__") and not isinstance(value, str | bytes | Set)
    return is_ordered and getattr(value, "ndim", 1) > 0


def _listed(values: Any) -> list[Any]:
    return list(getattr(values, "to_pylist", getattr(values, "tolist", lambda: values))())


def _cells(values: Any) -> Array:
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"A column has shape {list(values.shape)}. Give one value for each row.")
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "if":
        return np.asarray(values)
    return np.fromiter(_listed(values), object, len(values))
