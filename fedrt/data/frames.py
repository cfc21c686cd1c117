"""DataFrames, and Hugging Face's tables. They are read as the same table in a parquet file is."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.utils.data import Subset

from fedrt.base.errors import InputError
from fedrt.data.fields import LABELS, Forward
from fedrt.data.formats import parquet, tables
from fedrt.data.holdings import Part, is_from
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed


def is_frame(part: Part) -> bool:
    return is_from(part.examples, "pandas", "DataFrame")


def is_table(part: Part) -> bool:
    """Whether it has a number or a text in each cell, and no code of the user's reads those."""
    if is_frame(part):
        return True
    found = part.examples
    if not is_from(found, "datasets", "Dataset") or found.format["type"] == "custom":
        return False
    kinds = (found.features[name] for name in _columns(found))
    return not part.collate and all(is_from(k, "datasets", "Value", "ClassLabel") for k in kinds)


def names_columns(part: Part, forward: Forward) -> bool:
    return forward.required > 1 and set(forward.names[:2]) <= set(_columns(part.examples))


def read(part: Part, reading: Reading, place: str) -> Raw:
    found = part.examples
    if is_frame(part):
        table = _from_frame(found, place)
        kinds = {str(n): own.categories for n, own in found.dtypes.items() if own == "category"}
        coded = [name for name, categories in kinds.items() if categories.dtype.kind in "iuf"]
    else:
        table = found.select_columns(_columns(found)).with_format("arrow")[:]
        coded = list(_class_names(found))
    features = tables.assign(table.column_names, reading, place).features
    categorical = [*(reading.categorical or ()), *(name for name in coded if name in features)]
    return parquet.from_table(table, reading.model_copy(update={"categorical": categorical}), place)


def with_label_names(raw: Raw, part: Part, reading: Reading) -> Raw:
    """The labels stay numbers, which a pretrained head relies on."""
    known = _class_names(part.examples)
    for label in (name for name in reading.labels or LABELS if name in known):
        note = f"From 0, the numbers in '{label}' stand for: {listed(known[label], 10)}."
        return replace(raw, label_names=known[label]).noting(note)
    return raw


def flattened(frame: Any) -> Any:
    """With spans of time in seconds. An index that has a name is data, as in the frame's file."""
    frame = frame.reset_index([n for n in frame.index.names if n and n not in frame.columns])
    for place, kind in enumerate(frame.dtypes):
        if kind.kind == "m":
            frame.isetitem(place, frame.iloc[:, place].dt.total_seconds())
    return frame


def _class_names(found: Any) -> dict[str, tuple[str, ...]]:
    found = found.dataset if isinstance(found, Subset) else found
    kinds = found.features if is_from(found, "datasets", "Dataset") else {}
    return {n: tuple(k.names) for n, k in kinds.items() if is_from(k, "datasets", "ClassLabel")}


def _columns(dataset: Any) -> list[str]:
    shown = dataset.format
    return list(dataset.column_names if shown["output_all_columns"] else shown["columns"])


def _from_frame(frame: Any, place: str) -> Any:
    try:
        import pyarrow as pa
    except ImportError as error:
        raise InputError(
            f"{place} is a DataFrame. To read it, run: pip install 'fedrt[parquet]'"
        ) from error
    frame = flattened(frame)
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise InputError(f"{place} has two columns of one name. Rename one.")

    def column(cells: Any) -> Any:
        with suppress(pa.ArrowException):
            array = pa.array(cells, from_pandas=True)
            kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(kind, pa.ExtensionType):
                return array.cast(kind)
        # Intervals, periods, and numbers with a mark such as ? among them.
        text = cells.astype(object).map(str, na_action="ignore")
        return pa.array(text, pa.string(), from_pandas=True)

    return pa.table([column(cells) for _, cells in frame.items()], names)
