"""Tasks whose outputs are logits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrt.base.errors import InputError
from fedrt.data import store
from fedrt.data.arrays import squeezed
from fedrt.data.dataset import Dataset
from fedrt.data.raw import Array
from fedrt.data.spelling import listed
from fedrt.data.targets import Form
from fedrt.scoring import Kind
from fedrt.tasks import losses
from fedrt.tasks.task import Task, Trial, relabelled, target_shape

_RESHAPING = ("View", "Unsafe", "Reshape", "Squeeze", "Unsqueeze", "Select", "Clone", "Permute")


class Categorical(Task):
    def class_axis(self, outputs: Tensor) -> int | None:
        """The axis of a softmax, or None if each output is a yes or a no of its own."""
        return 1

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def mix(self, members: list[Tensor], shares: Tensor) -> Tensor:
        """Their probabilities are mixed."""
        logs = torch.stack([self._log_probabilities(own) for own in members], dim=-1)
        mixed, axis = (logs + shares.log()).logsumexp(-1), self.class_axis(members[0])
        return mixed[..., 1] - mixed[..., 0] if axis is None else mixed.movedim(-1, axis)

    def divergence(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        logs = [self._log_probabilities(own, temperature) for own in (outputs, teacher)]
        each = functional.kl_div(logs[0], logs[1], reduction="none", log_target=True).sum(-1)
        return temperature**2 * each.reshape(len(outputs), -1).mean(1)

    def _log_probabilities(self, outputs: Tensor, temperature: float = 1) -> Tensor:
        """With the classes last."""
        logits, axis = self.logits(outputs) / temperature, self.class_axis(outputs)
        if axis is None:
            return functional.logsigmoid(torch.stack([-logits, logits], dim=-1))
        return logits.movedim(axis, -1).log_softmax(-1)


class Classes(Categorical):
    """One class for each example."""

    metrics: ClassVar[tuple[Any, ...]] = ("accuracy",)
    kind: ClassVar[Kind] = "classes"
    form: ClassVar[Form] = "classes"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {
        "cross_entropy": losses.cross_entropy,
        "mse": losses.mse_of_classes,
    }

    def encode(self, dataset: Dataset) -> Dataset:
        if not dataset.classes:
            raise InputError("task=classes needs classes, and this data has numbers. Remove it.")
        return dataset

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        count = dataset.classes or 0
        if len(trial.shape) != 1 or trial.shape[0] < count:
            regress = "Give it an output for each class. For regression, set task=values."
            raise trial.misfit(f"{count} classes", count, remedy=regress * (trial.shape < (2,)))
        names = dataset.transform.get("classes", [])
        if names == list(range(len(names))):
            return self, dataset
        fit = all(isinstance(name, int) and 0 <= name < trial.shape[0] for name in names)
        # An order that the user has listed stands.
        if fit and "classes" in dataset.fitted and not (trial.sizes_itself or self.recode):
            return self, _as_numbered(dataset, np.array(names), trial.shape[0])
        note = f"Classes are numbered from 0 in this order: {listed(names, 10)}."
        return self, replace(dataset, notes=(*dataset.notes, note))

    def chance(self, targets: Array, rows: Array) -> dict[str, float]:
        return _of_commonest(targets[rows], "cross_entropy")


def _as_numbered(dataset: Dataset, names: Array, outputs: int) -> Dataset:
    """With the labels that the data came with, which name the model's outputs."""
    return relabelled(
        dataset,
        names.__getitem__,
        classes=int(names.max()) + 1,
        # A function that makes the model must be asked for what it was asked in the trial.
        width=dataset.outputs,
        transform=dataset.transform | {"classes": list(range(outputs))},
        fingerprint=store.digest_of([dataset.fingerprint, names.tolist()]),
    )


def _of_commonest(labels: Array, *entropies: str) -> dict[str, float]:
    counts = np.bincount(labels.reshape(-1).astype(np.int64))
    shares = counts[counts > 0] / len(labels)
    entropy = abs(float(shares @ np.log(shares)))
    scores = {"accuracy": 100 * int(counts.max()) / len(labels), "auc": 0.5}
    return scores | dict.fromkeys(entropies, entropy)


