"""Keeps clients' rows out of the transform and the model's shape, which a private run publishes."""

import numpy as np

from fedrt.base.errors import InputError
from fedrt.base.toml import Layer
from fedrt.data import Dataset, Source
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
            raise InputError(
                f"privacy=gaussian cannot protect this run, because its files would show {leak}. "
                "For a mere simulation, set privacy.seed."
            )


def _lone_class(job: Job) -> str | None:
    """The list of classes must be the same without any one client."""
    dataset, partition = job.dataset, job.partition
    labels, owners = dataset.train.labels, dataset.train.owners
    if owners is None and isinstance(partition, Listed):
        labels, owners = labels[partition.train.rows], partition.train.owners()
    if owners is None:
        return None
    if dataset.test.owners is not None:
        labels = np.concatenate([labels, dataset.test.labels])
        owners = np.concatenate([owners, dataset.test.owners])
    assert dataset.classes
    holders = np.bincount(np.unique(owners * dataset.classes + labels) % dataset.classes)
    lone = np.setdiff1d(
        np.flatnonzero(holders == 1), dataset.test.labels if job.public_test else []
    )
    if not len(lone):
        return None
    name = dataset.transform["classes"][lone[0]]
    return f"the class '{name}', which one client alone has. Give a public list as data.classes"
