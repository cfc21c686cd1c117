"""Rows for a model that gets its inputs as they are: several, or collated by the user."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedrt.base.errors import InputError
from fedrt.base.inputs import each_input, map_inputs
from fedrt.base.references import describe
from fedrt.data.arrays import require_finite
from fedrt.data.fields import plain
from fedrt.data.holdings import is_from
from fedrt.data.lazy import Lazy
from fedrt.data.raw import Array


def encode(rows: Any, lazy: Lazy) -> Any:
    """From a batch or a list of examples, to arrays in the arrangement of the training data's."""
    sample = lazy.sample
    if is_from(rows, "datasets", "Dataset") or isinstance(rows, torch.utils.data.Dataset):
        rows = list(rows)
    if isinstance(rows, list) and lazy.collate:
        try:
            rows = lazy.collate(rows)
        except Exception as error:
            raise InputError(
                f"The run's collate_fn cannot take these examples: {describe(error)}. Give them as "
                "your dataset does, with any label, or give one batch as the model takes it."
            ) from error

    def field(key: Any, usual: Array) -> Array:
        name = "The inputs" if key is None else f"The values of input {key!r}"
        try:
            if isinstance(rows, list):
                found = np.stack([plain(_at(row, key, sample)) for row in rows])
            else:
                found = plain(_at(rows, key, sample))
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} are missing or differ in shape. Give a list of examples of one shape, or "
                f"one batch, such as: {map_inputs(lambda own: list(own.shape), sample)}."
            ) from error
        fits = found.ndim == usual.ndim and (lazy.collated or found.shape[1:] == usual.shape[1:])
        if not fits or not len(found) or _sort(found) != _sort(usual):
            raise InputError(
                f"{name} are {found.dtype} of shape {list(found.shape)}, but a training batch has "
                f"{usual.dtype} of shape {list(usual.shape)}. Prepare them as your dataset does."
            )
        require_finite(found, name)
        return found.astype(usual.dtype, copy=False)

    inputs: Any
    if isinstance(sample, dict):
        inputs = {key: field(key, own) for key, own in sample.items()}
    elif isinstance(sample, tuple):
        inputs = tuple(field(key, own) for key, own in enumerate(sample))
    else:
        inputs = field(None, sample)
    if len(set(map(len, each_input(inputs)))) > 1:
        raise InputError("The inputs differ in their numbers of rows. Make them agree.")
    return inputs


def _at(given: Any, key: Any, sample: Any) -> Any:
    if key is None:
        return given
    # An array has rows where a tuple has inputs.
    if not isinstance(given, Mapping if isinstance(sample, dict) else tuple | list):
        raise TypeError(type(given))
    return given[key]


def _sort(array: Array) -> str:
    return "bytes" if array.dtype == np.uint8 else array.dtype.kind
