"""The built-in metrics, as formulas over the statistics of `Batch`.

The definitions are scikit-learn's, and tested against it. Its checks of input take a millisecond
or more a call, too long for thousands of clients, so ratios of sums are written out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedrt.base.errors import InputError, unknown
from fedrt.scoring.tallies import NOT_FINITE, Array, Kind, Tally, Undefined

MOST_RANKED_CLASSES = 1000
NOTHING_COUNTED = "every position is ignored"
NO_POSITIVES = "no example is positive or predicted positive"


class Counts(NamedTuple):
    """For each class or label."""

    right: Array
    true: Array
    predicted: Array


class Formulas:
    """Each public method is the metric of its name."""

    def __init__(self, tally: Tally, kind: Kind, classes: int | None) -> None:
        self.tally, self.kind, self.classes = tally, kind, classes
        self.two_classes = kind == "binary" or (classes == 2 and kind != "multilabel")

    def accuracy(self) -> float:
        return _percent(self._rows("hits"))

    def top5(self) -> float:
        return _percent(self._rows("top5_hits"))

    def per_class_accuracy(self) -> Array:
        right, true, predicted = self._counts
        if self.kind == "multilabel":
            examples = len(self.tally["confusions"])
            return np.asarray(100 * (examples - true - predicted + 2 * right) / examples)
        return np.asarray(100 * right / true)[: self.classes]

    def balanced_accuracy(self) -> Any:
        right, true, predicted = self._counts
        if self.kind == "multilabel":
            false = len(self.tally["confusions"]) - true
            return 100 * np.nanmean([right / true, (false - predicted + right) / false], 0).mean()
        return 100 * np.nanmean(right / true)

    def precision(self) -> Any:
        right, _, predicted = self._averaged()
        return _mean_ratio(right, predicted, "no example is predicted positive")

    def recall(self) -> Any:
        right, true, _ = self._averaged()
        return _mean_ratio(right, true, "no example is positive")

    def f1(self) -> Any:
        right, true, predicted = self._averaged()
        return _mean_ratio(2 * right, true + predicted, NO_POSITIVES)

    def dice(self) -> Any:
        right, true, predicted = self._foreground()
        return _mean_ratio(2 * right, true + predicted, NO_POSITIVES)

    def iou(self) -> Any:
        right, true, predicted = self._foreground()
        return _mean_ratio(right, true + predicted - right, NO_POSITIVES)

    def auc(self) -> Any:
        return self._one_against_rest(_share_of_ordered_pairs)

    def average_precision(self) -> Any:
        from sklearn.metrics import average_precision_score

        return self._one_against_rest(
            lambda positive, odds: average_precision_score(positive, np.nan_to_num(odds))
        )

    def calibration_error(self) -> Any:
        bins, gaps, counts = self._rows("calibration").T
        return np.abs(np.bincount(bins.astype(int), gaps)).sum() / counts.sum()

    def perplexity(self) -> Any:
        total, counted = self._rows("cross_entropy").sum(0)
        if not counted:
            raise Undefined(NOTHING_COUNTED)
        return np.exp(total / counted)

    def mae(self) -> Any:
        return self._rows("absolute_error").mean()

    def rmse(self) -> Any:
        return np.sqrt(self._rows("squared_errors").mean(0)).mean()

    def r2(self) -> Any:
        truth = self.tally["truth"].double().numpy()
        varies = (truth != truth[0]).any(0)
        if not varies.any():
            raise Undefined("the target is constant" if len(truth) > 1 else "there is one example")
        return (1 - self._rows("squared_errors").mean(0) / truth.var(0))[varies].mean()

    def _rows(self, statistic: str) -> Array:
        entry = self.tally[statistic]
        rows: Array = (entry["rows"] if isinstance(entry, dict) else entry).numpy()
        if not len(rows):
            raise Undefined(NOTHING_COUNTED)
        return rows

    @cached_property
    def _counts(self) -> Counts:
        rows = self._rows("confusions")
        if self.kind == "multilabel":
            return Counts((rows == 3).sum(0), (rows >> 1).sum(0, int), (rows & 1).sum(0, int))
        labels, predicted, counts = rows.T
        width = max(self.classes or 2, int(rows[:, :2].max()) + 1)
        return Counts(
            np.bincount(labels, counts * (labels == predicted), width),
            np.bincount(labels, counts, width),
            np.bincount(predicted, counts, width),
        )

    def _averaged(self) -> Counts:
        """Class 1 of two, every label, or else the classes that occur."""
        if self.kind == "multilabel":
            return self._counts
        return self._occurring(slice(1, 2) if self.two_classes else slice(None))

    def _foreground(self) -> Counts:
        if self.two_classes:
            return self._averaged()
        # Class 0 of a mask is its background, whose size would hide the objects.
        return self._occurring(slice(1 if self.kind == "positions" else 0, None))

    def _occurring(self, classes: slice) -> Counts:
        occurs = (self._counts.true + self._counts.predicted)[classes] > 0
        return Counts(*(own[classes][occurs] for own in self._counts))

    def _one_against_rest(self, measure: Callable[[Array, Array], Any]) -> Any:
        """The mean over the classes or labels that have examples on both sides."""
        odds, truth = self._rows("log_odds"), self._rows("truth")
        if np.isnan(odds).any():
            raise Undefined(NOT_FINITE)
        if self.kind != "multilabel":
            truth = truth[:, None] == (1 if self.two_classes else np.arange(odds.shape[1]))
        mixed = np.flatnonzero(truth.any(0) & ~truth.all(0))
        if not len(mixed):
            raise Undefined("the examples have only one class")
        return np.mean([measure(truth[:, own], odds[:, own]) for own in mixed])


def _percent(ticks: Array) -> float:
    hits, counted = (np.count_nonzero(ticks), len(ticks)) if ticks.ndim == 1 else ticks.sum(0)
    if not counted:
        raise Undefined(NOTHING_COUNTED)
    return 100 * int(hits) / int(counted)


def _mean_ratio(parts: Array, wholes: Array, reason: str) -> Any:
    """As in scikit-learn, 0 / 0 counts as 0 beside classes that have a ratio."""
    if not wholes.any():
        raise Undefined(reason)
    return (parts / np.maximum(wholes, 1)).mean()


def _share_of_ordered_pairs(positive: Array, odds: Array) -> Any:
    """The area under the ROC curve, after Mann and Whitney. A tie counts half."""
    negatives, positives = np.sort(odds[~positive]), odds[positive]
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return below.sum() / (2 * len(negatives) * len(positives))


@dataclass(frozen=True)
class Builtin:
    kinds: tuple[Kind, ...]
    statistics: tuple[str, ...]
    higher: bool = True
    unit: str = ""


RANKED: tuple[Kind, ...] = ("classes", "binary", "multilabel")
LABELLED: tuple[Kind, ...] = (*RANKED, "positions")
BUILTINS = {
    "accuracy": Builtin(LABELLED, ("hits",), unit="%"),
    "balanced_accuracy": Builtin(LABELLED, ("confusions", "diverged"), unit="%"),
    "per_class_accuracy": Builtin(LABELLED, ("confusions", "diverged"), unit="%"),
    "top5": Builtin(("classes", "positions"), ("top5_hits", "diverged"), unit="%"),
    "precision": Builtin(LABELLED, ("confusions", "diverged")),
    "recall": Builtin(LABELLED, ("confusions", "diverged")),
    "f1": Builtin(LABELLED, ("confusions", "diverged")),
    "dice": Builtin(LABELLED, ("confusions", "diverged")),
    "iou": Builtin(LABELLED, ("confusions", "diverged")),
    "auc": Builtin(RANKED, ("log_odds", "truth", "diverged")),
    "average_precision": Builtin(RANKED, ("log_odds", "truth", "diverged")),
    "calibration_error": Builtin(LABELLED, ("calibration", "diverged"), higher=False),
    "perplexity": Builtin(
        ("classes", "binary", "positions"), ("cross_entropy", "diverged"), higher=False
    ),
    "mae": Builtin(("values",), ("absolute_error", "diverged"), higher=False),
    "rmse": Builtin(("values",), ("squared_errors", "diverged"), higher=False),
    "r2": Builtin(("values",), ("squared_errors", "truth", "diverged")),
}
SPELLINGS = {"top_5": "top5", "roc_auc": "auc", "auroc": "auc", "r²": "r2"}
SPELLINGS |= {"ece": "calibration_error", "f1_score": "f1", "jaccard": "iou"}


def canonical(text: str) -> str:
    name = text.strip().lower().replace("-", "_").replace(" ", "_")
    name = SPELLINGS.get(name, name)
    if name not in BUILTINS:
        raise unknown("metric", text, BUILTINS)
    return name


def check(name: str, kind: Kind, classes: int | None) -> None:
    builtin = BUILTINS[name]
    if kind not in builtin.kinds:
        suited = ", ".join(own for own in BUILTINS if kind in BUILTINS[own].kinds)
        remedy = f"Choose from: {suited}" if suited else "Name a built-in task with task="
        raise InputError(
            f"The metric '{name}' does not suit the task '{kind}'. "
            f"{remedy}, or give a function of your own as file.py:name."
        )
    ranks_classes = kind == "classes" and "log_odds" in builtin.statistics
    if ranks_classes and (classes or 0) > MOST_RANKED_CLASSES:
        raise InputError(
            f"The metric '{name}' keeps a score for each class of each example, so it takes up to "
            f"{MOST_RANKED_CLASSES} classes, not {classes}. Use top5, f1 or balanced_accuracy."
        )
