"""`data.scale=client`: a table's numbers, standardised by each client's own training rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.columns import width_of
from fedrt.data.dataset import Dataset
from fedrt.data.raw import Array
from fedrt.partitions.groups import Groups, Ints
from fedrt.partitions.partition import Listed, Partition


def scale_by_client(dataset: Dataset, partition: Partition, test_apart: bool) -> Dataset:
    """Rows that are no one client's are scaled among themselves, as `test_apart` has all tests."""
    if "columns" not in dataset.transform:
        raise InputError(
            "data.scale=client standardises a table's columns, and this data is no table. "
            "Remove it, or set data.mean and data.std."
        )
    groups, measured = _groups(dataset, partition, test_apart)
    train, test = dataset.train, dataset.test

    def scaled(train: Array, test: Array, columns: Array) -> list[Array]:
        both = _scaled(np.concatenate([train, test]), columns, groups, measured, dataset)
        return np.split(both, [len(train)])

    inputs = scaled(train.inputs, test.inputs, _numeric(dataset.transform))
    labels = [train.labels, test.labels]
    if "target" in dataset.transform:
        labels = scaled(train.labels, test.labels, np.ones(dataset.outputs))
    return replace(
        dataset,
        train=replace(train, inputs=inputs[0], labels=labels[0]),
        test=replace(test, inputs=inputs[1], labels=labels[1]),
    )


def scale_like(inputs: Array, dataset: Dataset, rows: Ints) -> Array:
    """New inputs, by the statistics of these training rows alone."""
    both = np.concatenate([dataset.train.inputs[rows], inputs])
    groups, measured = np.zeros(len(both), np.int64), np.arange(len(both)) < len(rows)
    return _scaled(both, _numeric(dataset.transform), groups, measured, dataset)[len(rows) :]


def units_like(dataset: Dataset, rows: Ints) -> Array:
    """The centre and the spread that these training rows give each target, as [2, 1, targets]."""
    groups, measured = np.zeros(len(rows), np.int64), np.ones(len(rows), bool)
    return _units(dataset.train.labels[rows], groups, measured)[:, :1]


def units_of_tests(dataset: Dataset, partition: Partition, test_apart: bool) -> Array:
    """The same for each test row, as [2, rows, targets]."""
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    return _units(labels, *_groups(dataset, partition, test_apart))[:, len(dataset.train) :]


def _numeric(transform: dict[str, Any]) -> Array:
    """Which features each client scales."""
    plans = transform["columns"]
    return np.repeat(["scale" in plan for plan in plans], list(map(width_of, plans)))


def _groups(dataset: Dataset, partition: Partition, test_apart: bool) -> tuple[Ints, Array]:
    """For the rows of both splits: whose statistics scale each, and whether it adds to them."""
    trainers = holders = None
    if isinstance(partition, Listed):
        trainers = _owners(len(dataset.train), partition.train)
        holders = _owners(len(dataset.train), partition.train, partition.validation)
    if trainers is None or holders is None:
        raise InputError(
            "data.scale=client needs each row to have one client, and here clients share rows. "
            "Use another partition, such as iid or dirichlet."
        )
    testers = None
    if isinstance(partition, Listed) and isinstance(partition.test, Groups) and not test_apart:
        testers = _owners(len(dataset.test), partition.test)
    if testers is None:
        testers = np.full(len(dataset.test), -1)

    # Two more groups hold the training set's other rows, and the test set's.
    others = partition.clients + (np.arange(len(holders) + len(testers)) >= len(holders))
    groups = np.concatenate([holders, testers])
    ownerless = (groups < 0) | np.isin(groups, list(partition.empty))
    groups = np.where(ownerless, others, groups)
    return groups, ownerless | np.concatenate([trainers >= 0, np.zeros(len(testers), bool)])


def _scaled(rows: Array, columns: Array, groups: Ints, measured: Array, dataset: Dataset) -> Array:
    flat = rows.reshape(len(rows), -1)
    for column in np.flatnonzero(columns):
        filled = _filled(flat[:, column], groups, measured, dataset.transform["missing"])
        centre, spread = _moments(filled, groups, measured)
        flat[:, column] = (filled - centre) / spread
    return flat.reshape(rows.shape).astype(np.float32)


def _units(labels: Array, groups: Ints, measured: Array) -> Array:
    return np.stack([_moments(column, groups, measured) for column in labels.T], axis=-1)


def _owners(rows: int, *splits: object) -> Ints | None:
    """Each row's client, or -1. None if some row has two."""
    owners, listed = np.full(rows, -1), [own for own in splits if isinstance(own, Groups)]
    for groups in listed:
        owners[groups.rows] = groups.owners()
    return owners if all((owners[own.rows] == own.owners()).all() for own in listed) else None


def _filled(values: Array, groups: Ints, measured: Array, how: str) -> Array:
    """Gaps get the median or the mean of their group. One that measured nothing has only zeros."""
    present = ~np.isnan(values)
    if present.all():
        return values
    own, known = groups[measured & present], values[measured & present]
    counts = np.bincount(own, minlength=groups.max() + 1)
    if how == "mean":
        fill = np.bincount(own, known, len(counts)) / np.maximum(counts, 1)
    else:
        ordered, starts = np.append(known[np.lexsort((known, own))], 0), np.cumsum(counts) - counts
        fill = (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2
    return np.where(counts[groups] > 0, np.where(present, values, fill[groups]), 0)


def _moments(values: Array, groups: Ints, measured: Array) -> tuple[Array, Array]:
    """The mean and the deviation of each value's group."""

    def mean(of: Array) -> Array:
        sums = np.bincount(groups, of * measured)
        return np.asarray(sums / np.maximum(np.bincount(groups, measured), 1))[groups]

    centre = mean(values)
    spread = np.sqrt(mean((values - centre) ** 2))
    # A constant column's deviation is rounding error, which must not be blown up.
    return centre, np.where(spread > 1e-12 * np.abs(centre), spread, 1)
