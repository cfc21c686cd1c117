"""Parquet: a table, or a column of images or vectors as Hugging Face stores them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.formats import cells, images, tables
from fedrt.data.raw import TEXT, Array, Raw, Rows, is_text
from fedrt.data.reading import Reading
from fedrt.data.unlabelled import NO_LABEL


def table_of(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"{path} is parquet. To read it, run: pip install 'fedrt[parquet]'"
        ) from error
    with pyarrow.parquet.ParquetFile(path) as file:
        return file.read()


def read(path: Path, reading: Reading) -> Raw:
    return from_table(table_of(path), reading, path)


def from_table(table: Any, reading: Reading, path: Any) -> Raw:
    """From an Arrow table. `path` names it in messages."""
    import pyarrow as pa

    if not len(table):
        raise InputError(f"{path} has no rows. Check the file.")
    roles = tables.assign(table.column_names, reading, path)

    def where(row: int) -> str:
        return f"{path}, row {row + 1}"

    def is_whole_input(kind: Any) -> bool:
        return bool(pa.types.is_nested(kind) or pa.types.is_binary(kind))

    whole = [name for name in roles.features if is_whole_input(table[name].type)]
    if len(whole) > 1:
        raise InputError(
            f"{path} has several inputs: {', '.join(whole)}. Set data.features to one."
        )
    names = [*roles.targets, *([] if whole else roles.features)]
    columns = {name: cells_of(table[name], as_text=name == roles.client) for name in names}
    for label in (name for name in roles.labels if _is_class_label(table, name)):
        columns[label] = np.where(columns[label] == -1, NO_LABEL, columns[label])
    if not whole:
        # pandas saves numbers as text if a mark such as ? stands among them.
        marked = {
            name: own
            for name in roles.measured
            if is_text(own := columns[name])
            and (cells.gaps(own, cells.NO_NUMBERS) & (own != "")).any()
        }
        numbers = cells.numbers(marked, ",", reading.decimal, where)
        return tables.build(columns | numbers, roles, where)
    column = table[whole[0]]
    if pa.types.is_struct(column.type):
        column = column.flatten()[column.type.get_field_index("bytes")]
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise InputError(f"{where(row)}, has no value in column '{whole[0]}'. Drop that row.")
    labels, owners = tables.targets(columns, roles, where)
    if pa.types.is_nested(column.type):
        raw = Raw(Rows(_vectors(column, whole[0], path), labels, owners))
    else:
        raw = images.read(column.to_pylist(), labels, owners, reading, place=path)
    raw = replace(raw, named=True, transform=raw.transform | roles.transform)
    return raw.noting(*roles.notes, f"Column '{whole[0]}' is the only input.")


def _is_class_label(table: Any, name: str) -> bool:
    """Hugging Face says so in the file, and then -1 is no class."""
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(name, {})
    return bool(feature.get("_type") == "ClassLabel")


def cells_of(column: Any, as_text: bool = False) -> Array:
    import pyarrow as pa

    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if any(is_kind(column.type) for is_kind in numeric) and not as_text:
        return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())
    return np.array(column.cast(pa.string()).fill_null("").to_pylist(), TEXT)


def _vectors(column: Any, name: str, path: Path) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    shape = [len(column)]
    while pa.types.is_nested(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        if (odd := lengths != lengths[0]).any():
            row = int(odd.argmax()) * shape[0] // len(lengths) + 1
            raise InputError(
                f"{path}, row {row}, has {lengths[odd.argmax()]} values in column '{name}', "
                f"but the first has {lengths[0]}. Pad the rows to one length."
            )
        shape.append(int(lengths[0]))
        column = pc.list_flatten(column)
    return np.asarray(column.to_numpy()).reshape(shape)
