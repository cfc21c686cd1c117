"""From what a reader found to a dataset: the same checks and rules for every format."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data import (
    arrays,
    columns,
    labels,
    merging,
    omitting,
    sentences,
    split,
    targets,
    unlabelled,
)
from fedrt.data.arrays import Encoded
from fedrt.data.catalog import Known
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.lazy import Lazy
from fedrt.data.raw import TEXT, Array, Raw, Rows, Table, Windows, is_text
from fedrt.data.reading import Reading
from fedrt.data.targets import Wanted

TEST_FRACTION = 0.2


def prepare(raw: Raw, reading: Reading, known: Known, wanted: Wanted, place: str) -> Dataset:
    _require_options_apply(raw, reading, place)
    parts = [_checked(raw.train, f"The training {{}} of {place}")]
    notes = list(raw.notes)
    if raw.test is not None:
        parts.append(_checked(raw.test, f"The test {{}} of {place}"))
        if reading.test_fraction:
            notes.append("The data has its own test split, so data.test_fraction is not used.")
        parts = _agreeing(parts[0], parts[1], reading, place)
    form = wanted.of(np.concatenate([part.labels for part in parts]), reading, place)
    if form != "classes" and (reading.classes or reading.positive):
        option = "classes" if reading.classes else "positive"
        raise InputError(f"data.{option} does not apply to a task without classes. Remove it.")
    if form == "classes" and not raw.classes:
        parts = omitting.labelled(parts, reading, notes, place)
    if reading.missing == "drop":
        parts = omitting.complete(parts, reading, notes, place)
    parts, client_names = _number_clients(
        parts, raw.empty_clients, reading.min_examples, notes, place
    )

    found = np.concatenate([part.labels for part in parts])
    fitted = ["bits"] if raw.bits and reading.bits is None else []
    meaning: dict[str, Any] = {}
    if form == "classes":
        fixed = raw.classes or known.classes
        fitted += [] if fixed or reading.classes or reading.positive else ["classes"]
        numbered = _with_positive_numbers(reading, raw.label_names)
        found, meaning = targets.as_classes(found, fixed, numbered, notes, place)
    else:
        found = targets.as_numbers(found, form, place)
    names = meaning.get("classes")
    pieces = np.split(found, [len(parts[0])])
    parts = [replace(part, labels=piece) for part, piece in zip(parts, pieces, strict=False)]
    train, test = parts if len(parts) == 2 else _hold_out(parts[0], reading, notes, place)
    if names and not raw.classes and (unseen := np.setdiff1d(test.labels, train.labels)).size:
        notes.append(
            f"{len(unseen)} of the test set's classes, such as '{names[unseen[0]]}', "
            "have no training example."
        )

    encoded = _encode(train.inputs, test.inputs, raw, reading, known, place)
    if not names:
        (train, test), meaning = targets.standardised([train, test], form, reading, notes)
        fitted += ["scale"] if "mean" in meaning.get("target", {}) else []
    return Dataset(
        Examples(encoded.train, train.labels, train.owners),
        Examples(encoded.test, test.labels, test.owners),
        classes=len(names) if names else None,
        target_shape=getattr(raw.train.inputs, "outlined", None) or raw.train.labels.shape[1:],
        client_names=client_names,
        vocabulary=encoded.vocabulary,
        embedding=encoded.embedding,
        transform=raw.transform | encoded.transform | meaning,
        notes=tuple(dict.fromkeys([*notes, *encoded.notes])),
        fitted=(*fitted, *encoded.fitted),
    )


def _with_positive_numbers(reading: Reading, names: tuple[str, ...]) -> Reading:
    numbers = {name: str(number) for number, name in enumerate(names)}
    positive = reading.positive and [numbers.get(own, own) for own in reading.positive]
    return reading.model_copy(update={"positive": positive})


def _require_options_apply(raw: Raw, reading: Reading, place: str) -> None:
    inputs = raw.train.inputs
    table, array = isinstance(inputs, Table), isinstance(inputs, np.ndarray)
    has_text = isinstance(inputs, np.ndarray) and is_text(inputs)
    array |= isinstance(inputs, Lazy) and not inputs.as_given
    applies = {
        **dict.fromkeys(("label", "client"), raw.named),
        **dict.fromkeys(
            ("features", "ignore", "categorical", "columns", "sheets"), table or raw.named
        ),
        "shape": table or (array and not has_text),
        "vocabulary": (array and not has_text) or isinstance(inputs, Lazy),
        "glove": has_text,
        "classes": not raw.classes,
        "bits": raw.bits,
        "min_examples": raw.train.owners is not None,
    }
    for option, used in applies.items():
        if getattr(reading, option) is not None and not used:
            raise InputError(f"data.{option} does not apply to the format of {place}. Remove it.")


def _checked(rows: Rows, what: str) -> Rows:
    """`what` names the split, with a blank for the part of it that is at fault."""

    def the(part: str) -> str:
        return what.replace("{}", part, 1)

    if not len(rows):
        raise InputError(f"{the('part')} has no examples. Check the file.")
    for name, other in (("inputs", rows.inputs), ("clients", rows.owners)):
        if other is not None and len(other) != len(rows):
            raise InputError(
                f"{the('part')} has {len(other):,} {name} but {len(rows):,} labels. "
                "Give one of each for every example."
            )
    for name, array in (("inputs", rows.inputs), ("labels", rows.labels), ("clients", rows.owners)):
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biufTU" or not array.size:
                raise InputError(
                    f"{the(name)} have type {array.dtype} and shape {array.shape}. "
                    "Save them as real numbers or text."
                )
            arrays.require_finite(array, the(name))
    owners = None if rows.owners is None else labels.flatten(rows.owners)
    if owners is not None and owners.ndim > 1:
        raise InputError(f"{the('clients')} have shape {owners.shape}. Give one for each example.")
    return Rows(rows.inputs, labels.flatten(rows.labels), owners)


def _agreeing(train: Rows, test: Rows, reading: Reading, place: str) -> list[Rows]:
    if unlabelled.has_only_marks(test, train, reading):
        raise InputError(
            f"Every test example of {place} is marked by -1 or -100 as having no label. Give a "
            "labelled test set, or none to have one held out."
        )
    places = f"The training part of {place}", "its test part"
    # A test set may belong to no client.
    first = replace(train, owners=None) if test.owners is None else train
    first, test = merging.agreeing([first, test], places, reading)
    return [replace(first, owners=train.owners), test]


def _number_clients(
    parts: list[Rows], empty: tuple[str, ...], minimum: int | None, notes: list[str], place: str
) -> tuple[list[Rows], tuple[str, ...]]:
    named = [part.owners for part in parts if part.owners is not None]
    if not named:
        return parts, ()
    named += [np.array(empty, TEXT)] if empty else []
    if any(map(is_text, named)):
        named = [array.astype(TEXT) for array in named]
    owners, names = labels.number_names(np.concatenate(named))
    owners = owners[: len(owners) - len(empty)]
    kept = np.bincount(owners, minlength=len(names)) >= (minimum or 0)
    renumbered = np.where(kept, np.cumsum(kept) - 1, -1)[owners]
    numbered = []
    for part, own in zip(parts, np.split(renumbered, [len(parts[0])]), strict=False):
        if part.owners is not None:
            part = replace(part, owners=own)
            part = part if kept.all() else part.take(own >= 0)
        if not len(part):
            raise InputError(
                f"Too few clients of {place} have {minimum} examples. Lower data.min_examples."
            )
        numbered.append(part)
    if not kept.all():
        notes.append(f"{(~kept).sum():,} clients with fewer than {minimum} examples are left out.")
    return numbered, tuple(name for name, keep in zip(names, kept, strict=True) if keep)


def _hold_out(rows: Rows, reading: Reading, notes: list[str], place: str) -> list[Rows]:
    fraction = reading.test_fraction or TEST_FRACTION
    groups: Array
    if rows.owners is not None:
        groups, whole = rows.owners, "each client"
    elif rows.labels.ndim == 1 and not isinstance(rows.inputs, Windows):
        groups, whole = rows.labels, "each class"
    else:
        groups, whole = np.zeros(len(rows), np.int64), "the data"
    if isinstance(rows.inputs, Windows):
        # Neighbouring windows share all but one character, so a random split would leak.
        train, test = split.in_order(groups, fraction, gap=rows.inputs.width - 1)
        how = f"the last {fraction * 100:g}% of {whole}, less the overlap with its training text"
    else:
        train, test = split.at_random(groups, fraction, reading.split_seed)
        how = f"{fraction * 100:g}% of {whole}, drawn with data.split_seed={reading.split_seed}"
    if not len(test):
        raise InputError(
            f"{place} has no test split, and too few examples in {whole} to hold any out. "
            "Check data.label and data.client, or give data.test_path."
        )
    notes.append(f"The test set is {len(test):,} of the {len(rows):,} examples: {how}.")
    if isinstance(rows.inputs, Lazy) and rows.inputs.random:
        notes.append(
            "The test set has the training data's random transforms, in one fixed draw. Give a "
            "(train, test) pair to test without them."
        )
    return [rows.take(train), rows.take(test)]


def _encode(train: Any, test: Any, raw: Raw, reading: Reading, known: Known, place: str) -> Encoded:
    if isinstance(train, Windows):
        return Encoded(train, test, raw.vocabulary)
    if isinstance(train, Table):
        return columns.encode(train, test, reading, place)
    if isinstance(train, Lazy):
        return _encode_lazily(train, test, raw, reading, place)
    if is_text(train):
        if train.ndim > 1:
            raise InputError(f"The inputs of {place} are a grid of text. Save them as numbers.")
        return sentences.encode(train, test, reading)
    return arrays.encode(train, test, raw, reading, known, place)


def _encode_lazily(train: Lazy, test: Lazy, raw: Raw, reading: Reading, place: str) -> Encoded:
    """Each batch is encoded as a stored array would be."""
    fitted = ("vocabulary",) if raw.vocabulary and not reading.vocabulary else ()
    if train.as_given:
        return Encoded(train, test, reading.vocabulary or raw.vocabulary, fitted=fitted)
    usual = arrays.encode(train.sample, test.sample, raw, reading, Known(), place)

    def encode(batch: Array) -> Array:
        # Another draw may have a later token, for which the user's model has room.
        if fitted:
            return batch.reshape(len(batch), -1)
        found: Array = arrays.encode(batch, batch[:0], raw, reading, Known(), place).train
        if usual.train.dtype == np.uint8 and found.dtype != np.uint8:
            raise InputError(
                f"Some inputs of {place} are pixels from 0 to 255, and others are not. Make the "
                "dataset give floats."
            )
        return found.astype(usual.train.dtype, copy=False)

    return replace(usual, train=train.encoded(encode), test=test.encoded(encode))
