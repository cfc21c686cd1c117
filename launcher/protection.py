"""Keeps clients' rows out of the transform and the model's shape, which a private run publishes."""

from collections.abc import Callable

import numpy as np
from torch.nn import Module

from fedrt.base.errors import InputError
from fedrt.base.references import resolve
from fedrt.base.toml import Layer
from fedrt.data import Dataset, Source
from fedrt.data.raw import Array
from fedrt.partitions import Listed
from fedrt.runtime.job import Job

BLIND = {"scale": "client", "text": "hashed"}
LEAKS = {
    "scale": "the mean and the deviation of all clients' rows. Set data.scale=client",
    "text": "the words or categories that clients used. Set data.text=hashed",
    "vocabulary": "the largest token that a client used. Set data.vocabulary",
    **dict.fromkeys(
        ("mean", "std"), "that the clients' images are dark. Set data.mean and data.std"
    ),
    "bits": "how bright the clients' brightest pixel is. Set data.bits",
    "ignore": "which columns looked empty or like identifiers. List those in data.ignore, or "
    "the others in data.features",
}


def blind_defaults(source: Source, dataset: Dataset) -> Layer:
    """What privacy changes in the reading of this data, unless the user has chosen."""
    open_options = set(dataset.fitted) - source.model_fields_set
    return {f"data.{option}": value for option, value in BLIND.items() if option in open_options}


def check(job: Job) -> None:
    for option in job.dataset.fitted:
        # These are applied after the cache, which cannot know that they were given.
        if option in ("mean", "std") and getattr(job.config.data, option):
            continue
        if leak := _lone_class(job) if option == "classes" else LEAKS[option]:
            raise _refusal(leak)
    if leak := _lone_target(job):
        raise _refusal(leak)


def _refusal(leak: str) -> InputError:
    return InputError(
        f"privacy=gaussian cannot protect this run, because its files would show {leak}. "
        "For a mere simulation, set privacy.seed."
    )


def _lone_class(job: Job) -> str | None:
    """The list of classes must be the same without any one client."""
    if not len(lone := _lone(job, lambda labels: labels.reshape(-1))):
        return None
    name = job.dataset.transform["classes"][lone[0]]
    return f"the class '{name}', which one client alone has. Give a public list as data.classes"


def _lone_target(job: Job) -> str | None:
    """So must the task, and the size of a model that is made for it."""
    config, last = job.config, job.dataset.outputs - 1

    def is_lone(test: Callable[[Array], Array]) -> bool:
        return 1 in _lone(job, lambda own: np.any(test(own).reshape(len(own), -1), axis=1))

    is_guessed = job.task.kind == "values" and config.task.name == config.loss == "auto"
    if is_guessed and is_lone(lambda labels: labels != np.floor(labels)):
        return "that one client alone has labels with fractions. Set task=values"
    is_sized = job.task.kind == "positions" and not isinstance(resolve(config.model.name), Module)
    if is_sized and last > 1 and is_lone(lambda labels: labels == last):
        return f"the class {last}, which one client alone has. Give the model as a module"
    return None


def _lone(job: Job, classify: Callable[[Array], Array]) -> Array:
    """Of the kinds from 0 that `classify` gives examples, those that only one client shows."""
    dataset, partition = job.dataset, job.partition
    kinds, owners = classify(dataset.train.labels), dataset.train.owners
    if owners is None and isinstance(partition, Listed):
        kinds, owners = kinds[partition.train.rows], partition.train.owners()
    if owners is None:
        return np.empty(0, np.int64)
    tested = classify(dataset.test.labels)
    if dataset.test.owners is not None:
        kinds = np.concatenate([kinds, tested])
        owners = np.concatenate([owners, dataset.test.owners])
    count = int(kinds.max()) + 1
    holders = np.bincount(np.unique(owners * count + kinds) % count)
    return np.setdiff1d(np.flatnonzero(holders == 1), tested if job.public_test else [])
