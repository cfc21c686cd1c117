"""A partition as a file: safetensors arrays of rows, tied to the data by a digest."""

import hashlib
import math
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError, field_validator
from safetensors import SafetensorError, safe_open

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset
from fedrt.data.lazy import Lazy
from fedrt.data.raw import Windows
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import ByClass, LocalTest, Whole
from fedrt.partitions.on_demand import OnDemand
from fedrt.partitions.partition import Listed, Partition, Split
from fedrt.partitions.partitioner import Deal, Dealer

FORMAT_VERSION = 2
_KEY = "fedrt_partition"
_CHUNK_VALUES = 1 << 22
_REMEDY = "Make it again with `fedrt partition`."
_SAMPLED = (
    "The saved split has format 1, which vouches for the labels and only a sample of the inputs. "
    "Save it again to have all of the data checked."
)


class _Version(BaseModel, defer_build=True):
    format_version: int


class _Header(_Version):
    examples: tuple[int, int]
    digest: str
    test: Literal["own", "by_class", "whole"]
    names: list[str]
    notes: list[str]


def save(partition: Partition, dataset: Dataset, path: str | Path) -> None:
    """Writes a file for `partition=saved partition.path=...`."""
    if isinstance(partition, OnDemand):
        raise InputError(
            "These clients are made from their ids, so there is no list to save. "
            "Give another run the same data, partition options and seed."
        )
    clients = range(partition.clients)
    names = [partition.name(client) for client in clients]
    tests = partition.test if isinstance(partition, Listed) else None
    header = _Header(
        format_version=FORMAT_VERSION,
        examples=(len(dataset.train), len(dataset.test)),
        digest=_digest(dataset),
        test="whole"
        if isinstance(tests, Whole)
        else "by_class"
        if isinstance(tests, ByClass)
        else "own",
        names=[] if names == [str(client) for client in clients] else names,
        notes=[note for note in partition.notes if note != _SAMPLED],
    )
    arrays = {"unlabelled": np.ascontiguousarray(partition.unlabelled)}
    if partition.test_sample is not None:
        arrays["test_sample"] = partition.test_sample
    for split in get_args(Split):
        if split != "test" or header.test == "own":
            groups = Groups.from_lists(partition.rows(client, split) for client in clients)
            arrays |= {f"{split}.rows": groups.rows, f"{split}.sizes": groups.sizes}
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(safetensors.numpy.save(arrays, {_KEY: header.model_dump_json()}))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


class Saved(Dealer):
    path: Path | None = None
    """The file that `fedrt partition` wrote."""
    local_test: LocalTest = "own"
    """A client's test set: as saved, a matching share, all of its classes, or the whole set."""

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    def _deal(self, dataset: Dataset, clients: int | None, rng: np.random.Generator) -> Deal:
        if self.path is None:
            raise InputError("partition=saved needs a file. Name it with partition.path.")
        deal = _load(self.path, dataset)
        if clients not in (None, len(deal.train)):
            raise InputError(
                f"clients={clients}, but {self.path} holds {len(deal.train):,} clients. "
                f"Set clients={len(deal.train)}."
            )
        if self.validation and deal.validation is not None:
            deal.notes.append("The saved validation sets stand in for partition.validation.")
        if len(deal.unlabelled) and self.unlabelled not in (0, len(deal.unlabelled)):
            deal.notes.append("The saved unlabelled pool stands in for partition.unlabelled.")
        if self.unlabelled and not len(deal.unlabelled):
            held = deal.train.rows
            if deal.validation is not None:
                held = np.setdiff1d(held, deal.validation.rows)
            deal.unlabelled = self._set_aside(np.unique(held), rng)
            deal.train = deal.train.where(~np.isin(deal.train.rows, deal.unlabelled))
            deal.notes.append(f"The unlabelled pool took {self.unlabelled:,} saved examples.")
        return deal