class YesOrNo(Categorical):
    probabilities: bool | None = None
    """Whether the model gives probabilities, not logits: by default, if it ends in a sigmoid."""

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs.logit(torch.finfo(outputs.dtype).eps) if self.probabilities else outputs

    def mix(self, members: list[Tensor], shares: Tensor) -> Tensor:
        mixed = super().mix(members, shares)
        return mixed.sigmoid() if self.probabilities else mixed

    def _settled(self, trial: Trial) -> Self:
        if self.probabilities is not None:
            return self
        step: Any = trial.outputs.grad_fn
        while step and step.name().startswith(_RESHAPING):
            step = step.next_functions[0][0]
        ends_in_sigmoid = bool(step and step.name().startswith("Sigmoid"))
        return self.model_copy(update={"probabilities": ends_in_sigmoid})


class Binary(YesOrNo):
    """Yes or no for each example, from one logit or from the difference of two."""

    metrics: ClassVar[tuple[Any, ...]] = ("accuracy", "auc")
    kind: ClassVar[Kind] = "binary"
    form: ClassVar[Form] = "classes"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {
        "bce": losses.bce,
        "cross_entropy": losses.bce,
    }

    def encode(self, dataset: Dataset) -> Dataset:
        if dataset.classes is None:
            if squeezed(target_shape(dataset)) or not are_bits(dataset):
                raise InputError("task=binary needs a label of 0 or 1 for each example.")
            return replace(super().encode(dataset), width=1)
        names = dataset.transform.get("classes", range(dataset.classes))
        if len(names) != 2:
            raise InputError(
                f"task=binary needs two labels, and the data has {listed(names, 10)}. "
                "List those that count as positive in data.positive."
            )
        if list(names) == [0, 1]:
            return replace(dataset, width=1)
        note = f"'{names[1]}' is positive and '{names[0]}' negative. data.positive overrides it."
        return replace(dataset, width=1, notes=(*dataset.notes, note))

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        if trial.shape not in ((), (1,), (2,)):
            raise trial.misfit("a yes or a no", 1)
        return self._settled(trial), dataset

    def class_axis(self, outputs: Tensor) -> int | None:
        return 1 if outputs.shape[1:] == (2,) else None

    def view(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(outputs)
        margins = logits[:, 1] - logits[:, 0] if self.class_axis(outputs) else logits.flatten()
        return margins, targets.flatten().long()

    def chance(self, targets: Array, rows: Array) -> dict[str, float]:
        return _of_commonest(targets[rows], *self.built_in_losses)


class Multilabel(YesOrNo):
    """Yes or no for each of several labels."""

    metrics: ClassVar[tuple[Any, ...]] = ("f1",)
    kind: ClassVar[Kind] = "multilabel"
    built_in_losses: ClassVar[dict[str, Callable[..., Tensor]]] = {"bce": losses.bce}

    def encode(self, dataset: Dataset) -> Dataset:
        if len(target_shape(dataset)) != 1 or not are_bits(dataset):
            raise InputError(
                "task=multilabel needs a row of 0s and 1s for each example, but a label has shape "
                f"{list(target_shape(dataset))} and values from {dataset.train.labels.min():g} to "
                f"{dataset.train.labels.max():g}. In a table, list the columns in data.label."
            )
        return replace(dataset, width=target_shape(dataset)[0])

    def fit(self, dataset: Dataset, trial: Trial) -> tuple[Self, Dataset]:
        if trial.shape != (dataset.outputs,):
            raise trial.misfit(f"{dataset.outputs} labels an example", dataset.outputs)
        return self._settled(trial), dataset

    def class_axis(self, outputs: Tensor) -> None:
        return None

    def view(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.logits(outputs), targets.long()

    def strata(self, train: Array, test: Array) -> tuple[Array, Array]:
        """Each example's rarest label. Those without any are a class of their own."""
        order = np.argsort(np.count_nonzero(train, axis=0), kind="stable")

        def rarest(labels: Array) -> Array:
            return np.where(labels.any(1), order[(labels != 0)[:, order].argmax(1)], len(order))

        return rarest(train), rarest(test)


def are_bits(dataset: Dataset) -> bool:
    splits = (dataset.train.labels, dataset.test.labels)
    return all(np.count_nonzero(own) == np.count_nonzero(own == 1) for own in splits)
