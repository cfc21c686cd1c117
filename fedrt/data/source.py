"""The `data.*` options, and the way from them to a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainSerializer, PositiveFloat, PositiveInt

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import is_reference, spell
from fedrt.data import download, store
from fedrt.data.catalog import SETS, Known
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.formats.images import DEEP
from fedrt.data.formats.survey import Found, locate, survey
from fedrt.data.prepare import prepare
from fedrt.data.raw import Raw, Rows
from fedrt.data.reading import Reading, Several
from fedrt.data.targets import Wanted

Reader = Callable[[Wanted], Dataset]


class Source(Reading):
    """A built-in set, a file, or a dataset from Python."""

    mean: Several[float] | None = None
    """Subtracted from the inputs: one value, or one a channel. Pixels count from 0 to 1."""
    std: Several[PositiveFloat] | None = None
    """What the inputs are then divided by."""
    crop_padding: int = Field(0, ge=0, le=1024)
    """Training images are padded by this many pixels and cropped back at random."""
    flip: bool = False
    """Whether training images are mirrored at random."""
    lazy: bool | None = None
    """Read a dataset from Python batch by batch. By default, if it is random or too large."""
    # With a field_serializer the default would be dumped too, and rename the runs of a sweep.
    collate_fn: Annotated[Any, PlainSerializer(spell, when_used="unless-none")] = None
    """Makes a batch from a list of examples, as a DataLoader's does: `file.py:name`."""

    def load(self, seed: int, regression: bool = False) -> Dataset:
        """With `regression`, labels that are stored as floats are never classes."""
        return self.open(seed)(Wanted(floats="values" if regression else None))

    def open(
        self, seed: int, clients: int | None = None, forward: Callable[[], Any] | None = None
    ) -> Reader:
        """`seed` governs random draws in a user's code, which runs once for all forms of labels.

        `forward` finds the model's, whose parameters tell which fields of an example it takes.
        """
        is_object = is_reference(self.name) and self.name is not None
        decode = self._from_python(seed, clients, forward) if is_object else self._from_files()
        return cache(lambda wanted: self._dress(decode(wanted)))

    def _from_python(
        self, seed: int, clients: int | None, forward: Callable[[], Any] | None
    ) -> Reader:
        from fedrt.data.objects import read_object

        found, place = read_object(self, seed, clients, forward), spell(self.name)
        reading = self.model_copy(update={"name": place})

        def decode(wanted: Wanted) -> Dataset:
            if isinstance(found, Dataset):
                return replace(found, fingerprint=store.fingerprint(found))
            dataset = prepare(found, reading, Known(), wanted, place)
            if dataset.lazy:
                return replace(dataset, fingerprint=store.fingerprint(dataset))
            # Nothing tells whether code would return the same again, so it is run and compared.
            key = [
                store.fingerprint(dataset),
                dataset.transform,
                dataset.notes,
                dataset.client_names,
            ]
            return store.cached([*key, dataset.target_shape, dataset.fitted], "", lambda: dataset)

        return decode

    def _from_files(self) -> Reader:
        if self.lazy or self.collate_fn is not None:
            raise InputError(
                f"data.{'lazy' if self.lazy else 'collate_fn'} applies to a dataset from Python. "
                "Remove it, or name a torch Dataset as data=file.py:name."
            )
        known = SETS.get(self.name, Known())
        unset = {name: v for name, v in known.defaults.items() if getattr(self, name) is None}
        reading = self.model_copy(update=unset)
        key = reading.model_dump(include=set(Reading.model_fields))
        found = _find(reading, known)
        stamp = store.stamp_files([*found.paths, *([Path(self.glove)] if self.glove else [])])
        stamp += store.digest_of(list(map(str, found.others)))
        place, labelled = self.path or self.name, known.labelled_by(self.label)
        raw = cache(lambda: _read(found, reading, known))
        return lambda wanted: store.cached(
            [key, asdict(wanted)], stamp, lambda: prepare(raw(), reading, labelled, wanted, place)
        )

    def _dress(self, dataset: Dataset) -> Dataset:
        """Adds what is applied to each batch, and so needs no cache of its own."""
        if dataset.as_given:
            if self.crop_padding or self.flip or self.mean or self.std:
                raise InputError(
                    "Several inputs, or those of a collate_fn, reach the model as they are. Remove "
                    "data.mean, data.std, data.crop_padding and data.flip, and do that in the "
                    "dataset."
                )
            return dataset
        if (self.crop_padding or self.flip) and len(dataset.shape) != 3:
            raise InputError(
                f"data.crop_padding and data.flip need images, but the inputs have shape "
                f"{dataset.shape}. Turn them off, or set data.shape=[channels, height, width]."
            )
        padding, flip = self.crop_padding or dataset.crop_padding, self.flip or dataset.flip
        dataset = replace(dataset, crop_padding=padding, flip=flip)
        if dataset.vocabulary:
            if self.mean or self.std:
                raise InputError("Tokens cannot be normalised. Remove data.mean and data.std.")
            return dataset
        transform = dataset.transform
        if transform.get("normalised_in_file"):
            return dataset
        pixels = dataset.train.inputs.dtype == np.uint8
        mean, std = self.mean or transform.get("mean"), self.std or transform.get("std")
        if not (mean or std) and (dataset.scale or not pixels):
            return dataset
        mean = _by_channel("mean", mean or [0.0], dataset.shape)
        std = _by_channel("std", std or [1.0], dataset.shape)
        peak = 255 if pixels else 1
        return replace(
            dataset,
            scale=tuple(1 / (peak * s) for s in std),
            shift=tuple(0.0 - m / s for m, s in zip(mean, std, strict=True)),
            transform=transform | {"divide_by": peak, "mean": mean, "std": std},
        )


