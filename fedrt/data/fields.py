"""Which fields of an example from Python are the model's inputs, the label and the client."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from fedrt.base.errors import InputError, unknown
from fedrt.data.formats.images import as_seen
from fedrt.data.raw import TEXT, Array, is_text
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed
from fedrt.data.unlabelled import Unlabelled

Path = tuple[int | str, ...]
"""Where a field lies in an example, or in a batch."""
LABELS = ("labels", "label", "label_ids", "target", "targets", "y", "class", "fine_label")
CLIENTS = ("client", "client_id")
_SPELLED_OUT = "Give each example as ((input, input), label), or as a dict."


@dataclass(frozen=True)
class Forward:
    """What a model's `forward` takes."""

    names: tuple[str, ...] = ()
    required: int = 1
    most: float = 1
    """How many inputs it takes by position."""
    takes_any_name: bool = False
    may_be_none: tuple[str, ...] = ()

    @staticmethod
    def of(function: Any) -> "Forward":
        """None, or a function without a signature, may take anything."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            return Forward((), 1, np.inf, True)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        placed = [p for p in named if p.kind is not p.KEYWORD_ONLY]
        return Forward(
            tuple(p.name for p in named if p.kind is not p.POSITIONAL_ONLY),
            max(sum(p.default is p.empty for p in placed), 1),
            np.inf if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(placed),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
            tuple(p.name for p in placed if p.default is None),
        )


@dataclass(frozen=True)
class Fields:
    inputs: tuple[Path, ...]
    label: Path
    client: Path | None = None
    by_name: bool = False
    notes: tuple[str, ...] = ()

    @property
    def single(self) -> bool:
        return len(self.inputs) == 1 and not self.by_name

    def arranged(self, inputs: list[Array]) -> Any:
        """As the model is called with them."""
        if self.by_name:
            return {path[-1]: own for path, own in zip(self.inputs, inputs, strict=True)}
        return inputs[0] if self.single else tuple(inputs)


def at(example: Any, path: Path) -> Any:
    for key in path:
        example = example[key]
    return example


def plain(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return np.asarray(value.float() if value.dtype == torch.bfloat16 else value)
    if isinstance(value, Image):
        value = as_seen(value.convert("RGBA") if value.mode in ("1", "LA") else value)
    array = np.asarray(value)
    return array.astype(TEXT) if is_text(array) else array


def needs_forward(example: Any) -> bool:
    """An (input, label) needs no word from the model."""
    is_pair = isinstance(example, tuple | list) and len(example) == 2
    return not is_pair or isinstance(example[0], Mapping) or _is_group(example[0])


def find(
    example: Any, forward: Forward, reading: Reading, place: str, batched: bool = False
) -> Fields:
    if isinstance(example, Mapping):
        label = label_key(example, reading, place)
        client = None if batched else client_key(example, reading, place)
        taken = label, reading.client, *CLIENTS
        rest = {key: own for key, own in example.items() if key not in taken}
        keys, by_name, notes = _among(rest, forward, reading, place, batched)
        inputs = tuple((key,) for key in keys)
        return Fields(inputs, (label,), (client,) if client else None, by_name, notes)
    if not isinstance(example, tuple | list) or len(example) < 2:
        raise InputError(
            f"Example 0 of {place} is a {type(example).__name__}. Give each example as "
            "(input, label), as (input, label, client), or as a dict."
        )
    found = _by_position(example, forward, reading, place, batched)
    names: Any = getattr(example, "_fields", ())
    if not set(LABELS).isdisjoint(names) and (taken := at(names, found.label)) not in LABELS:
        raise InputError(
            f"By the order of their fields, '{taken}' would be the label of the examples of "
            f"{place}. Give them as dicts, as _asdict() does."
        )
    return found


def _by_position(
    example: Any, forward: Forward, reading: Reading, place: str, batched: bool
) -> Fields:
    first, count = example[0], len(example)
    is_nested = isinstance(first, Mapping) or (_is_group(first) and _are_apart(first, forward))
    if not is_nested:
        return _in_a_row(example, forward, place, batched)
    if count > 3:
        raise InputError(f"An example of {place} has {count} fields. {_SPELLED_OUT}")
    owner = (2,) if count == 3 else None
    if not isinstance(first, Mapping):
        return Fields(tuple((0, index) for index in range(len(first))), (1,), owner)
    keys, by_name, notes = _among(first, forward, reading, place, batched)
    return Fields(tuple((0, key) for key in keys), (1,), owner, by_name, notes)


def label_key(example: Mapping[str, Any], reading: Reading, place: str) -> str:
    wanted: tuple[str, ...] = (reading.sole_label,) if reading.sole_label else LABELS
    # Hugging Face's collators rename the label.
    wanted += ("labels",) * (reading.sole_label in ("label", "label_ids"))
    if found := next((key for key in wanted if key in example), None):
        return found
    raise Unlabelled(
        f"The examples of {place} have no '{wanted[0]}'. Set data.label to one of: "
        f"{listed(list(example), 50)}."
    )


def client_key(example: Mapping[str, Any], reading: Reading, place: str) -> str | None:
    if reading.client and reading.client not in example:
        raise unknown(f"key in the examples of {place}", reading.client, map(str, example))
    return reading.client or next((key for key in CLIENTS if key in example), None)


def _among(
    given: Mapping[str, Any], forward: Forward, reading: Reading, place: str, batched: bool
) -> tuple[list[str], bool, tuple[str, ...]]:
    """The keys of the inputs, whether they are passed by name, and a note on the others."""
    for key in reading.features or ():
        if key not in given:
            raise unknown(f"key in the examples of {place}", key, map(str, given))
    offered = [key for key in reading.features or given if key not in (reading.ignore or ())]
    axes = {key: _axes(given[key]) for key in offered}
    # A single number that the model does not name is an index or an id.
    arrays = [key for key in offered if axes[key] > batched]
    keys = [name for name in forward.names if name in offered]
    if keys and forward.takes_any_name:
        keys += [key for key in arrays if key not in keys]
    # The task looks at `input_ids` by that name.
    by_name = bool(keys) and (keys != list(forward.names[:1]) or keys == ["input_ids"])
    if not keys:
        keys = reading.features or arrays or [key for key in offered if axes[key] >= 0] or offered
        by_name = len(keys) > 1 and forward.takes_any_name
        if not by_name and not 1 <= len(keys) <= (forward.most if reading.features else 1):
            raise InputError(
                f"The examples of {place} have {listed(offered, 20) or 'only a label'}, but the "
                f"model takes {listed(forward.names, 20) or 'one input'}. Give the arguments of "
                "forward those names, or list its inputs in order in data.features."
            )
    return keys, by_name, left_out([key for key in offered if key not in keys])


def left_out(keys: list[str]) -> tuple[str, ...]:
    note = f"Left out of the examples, as the model does not take them: {listed(keys, 20)}."
    return (note,) if keys else ()


def _axes(value: Any) -> int:
    """-1 for what holds no numbers."""
    try:
        array = plain(value)
    except (TypeError, ValueError):
        return -1
    return array.ndim if array.dtype.kind in "biuf" else -1


def _is_group(value: Any) -> bool:
    is_sequence = isinstance(value, tuple | list) and len(value) > 1
    return is_sequence and any(isinstance(own, torch.Tensor | np.ndarray | Image) for own in value)


def _are_apart(group: Any, forward: Forward) -> bool:
    """Else they are the rows of one input."""
    differ = len({(own.shape, own.dtype) for own in map(plain, group)}) > 1
    fits = isinstance(group, tuple) and len(group) <= forward.most
    return forward.required > 1 or fits or (differ and forward.most > 1)


def _in_a_row(example: Any, forward: Forward, place: str, batched: bool) -> Fields:
    """The inputs, then the label, then perhaps the client."""
    count, inputs = len(example), forward.required
    if count == 2:
        return Fields(((0,),), (1,))
    # An optional argument is an input if the fields are too many otherwise, or look like it.
    one = [own[0] for own in example] if batched else example
    while inputs < min(count - 1, forward.most):
        name = "".join(forward.names[inputs : inputs + 1])
        is_mask = "mask" in name.lower() and plain(one[inputs]).size > 1
        is_length = "len" in name.lower()
        is_input = is_mask or (is_length and batched) or not _is_a_name(one[-1])
        if inputs == count - 2 and not is_input:
            may_be_input = name in forward.may_be_none and not (batched or _is_a_name(one[inputs]))
            if is_length or may_be_input:
                raise InputError(
                    f"Field {inputs + 1} of the examples of {place} could be the label or the "
                    f"model's '{name}'. {_SPELLED_OUT}"
                )
            break
        inputs += 1
    if count - inputs not in (1, 2):
        raise InputError(
            f"An example of {place} has {count} fields, but the model takes {inputs} "
            f"input{'s' * (inputs > 1)}, which only a label and a client may follow. {_SPELLED_OUT}"
        )
    owned = count - inputs == 2
    if count > 3 and owned and inputs < forward.most:
        raise InputError(
            f"The last of the {count} fields of {place} could be the label or the client. "
            + _SPELLED_OUT
        )
    names = ", ".join([*["input"] * inputs, "label", *["client"] * owned])
    notes = (f"Examples are read as ({names}). ((input, input), label) or a dict leaves no doubt.",)
    paths = tuple((index,) for index in range(inputs))
    return Fields(
        paths, (inputs,), (count - 1,) if owned else None, False, notes * (forward.most > 1)
    )


def _is_a_name(value: Any) -> bool:
    """As a client's or a class's is: one text or whole number."""
    array = plain(value)
    return array.size == 1 and (array.dtype.kind != "f" or bool(array == np.floor(array)))
