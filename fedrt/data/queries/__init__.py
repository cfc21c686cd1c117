"""Brings rows that are to be predicted into the form in which a run stored its training rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from fedrt.base.errors import InputError
from fedrt.data import arrays, columns, sentences
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.fields import plain
from fedrt.data.formats import images, plays
from fedrt.data.formats.readers import TABLE_SUFFIXES
from fedrt.data.queries import batches, values
from fedrt.data.raw import Array
from fedrt.data.reading import Reading

Transform = dict[str, Any]
PLACE = "The rows"
_LAYOUT = ("given", "shape", "size", "vocabulary")


def stand_in(transform: Transform, reading: Reading) -> Dataset | None:
    """Data with the sizes that the model was built for, if the transform tells them."""
    vocabulary, vectors = transform.get("vocabulary"), None
    if "columns" in transform:
        shape = reading.shape or [sum(map(columns.width_of, transform["columns"]))]
    elif "token" in transform and (not reading.glove or "vector_width" in transform):
        shape, vocabulary = [transform["length"]], transform["unknown"] + 1
        if reading.glove:
            vectors = np.zeros((vocabulary, transform["vector_width"]), np.float32)
    elif "shape" in transform:
        shape = transform["shape"]
    else:
        return None
    classes = len(transform.get("classes", ())) or None
    labels = np.zeros(2, np.int64) if classes else np.zeros((2, 1), np.float32)
    rows = Examples(np.zeros((2, *shape), np.int32 if vocabulary else np.float32), labels)
    found = Dataset(rows, rows, classes, vocabulary=vocabulary, embedding=vectors)
    return as_trained(found, transform)


def as_trained(dataset: Dataset, transform: Transform) -> Dataset:
    """What a saved transform says holds, however the files read today."""
    if "divide_by" in transform or "divide_by" in dataset.transform:
        pairs = list(zip(transform.get("mean", ()), transform.get("std", ()), strict=True))
        scale = tuple(1 / (transform["divide_by"] * std) for _, std in pairs)
        dataset = replace(dataset, scale=scale, shift=tuple(-mean / std for mean, std in pairs))
    if "words" in transform and dataset.embedding is not None:
        size = transform["unknown"] + 1
        vectors = np.zeros((size, dataset.embedding.shape[1]), np.float32)
        dataset = replace(dataset, vocabulary=size, embedding=vectors)
    layout = {key: dataset.transform[key] for key in _LAYOUT if key in dataset.transform}
    classes = len(transform.get("classes", ())) or dataset.classes
    return replace(dataset, classes=classes, transform=layout | transform)


def encode(rows: Any, dataset: Dataset, reading: Reading) -> Any:
    """One stored example for each row, in their order: an array, or a tuple or a dict of them."""
    if dataset.lazy and dataset.as_given:
        return batches.encode(rows, dataset.lazy)
    transform = dataset.transform
    if "columns" in transform:
        table = values.features(rows, transform, reading)
        return columns.apply(transform["columns"], table, reading, PLACE)
    if "token" in transform:
        is_sentence = isinstance(rows, str) and not _names_file(rows)
        lines = values.sentences([rows] if is_sentence else rows, transform, reading)
        return sentences.apply(lines, transform)
    # Data that was made in a model's own form has no record of another.
    shape, kind = list(dataset.shape), getattr(dataset.train.inputs, "dtype", "float32")
    own: Transform = {"given": {"shape": shape, "type": str(kind)}}
    own |= {"shape": shape} | ({"vocabulary": dataset.vocabulary} if dataset.vocabulary else {})
    return arrays.apply(_array(rows, own | transform, reading), own | transform, PLACE)


def _names_file(text: str) -> bool:
    path = Path(text)
    is_short = len(path.name.encode()) < 256 and "\0" not in text
    return is_short and (path.is_file() or (path.suffix in TABLE_SUFFIXES and " " not in text))


def _array(rows: Any, transform: Transform, reading: Reading) -> Array:
    rows = [rows] if isinstance(rows, str | Path | Image) else rows
    if isinstance(rows, list | tuple) and rows:
        if "symbols" in transform and all(isinstance(row, str) for row in rows):
            rows = list(map(plays.encode, rows))
        elif all(isinstance(row, str | Path | Image) for row in rows):
            return _pixels(rows, transform, reading)
        rows = list(map(plain, rows))
    try:
        array = plain(rows)
    except ValueError as error:
        raise InputError(
            f"{PLACE} differ in shape. Give each as the training data had it."
        ) from error
    if not array.ndim or not len(array):
        raise InputError(
            f"There are no rows in this {type(rows).__name__}. Give a list or an array of "
            f"examples of shape {transform['given']['shape']}."
        )
    return array


def _pixels(rows: Any, transform: Transform, reading: Reading) -> Array:
    sources = [row if isinstance(row, Image) else Path(row).expanduser() for row in rows]
    for path in (source for source in sources if isinstance(source, Path)):
        if not (path.is_file() and images.is_image(path)):
            raise InputError(f"{path} is no image file. Give images, their paths, or an array.")
    size, bits = transform.get("size", reading.size), transform.get("bits", reading.bits)
    found = images.read(
        sources, np.zeros(len(rows)), None, Reading(name="file", size=size, bits=bits), place=PLACE
    )
    pixels = np.asarray(found.train.inputs)
    is_grey_among_colour = pixels.shape[1] == 1 and transform["shape"] == [3, *pixels.shape[2:]]
    return pixels.repeat(3, axis=1) if is_grey_among_colour else pixels
