"""The built-in metrics, from the statistics of `Batch`, by scikit-learn where it has them."""

import importlib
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


class ByClass(NamedTuple):
    """For each class or label. A ratio of 0 to 0 is NaN."""

    precision: Array
    recall: Array
    f1: Array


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
        if self.kind == "multilabel":
            return np.asarray(100 * np.equal(*self._bits).mean(0))
        return 100 * self._by_class.recall[: self.classes]

    def balanced_accuracy(self) -> Any:
        if self.kind != "multilabel":
            return 100 * np.nanmean(self._by_class.recall)
        specificity = _by_label(*(1 - own for own in self._bits)).recall
        return 100 * np.nanmean([self._by_class.recall, specificity], 0).mean()

    def precision(self) -> Any:
        return _macro(self._averaged().precision, "no example is predicted positive")

    def recall(self) -> Any:
        return _macro(self._averaged().recall, "no example is positive")

    def f1(self) -> Any:
        return _macro(self._averaged().f1, NO_POSITIVES)

    def dice(self) -> Any:
        return _macro(self._foreground().f1, NO_POSITIVES)

    def iou(self) -> Any:
        dice = self._foreground().f1
        return _macro(dice / (2 - dice), NO_POSITIVES)

    def auc(self) -> Any:
        return self._one_against_rest(_library().roc_auc_score)

    def average_precision(self) -> Any:
        return self._one_against_rest(_library().average_precision_score)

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
        return _library().root_mean_squared_error(*self._values)

    def r2(self) -> Any:
        truth, estimates = self._values
        varies = (truth != truth[0]).any(0)
        if not varies.any():
            raise Undefined("the target is constant" if len(truth) > 1 else "there is one example")
        return _library().r2_score(truth[:, varies], estimates[:, varies])

    def _rows(self, statistic: str) -> Array:
        entry = self.tally[statistic]
        rows: Array = (entry["rows"] if isinstance(entry, dict) else entry).numpy()
        if not len(rows):
            raise Undefined(NOTHING_COUNTED)
        return rows

    @property
    def _values(self) -> list[Array]:
        values = [self.tally[name].double().numpy() for name in ("truth", "estimates")]
        if not np.isfinite(values[1]).all():
            raise Undefined(NOT_FINITE)
        return values

    @property
    def _bits(self) -> tuple[Array, Array]:
        """Each label, and its prediction."""
        rows = self._rows("confusions")
        return rows >> 1, rows & 1

    @cached_property
    def _by_class(self) -> ByClass:
        if self.kind == "multilabel":
            return _by_label(*self._bits)
        rows = self._rows("confusions")
        width = max(self.classes or 2, int(rows[:, :2].max()) + 1)
        return _ratios(rows[:, 0], rows[:, 1], width, rows[:, 2].astype(np.float64))

    def _averaged(self) -> ByClass:
        """Class 1 of two, every label, or else the classes that occur."""
        if self.kind == "multilabel":
            return self._by_class
        return self._occurring(slice(1, 2) if self.two_classes else slice(None))

    def _foreground(self) -> ByClass:
        if self.two_classes:
            return self._averaged()
        # Class 0 of a mask is its background, whose size would hide the objects.
        return self._occurring(slice(1 if self.kind == "positions" else 0, None))

    def _occurring(self, classes: slice) -> ByClass:
        occurs = ~np.isnan(self._by_class.f1[classes])
        return ByClass(*(own[classes][occurs] for own in self._by_class))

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
        return np.mean([measure(truth[:, own], np.nan_to_num(odds[:, own])) for own in mixed])


def _percent(ticks: Array) -> float:
    hits, counted = (np.count_nonzero(ticks), len(ticks)) if ticks.ndim == 1 else ticks.sum(0)
    if not counted:
        raise Undefined(NOTHING_COUNTED)
    return 100 * int(hits) / int(counted)


def _library() -> Any:
    """Imported at first use, since a run that is scored by accuracy alone need not wait for it."""
    return importlib.import_module("sklearn.metrics")


def _ratios(truth: Array, predicted: Array, count: int, weights: Array | None = None) -> ByClass:
    found = _library().precision_recall_fscore_support(
        truth, predicted, labels=np.arange(count), sample_weight=weights, zero_division=np.nan
    )
    return ByClass(*found[:3])


def _by_label(truth: Array, predicted: Array) -> ByClass:
    # With a spare column, a single label is not taken for a list of classes.
    spared = [np.pad(own, ((0, 0), (0, 1))) for own in (truth, predicted)]
    return _ratios(spared[0], spared[1], truth.shape[1])


def _macro(ratios: Array, reason: str) -> Any:
    """As in scikit-learn, 0 / 0 counts as 0 beside classes that have a ratio."""
    if np.isnan(ratios).all():
        raise Undefined(reason)
    return np.nan_to_num(ratios).mean()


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
    "rmse": Builtin(("values",), ("estimates", "truth"), higher=False),
    "r2": Builtin(("values",), ("estimates", "truth")),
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
