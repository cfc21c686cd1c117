"""Scores a model by a list of metrics, built-in and users' alike."""

import math
import numbers
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.base.references import is_reference, resolve, spell
from fedrt.scoring import builtin, custom
from fedrt.scoring.batch import Batch
from fedrt.scoring.tallies import NOT_FINITE, Array, Kind, Score, Tally, Undefined, select

RESERVED = ("loss", "name", "client", "rounds")


def metric_name(metric: Any) -> str:
    """The same for an object and for its text in a saved configuration. Imports nothing."""
    if not is_reference(metric):
        return builtin.canonical(metric)
    name = spell(metric).rpartition(":")[2]
    # In a text, only the capital tells a class from a function.
    if not name[:1].isupper():
        return name
    between_words = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    return re.sub(between_words, "_", name.replace("IoU", "Iou")).lower()


class Scorer:
    """Holds no state of any evaluation, so one serves every client and round."""

    def __init__(self, metrics: Sequence[Any], kind: Kind, classes: int | None) -> None:
        self.kind: Kind = kind
        self.classes = 2 if kind == "binary" else classes
        self.described: dict[str, dict[str, Any]] = {}
        self._custom: dict[str, custom.Function | custom.Streamed] = {}
        self._statistics: dict[str, None] = {}
        for name, metric in _by_name(metrics).items():
            if isinstance(metric, builtin.Builtin):
                builtin.check(name, kind, classes)
                self._statistics |= dict.fromkeys(metric.statistics)
                self.described[name] = {"higher": metric.higher, "unit": metric.unit}
            else:
                own = self._custom[name] = custom.adopt(name, metric)
                self.described[name] = {"higher": own.higher, "unit": ""}
        self._streamed = [own for own in self._custom.values() if isinstance(own, custom.Streamed)]
        self._keeps_outputs = len(self._custom) > len(self._streamed)
        self.by_example = not self._streamed

    def tally(self, outputs: Tensor, targets: Tensor, logits: Tensor, labels: Tensor) -> Tally:
        """Of one batch. Users' metrics get the first two, and built-in ones the last two."""
        if not targets.numel():
            return {}
        tally: Tally = {}
        if self._statistics:
            batch = Batch(logits, labels, self.kind, self.classes)
            tally = {name: getattr(batch, name)() for name in self._statistics}
        if self._keeps_outputs:
            tally |= {"outputs": custom.cpu_copy(outputs), "targets": custom.cpu_copy(targets)}
        return tally | {own.key: [own.states(outputs, targets)] for own in self._streamed}

    def select(self, tally: Tally, rows: Array) -> Tally:
        """The tally of the examples with these numbers, in this order."""
        if not self.by_example:
            raise TypeError("A torchmetrics state has no rows to select. Check `by_example`.")
        return select(tally, rows)

    def scores(self, tally: Tally) -> tuple[dict[str, Score], dict[str, str]]:
        """The values by name, and the reason for each that is None."""
        values: dict[str, Score] = {}
        reasons = {}
        formulas = builtin.Formulas(tally, self.kind, self.classes)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for name in self.described:
                try:
                    values[name] = _as_score(name, self._value(name, tally, formulas))
                except Undefined as reason:
                    values[name], reasons[name] = None, str(reason)
        return values, reasons

    def _value(self, name: str, tally: Tally, formulas: builtin.Formulas) -> Any:
        if not tally:
            raise Undefined("there are no examples")
        if name in self._custom:
            return self._custom[name].value(tally)
        if "diverged" in builtin.BUILTINS[name].statistics and tally["diverged"].numpy().any():
            raise Undefined(NOT_FINITE)
        return getattr(formulas, name)()


def _by_name(metrics: Sequence[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for given in metrics:
        name = metric_name(given)
        metric = resolve(given) if is_reference(given) else builtin.BUILTINS[name]
        if not name.isidentifier():
            raise InputError(
                f"A metric's name heads a column, and '{name}' cannot. "
                "Define the metric with def, under a name of letters, digits and underscores."
            )
        if name in RESERVED:
            raise InputError(f"The results use '{name}' already. Rename your metric.")
        if found.setdefault(name, metric) is not metric:
            raise InputError(
                f"Two different metrics are named '{name}'. Rename your function, "
                "or assign the object to a new name in a file and give it as file.py:name."
            )
    return found


def _as_score(name: str, value: Any) -> Score:
    plain = value.tolist() if hasattr(value, "tolist") else value
    listed = isinstance(plain, list | tuple)
    items = plain if listed else [plain]
    if not all(own is None or isinstance(own, float | numbers.Real) for own in items):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"The metric '{name}' returned a {type(value).__name__}{shape}. "
            "Return a number, a number for each class, or None."
        )
    figures = [float(own) if own is not None and math.isfinite(own) else None for own in items]
    if listed:
        return figures
    if figures[0] is None:
        raise Undefined("it returned None" if plain is None else f"it came out as {plain}")
    return figures[0]
