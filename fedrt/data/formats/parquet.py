"""Parquet: a table, or a column of images or vectors as Hugging Face stores them."""

from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.formats import images, tables
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading


def read(path: Path, reading: Reading) -> Raw:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"{path} is parquet. To read it, run: pip install 'fedrt[parquet]'"
        ) from error
    with pyarrow.parquet.ParquetFile(path) as file:
        table = file.read()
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
    names = [
        roles.label,
        *([roles.client] if roles.client else []),
        *([] if whole else roles.features),
    ]
    columns = {name: _column(table[name], as_text=name == roles.client) for name in names}
    if not whole:
        return tables.build(columns, roles, where)
    column = table[whole[0]]
    if pa.types.is_struct(column.type):
        column = column.flatten()[column.type.get_field_index("bytes")]
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise InputError(f"{where(row)}, has no value in column '{whole[0]}'. Drop that row.")
    if pa.types.is_nested(column.type):
        inputs = _vectors(column, whole[0], path)
    else:
        inputs = images.decode(column.to_pylist(), reading, place=path)
    notes = (*roles.notes, f"Column '{whole[0]}' is the only input.")
    return Raw(Rows(inputs, *tables.targets(columns, roles, where)), named=True, notes=notes)


def _column(column: Any, as_text: bool) -> Array:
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
