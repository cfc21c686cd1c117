"""Ways to divide a dataset among clients."""

from typing import Any

from fedrt.base.errors import unknown
from fedrt.base.references import spell
from fedrt.data.dataset import Dataset
from fedrt.partitions.by_label import LabelSkew, Shards
from fedrt.partitions.by_size import Iid, Quantity
from fedrt.partitions.dirichlet import Dirichlet, DirichletClient, FbDirichlet
from fedrt.partitions.natural import Natural
from fedrt.partitions.partition import Listed, Partition, Split
from fedrt.partitions.partitioner import Partitioner
from fedrt.partitions.resample import Resample
from fedrt.partitions.saved import Saved

__all__ = ["NAMES", "Listed", "Partition", "Partitioner", "Split", "choose", "default_name"]

_BUILT_IN: dict[str, tuple[type[Partitioner], str]] = {
    "iid": (Iid, "Shuffled and dealt evenly"),
    "dirichlet": (Dirichlet, "Each class is divided among the clients by a Dirichlet draw"),
    "dirichlet_client": (DirichletClient, "Equal clients, each with a Dirichlet mix of classes"),
    "label_skew": (LabelSkew, "Each client holds a fixed number of classes"),
    "shards": (Shards, "Sorted by label and dealt in shards, as in the FedAvg paper"),
    "quantity": (Quantity, "The same mix of classes, in sizes from a Dirichlet draw"),
    "natural": (Natural, "The data's own clients: writers, speakers, users"),
    "fb_dirichlet": (FbDirichlet, "FedBench's Dirichlet split of both training and test data"),
    "resample": (Resample, "Any number of clients, each drawing from all the data when sampled"),
    "saved": (Saved, "A split that `fedrt partition` saved"),
}

NAMES = {name: description for name, (_, description) in _BUILT_IN.items()}


def choose(name: Any) -> type[Partitioner]:
    """The class that holds the options of the partition `name`."""
    if not isinstance(name, str) or name not in _BUILT_IN:
        raise unknown("partition", spell(name), NAMES)
    return _BUILT_IN[name][0]


def default_name(dataset: Dataset) -> str:
    return "iid" if dataset.train.owners is None and dataset.devices is None else "natural"
