"""The one place where a task is chosen: by name, or from the targets, the outputs and the loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset
from fedrt.data.labels import are_measurements
from fedrt.data.source import Reader
from fedrt.data.targets import Wanted
from fedrt.tasks.categorical import Binary, Classes, Multilabel, YesOrNo, are_bits
from fedrt.tasks.criterion import AUTO, Criterion, is_own
from fedrt.tasks.positions import Positions
from fedrt.tasks.task import Task, Trial, relabelled, squeezed, target_shape
from fedrt.tasks.values import Values

Candidates = Iterator[tuple[type[Task], Dataset]]


@dataclass(frozen=True)
class Choice:
    asked: Task
    loss: Any
    read: Reader
    try_model: Callable[[Dataset], Trial]

    def make(self) -> tuple[Task, Dataset]:
        """The first task that fits, and the data with its targets."""
        own = is_own(self.asked, self.loss)
        if self.asked.name != AUTO:
            return self._fitted(self.asked, self._as_named(own))[:2]
        refusals = []
        for kind, dataset in self._for_own_loss() if own else self._for_built_in_loss():
            try:
                task, dataset, criterion = self._fitted(self._new(kind), dataset)
            except InputError as refusal:
                refusals.append(refusal)
                continue
            if not own or _has_meaning(task, criterion):
                return task, dataset
        # The likeliest built-in task comes first, and the one that takes any loss comes last.
        raise refusals[-1 if own else 0]

    def _new(self, kind: type[Task]) -> Task:
        return kind(name=kind.kind, recode=self.asked.recode)

    def _fitted(self, task: Task, dataset: Dataset) -> tuple[Task, Dataset, Criterion]:
        dataset = task.encode(dataset)
        trial = self.try_model(dataset)
        task, dataset = task.fit(dataset, trial)
        return task, dataset, Criterion(task, self.loss, trial.outputs, trial.targets)

    def _as_named(self, own: bool) -> Dataset:
        if own and isinstance(self.asked, Binary):
            dataset = self.read(Wanted(floats="given"))
            if dataset.classes or are_bits(dataset):
                return dataset
        return self.read(Wanted(self.asked.form))

    def _for_built_in_loss(self) -> Candidates:
        regression = self.loss in Values.built_in_losses
        dataset = self.read(Wanted(floats="values" if regression else None))
        kinds: list[type[Task]]
        if dataset.classes:
            binary = "positive" in dataset.transform or self.loss == "bce"
            kinds = [Binary, Classes] if binary else [Classes, Binary]
        elif regression or not _are_whole(dataset):
            kinds = [Values]
        else:
            is_row = len(target_shape(dataset)) == 1 and are_bits(dataset)
            kinds = [Multilabel, Positions] if is_row else [Positions]
        suited = [kind for kind in kinds if self.loss in (AUTO, *kind.built_in_losses)]
        for kind in suited or ([] if regression else kinds):
            if kind is not Values:
                yield kind, dataset
        if kinds == [Values] and dataset.train.labels.dtype.kind == "f":
            yield Values, dataset
        elif regression:
            yield Values, self.read(Wanted("values"))

    def _for_own_loss(self) -> Candidates:
        dataset = self.read(Wanted(floats="given"))
        names = dataset.transform.get("classes", [])
        if dataset.classes:
            are_named = "positive" in dataset.transform or any(isinstance(n, str) for n in names)
            yield Classes, dataset
            if are_named or names == [0, 1]:
                yield Binary, dataset
            # Numbers reach the loss as they were written. Names have only their positions.
            yield Task, dataset if are_named else self._numbers()
            return
        if self._holds_classes(dataset):
            yield Classes, self.read(Wanted("classes"))
        if not self.asked.recode or "columns" in dataset.transform:
            yield from ((kind, dataset) for kind in (Binary, Multilabel, Positions))
        yield Task, self.read(Wanted(floats="values")) if self.asked.recode else dataset

    def _numbers(self) -> Dataset:
        return self.read(Wanted("given"))

    def _holds_classes(self, dataset: Dataset) -> bool:
        """A file's whole numbers are classes if the model and the loss take them as such."""
        labels = dataset.train.labels
        if squeezed(target_shape(dataset)) or not _are_whole(dataset) or are_measurements(labels):
            return False
        found = np.unique(np.concatenate([labels, dataset.test.labels]))
        # Marks of rows without a label are no classes.
        found = found[found >= 0] if np.count_nonzero(found >= 0) > 1 else found
        numbered = relabelled(
            dataset, lambda own: np.searchsorted(found, own[:, 0]), classes=max(len(found), 2)
        )
        try:
            return self._fitted(self._new(Classes), numbered)[2].takes_classes()
        except InputError:
            return False


def _has_meaning(task: Task, criterion: Criterion) -> bool:
    """A single output is a yes or a no only if it is a probability, or the loss takes a logit."""
    if not isinstance(task, YesOrNo) or getattr(task, "axis", None):
        return True
    return bool(task.probabilities) or criterion.takes_logits()


def _are_whole(dataset: Dataset) -> bool:
    labels = dataset.train.labels
    is_whole = labels.dtype.kind != "f" or bool((labels == np.floor(labels)).all())
    return is_whole and "target" not in dataset.transform
