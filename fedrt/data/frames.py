"""DataFrames, and Hugging Face's tables. They are read as the same table in a parquet file is."""

from typing import Any

from torch.utils.data import Subset

from fedrt.base.errors import InputError
from fedrt.data.fields import Forward
from fedrt.data.formats import parquet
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
        return parquet.from_table(_from_frame(found, place), reading, place)
    table = found.select_columns(_columns(found)).with_format("arrow")[:]
    return parquet.from_table(table, reading, place)


def class_names(part: Part) -> list[str]:
    """Notes on what numbers stand for. They stay numbers, which a pretrained head relies on."""
    found: Any = part.examples.dataset if isinstance(part.examples, Subset) else part.examples
    features = found.features if is_from(found, "datasets", "Dataset") else {}
    return [
        f"From 0, the numbers in '{name}' stand for: {listed(kind.names, 10)}."
        for name, kind in features.items()
        if is_from(kind, "datasets", "ClassLabel")
    ]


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
    # An index that has a name is data, as it is in the frame's file.
    frame = frame.reset_index([n for n in frame.index.names if n and n not in frame.columns])
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise InputError(f"{place} has two columns of one name. Rename one.")

    def column(cells: Any) -> Any:
        try:
            array = pa.array(cells, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            # Numbers with a mark such as ? among them.
            return pa.array(cells.map(str, na_action="ignore"), pa.string(), from_pandas=True)
        return array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array

    return pa.table([column(cells) for _, cells in frame.items()], names)