def _load(path: Path, dataset: Dataset) -> Deal:
    header, arrays = _read(path)
    examples = (len(dataset.train), len(dataset.test))
    first_format = header.format_version == 1
    digest = _sampled_digest if first_format else _digest
    if header.examples != examples or header.digest != digest(dataset):
        difference = (
            "it has as many examples, but their content or order differs"
            if header.examples == examples
            else "it has {:,} training and {:,} test examples, not {:,} and {:,}".format(
                *examples, *header.examples
            )
        )
        raise InputError(
            f"{path} was not made for this data: {difference}. "
            "Use the same data and privacy options as then, or make it again with "
            "`fedrt partition`."
        )

    def require(sound: object, what: str) -> None:
        if not sound:
            raise InputError(f"{path} is damaged: its {what} are missing or wrong. {_REMEDY}")

    def integers(key: str, below: int) -> Ints:
        values = arrays.get(key, np.zeros((), dtype=np.int64))
        require(values.ndim == 1 and values.dtype == np.int64, key)
        require(((values >= 0) & (values < below)).all(), key)
        return values

    def groups(split: Split, below: int) -> Groups:
        rows = integers(f"{split}.rows", below)
        sizes = integers(f"{split}.sizes", len(rows) + 1)
        require(sizes.sum() == len(rows), f"{split}.sizes")
        require(len(sizes) == len(arrays["train.sizes"]), f"{split}.sizes")
        return Groups(rows, sizes)

    train, validation = groups("train", examples[0]), groups("validation", examples[0])
    require(len(header.names) in (0, len(train)), "client names")
    if first_format:
        # It lists a client's only example for validation too.
        owners = train.owners()
        lone = np.full(len(train), -1)
        lone[owners] = np.where(train.sizes[owners] == 1, train.rows, -1)
        validation = validation.where(validation.rows != lone[validation.owners()])
        header.notes.append(_SAMPLED)
    return Deal(
        train,
        integers("unlabelled", examples[0]),
        groups("test", examples[1]) if header.test == "own" else header.test,
        validation if len(validation.rows) else None,
        header.names,
        header.notes,
        integers("test_sample", examples[1]) if "test_sample" in arrays else None,
    )


def _read(path: Path) -> tuple[_Header, dict[str, Ints]]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check partition.path.")
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY, "")
            version = _Version.model_validate_json(text).format_version
            if not 1 <= version <= FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this fedrt reads 1 to "
                    f"{FORMAT_VERSION}. {_REMEDY}"
                )
            keys = file.keys()
            return _Header.model_validate_json(text), {key: file.get_tensor(key) for key in keys}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Check partition.path.") from error
    except (SafetensorError, ValidationError, TypeError) as error:
        raise InputError(f"{path} is not a saved partition, or is cut short. {_REMEDY}") from error


def _digest(dataset: Dataset) -> str:
    """Of every example's input, label and owner.

    Unlike the fingerprint, it is blind to what leaves the rows as they are: the inputs' shape, the
    type that stores them, the number of classes or tokens, and word vectors.
    """
    digest = hashlib.sha256()
    for examples in (dataset.train, dataset.test):
        inputs: Any = examples.inputs
        # Windows would expand eightyfold if each were read.
        parts = [inputs.text, inputs.starts] if isinstance(inputs, Windows) else [inputs]
        if isinstance(inputs, Lazy):
            # Other transforms leave the rows as they are.
            parts = [inputs.indices]
        for array in (*parts, examples.labels, examples.owners):
            if array is None:
                continue
            pixels = array.dtype == np.uint8 and array is inputs and not dataset.vocabulary
            kind = "u1" if pixels else "<f4" if array.dtype.kind == "f" else "<i8"
            step = max(1, _CHUNK_VALUES // math.prod(array.shape[1:]))
            for start in range(0, len(array), step):
                digest.update(np.ascontiguousarray(array[start : start + step], kind).data)
    return digest.hexdigest()


def _sampled_digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for examples in (dataset.train, dataset.test):
        step = max(1, len(examples) // 256)
        for array in (examples.labels, examples.inputs[::step]):
            digest.update(np.asarray(array, dtype="<f4").tobytes())
    return digest.hexdigest()
