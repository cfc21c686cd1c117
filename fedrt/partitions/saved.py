"""A partition as a file: safetensors arrays of rows, tied to the data by a digest."""

import hashlib
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError, field_validator
from safetensors import SafetensorError, safe_open

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.local_tests import ByClass, LocalTest, Whole
from fedrt.partitions.on_demand import OnDemand
from fedrt.partitions.partition import Listed, Partition, Split
from fedrt.partitions.partitioner import Deal, Dealer

FORMAT_VERSION = 1
_KEY = "fedrt_partition"
# Inputs are sampled for the digest, since text windows would expand eightyfold if all were read.
_SAMPLED_INPUTS = 256
_REMEDY = "Make it again with `fedrt partition`."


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
        notes=list(partition.notes),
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
    if header.examples != examples or header.digest != _digest(dataset):
        difference = (
            "it has as many examples, but their content or order differs"
            if header.examples == examples
            else "it has {:,} training and {:,} test examples, not {:,} and {:,}".format(
                *examples, *header.examples
            )
        )
        raise InputError(
            f"{path} was not made for this data: {difference}. "
            "Use the same data options as then, or make it again with `fedrt partition`."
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
            if version != FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this fedrt reads version "
                    f"{FORMAT_VERSION}. {_REMEDY}"
                )
            keys = file.keys()
            return _Header.model_validate_json(text), {key: file.get_tensor(key) for key in keys}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Check partition.path.") from error
    except (SafetensorError, ValidationError, TypeError) as error:
        raise InputError(f"{path} is not a saved partition, or is cut short. {_REMEDY}") from error


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for examples in (dataset.train, dataset.test):
        step = max(1, len(examples) // _SAMPLED_INPUTS)
        for array in (examples.labels, examples.inputs[::step]):
            digest.update(np.asarray(array, dtype="<f4").tobytes())
    return digest.hexdigest()
