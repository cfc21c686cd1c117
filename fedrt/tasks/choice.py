"""The one place where a task is chosen: by name, or from the targets, the outputs and the loss."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedrt.base.errors import InputError
from fedrt.base.references import is_reference, resolve
from fedrt.data.arrays import squeezed
from fedrt.data.dataset import Dataset
from fedrt.data.labels import are_measurements
from fedrt.data.source import Reader
from fedrt.data.spelling import listed
from fedrt.data.targets import Wanted
from fedrt.data.unlabelled import NO_LABEL
from fedrt.tasks import probes
from fedrt.tasks.categorical import Binary, Classes, Multilabel, YesOrNo, are_bits
from fedrt.tasks.criterion import AUTO, Criterion, is_own
from fedrt.tasks.positions import Positions
from fedrt.tasks.task import Task, Trial, relabelled, target_shape
from fedrt.tasks.values import Values


class Fitted(NamedTuple):
    task: Task
    dataset: Dataset
    criterion: Criterion


@dataclass(frozen=True)
class Choice:
    asked: Task
    loss: Any
    read: Reader
    try_model: Callable[[Dataset], Trial]

    def make(self) -> tuple[Task, Dataset]:
        """The task, and the data with its targets."""
        is_named = self.asked.name != AUTO
        if is_own(self.asked, self.loss):
            found = self._named_with_own_loss() if is_named else self._for_own_loss()
            _require_ignoring(found)
            return found[:2]
        if is_named:
            return self._fitted(self.asked, self.read(Wanted(self.asked.form)))[:2]
        refusals = []
        for kind, dataset in self._for_built_in_loss():
            try:
                return self._fitted(self._new(kind), dataset)[:2]
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _new(self, kind: type[Task]) -> Task:
        return kind(name=kind.kind, recode=self.asked.recode)

    def _fitted(self, task: Task, dataset: Dataset) -> Fitted:
        if isinstance(task, Positions) and task.ignore == NO_LABEL and is_reference(self.loss):
            ignored = getattr(resolve(self.loss), "ignore_index", None)
            task = task.model_copy(update={"ignore": ignored} if isinstance(ignored, int) else {})
        dataset = task.encode(dataset)
        trial = self.try_model(dataset)
        task, dataset = task.fit(dataset, trial)
        return Fitted(task, dataset, Criterion(task, self.loss, trial.outputs, trial.targets))

    def _for_built_in_loss(self) -> Iterator[tuple[type[Task], Dataset]]:
        """The likeliest comes first."""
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

    def _named_with_own_loss(self) -> Fitted:
        task = self.asked
        dataset = self.read(Wanted(floats="given")) if isinstance(task, Binary) else None
        if dataset is None or not (dataset.classes or are_bits(dataset)):
            dataset = self.read(Wanted(task.form))
        found = self._fitted(task, dataset)
        if task.recode:
            return found
        if "target" in dataset.transform and not probes.takes_differences(found.criterion):
            return self._fitted(task, self.read(Wanted("given")))
        if (names := _renumbered(found.dataset)) and not _has_meaning(found):
            raise InputError(
                f"task={task.kind} would number the labels {listed(names, 10)} from 0, and the "
                f"loss {found.criterion.name} seems to take them as they are. Leave out task=, "
                "or list the labels in data.classes to have them numbered."
            )
        return found

    def _for_own_loss(self) -> Fitted:
        dataset = self.read(Wanted(floats="given"))
        if dataset.classes:
            if self.asked.recode:
                with suppress(InputError):
                    return self._fitted(self._new(Classes), dataset)
            if found := self._first_with_meaning((Classes, Binary, Task), dataset):
                return found
            # Numbers reach the loss as they were written. Names have only their positions.
            with suppress(InputError):
                dataset = self.read(Wanted("given"))
        elif numbered := _numbered(dataset):
            # Floats of 0 and 1 stay floats for a single output, and `recode` makes others values.
            kinds = (
                (Classes,) if are_bits(dataset) or self.asked.recode else (Classes, Binary, Task)
            )
            if found := self._first_with_meaning(kinds, numbered):
                return self._fitted(self._new(type(found.task)), self.read(Wanted("classes")))
        keeps_task = self.asked.recode and "columns" not in dataset.transform
        shaped = () if keeps_task or dataset.classes else (Binary, Multilabel, Positions)
        if found := self._first_with_meaning(shaped, dataset):
            return found
        dataset = self.read(Wanted(floats="values")) if self.asked.recode else dataset
        try:
            return self._fitted(self._new(Task), dataset)
        except InputError:
            if not _are_whole(dataset) or dataset.lazy:
                raise
            return self._fitted(self._new(Task), relabelled(dataset, lambda y: y.astype(np.int64)))

    def _first_with_meaning(self, kinds: Iterable[type[Task]], dataset: Dataset) -> Fitted | None:
        for kind in kinds:
            with suppress(InputError):
                if _has_meaning(found := self._fitted(self._new(kind), dataset)):
                    return found
        return None


def _has_meaning(found: Fitted) -> bool:
    """Whether a user's loss treats the outputs and the targets as the task's metrics would."""
    task, dataset, criterion = found
    if task.kind == "own":
        return probes.only_compares(criterion)
    if isinstance(task, YesOrNo) and task.class_axis(criterion.outputs) is None:
        return probes.takes_bits(criterion, bool(task.probabilities))
    if isinstance(task, Positions):
        return True
    # A label that lies apart, and that the loss takes as it is, may be one that it ignores.
    names = [] if task.recode else _renumbered(dataset)
    if names and names[-1] - names[0] >= len(names) and probes.takes_labels(criterion, names):
        return False
    return probes.takes_classes(criterion, dataset.classes or 2)


def _require_ignoring(found: Fitted) -> None:
    """Cross-entropy ignores the mark, but another loss may take it for a number."""
    task, dataset, criterion = found
    labels = dataset.train.labels
    if dataset.classes or labels.min() != NO_LABEL or task.kind == "values":
        return
    is_mark = _are_whole(dataset) and (labels[labels < 0] == NO_LABEL).all()
    if is_mark and probes.learns_from(criterion, NO_LABEL):
        raise InputError(
            f"Some labels are {NO_LABEL}, which marks those that do not count, but the loss "
            f"{criterion.name} takes it for a number. Mask them in the loss, or leave them out."
        )


def _renumbered(dataset: Dataset) -> list[int]:
    """The labels, if they are numbers that became others without the user's word."""
    names: list[Any] = dataset.transform.get("classes", [])
    is_ours = "classes" in dataset.fitted and all(isinstance(name, int) for name in names)
    return names if is_ours and names != list(range(len(names))) else []


def _numbered(dataset: Dataset) -> Dataset | None:
    """Whole floats as classes, for a trial. Reading them so could ask needless questions."""
    labels = dataset.train.labels
    if squeezed(target_shape(dataset)) or not _are_whole(dataset) or are_measurements(labels):
        return None
    found = np.unique(np.concatenate([labels, dataset.test.labels]))
    # Marks of rows without a label are no classes.
    found = found[found >= 0] if np.count_nonzero(found >= 0) > 1 else found
    return relabelled(
        dataset,
        lambda own: np.searchsorted(found, own[:, 0]),
        classes=max(len(found), 2),
        transform=dataset.transform | {"classes": [int(name) for name in found]},
        fitted=("classes",),
    )


def _are_whole(dataset: Dataset) -> bool:
    splits = (dataset.train.labels, dataset.test.labels)
    is_whole = all(own.dtype.kind != "f" or (own == np.floor(own)).all() for own in splits)
    return is_whole and "target" not in dataset.transform