class Synthetic(Source):
    """The FedProx paper's data. Each device's examples are made from its id when they are read."""

    alpha: float = Field(1.0, ge=0, le=1e6)
    """The spread of the devices' mean weights. It moves all classes alike, and so no label."""
    beta: float = Field(1.0, ge=0, le=1e6)
    """The spread of the devices' mean inputs."""
    iid: bool = False
    """Whether all devices share one model and one distribution of inputs."""
    examples: int | None = Field(None, ge=1, le=100_000)
    """Training examples a device. By default the sizes are log-normal, from 45 upwards."""
    test_devices: PositiveInt = 100
    """The global model is tested on the test examples of at most this many devices."""
    seed: int = Field(0, ge=0)
    """Seeds the data. It is apart from the run's seed, so that runs share their devices."""

    def open(
        self, seed: int, clients: int | None = None, forward: Callable[[], Any] | None = None
    ) -> Reader:
        from fedrt.data import synthetic

        for option, field in Source.model_fields.items():
            if option not in ("name", "test_fraction") and getattr(self, option) != field.default:
                raise InputError(f"data.{option} does not apply to synthetic data. Remove it.")
        options = self.model_dump(exclude=set(Source.model_fields))
        devices = synthetic.Devices(**options, test_fraction=self.test_fraction or 0.1)
        train, test = (Examples(*synthetic.columns(devices, split)) for split in ("train", "test"))
        fingerprint = store.digest_of(asdict(devices))
        dataset = Dataset(train, test, synthetic.CLASSES, devices=devices, fingerprint=fingerprint)
        return lambda wanted: dataset


def is_data(mapping: Mapping[str, Any]) -> bool:
    """Whether `data={...}` holds arrays or datasets, rather than options."""

    def is_option(key: str, value: Any) -> bool:
        if key in Synthetic.model_fields:
            return key != "features" or getattr(value, "ndim", 1) == 1
        return isinstance(value, str | int | float | None)

    return not all(is_option(str(key).lower(), value) for key, value in mapping.items())


def choose(name: Any) -> type[Source]:
    if isinstance(name, str) and name == "synthetic":
        return Synthetic
    if is_reference(name) or name in SETS or name == "file":
        return Source
    if name and (Path(name).suffix or Path(name).exists()):
        raise InputError(f"'{name}' is no built-in dataset. For a file, write data.path={name}.")
    raise unknown("dataset", name, SETS)


def _find(reading: Reading, known: Known) -> Found:
    tested = locate(Path(reading.test_path), "", Known()) if reading.test_path else []
    if reading.path:
        entries = locate(Path(reading.path), reading.name, known)
        found = survey(entries, reading, "train" if tested else None)
    elif reading.name == "digits":
        found = Found([], _digits)
    elif known.remotes:
        paths = download.fetch(reading.name, known.remotes)

        def read() -> Raw:
            download.verify(known.remotes, paths)
            return survey(paths, reading).read()

        found = Found(paths, read)
    else:
        raise InputError(
            known.by_hand or "Set data.path to the file or folder that holds the data."
        )
    return found.tested_on(survey(tested, reading, "test")) if tested else found


def _read(found: Found, reading: Reading, known: Known) -> Raw:
    """All 16-bit images share one scale, which is known only when they have been read once."""
    raw = found.read()
    if reading.bits or not (bits := raw.bits):
        return raw
    if bits < DEEP:
        del raw
        raw = _find(reading.model_copy(update={"bits": bits}), known).read()
    note = f"The 16-bit images use {bits} bits, and are scaled from those. data.bits overrides it."
    return replace(raw, transform=raw.transform | {"bits": bits}).noting(note)


def _by_channel(option: str, values: list[float], shape: tuple[int, ...]) -> list[float]:
    if len(values) not in (1, shape[0]):
        raise InputError(
            f"data.{option} has {len(values)} values, but the inputs have shape {shape}. "
            f"Give one value, or one for each of the {shape[0]} channels."
        )
    return values * (shape[0] // len(values))


def _digits() -> Raw:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return Raw(Rows(images / 16, labels))
