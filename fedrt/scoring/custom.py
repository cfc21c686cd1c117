"""Users' metrics: functions, which see every output, and torchmetrics objects, which stream."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.base.references import describe
from fedrt.scoring.tallies import NOT_FINITE, Tally, Undefined

State = dict[str, Any]


def adopt(name: str, metric: Any) -> "Function | Streamed":
    if isinstance(metric, type):
        try:
            metric = metric()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The metric '{name}' cannot be made without arguments: {describe(error)}. "
                "Make an object of it, and give or name that."
            ) from error
    higher = getattr(metric, "higher_is_better", None)
    if all(hasattr(metric, own) for own in ("update", "compute", "reset")):
        if hasattr(metric, "keys"):
            raise InputError(f"The metric '{name}' is a collection. List its metrics one by one.")
        streamed = Streamed(name, metric, higher)
        return streamed if _can_merge(metric) else Function(streamed.at_once, higher)
    try:
        inspect.signature(metric).bind("outputs", "labels")
    except TypeError:
        raise InputError(
            f"The metric '{name}' cannot be called as {name}(outputs, labels). "
            "Give such a function, a torchmetrics object or the name of a built-in metric."
        ) from None
    except ValueError:
        pass  # Compiled functions have no signature.
    return Function(metric, higher)


def cpu_copy(values: Tensor) -> Tensor:
    """Half precision is widened, since NumPy and many CPU operations refuse it."""
    dtype = torch.float32 if values.dtype in (torch.bfloat16, torch.float16) else values.dtype
    return torch.atleast_1d(values.detach().to("cpu", dtype, copy=True))  # type: ignore[no-any-return]


class Function:
    def __init__(self, function: Callable[[Tensor, Tensor], Any], higher: bool | None) -> None:
        self.function, self.higher = function, higher

    def value(self, tally: Tally) -> Any:
        return _unless_undefined(self.function, tally["outputs"].clone(), tally["targets"].clone())


class Streamed:
    """Each batch updates a fresh copy, and states are merged as torchmetrics merges processes'."""

    def __init__(self, name: str, metric: Any, higher: bool | None) -> None:
        self.name, self.key, self.higher = name, f"states of {name}", higher
        self.blank = copy.deepcopy(metric)
        self.blank.reset()
        if isinstance(metric, torch.nn.Module):
            for part in self.blank.cpu().modules():
                # Otherwise `compute` would wait for the run's other workers.
                part.distributed_available_fn = None
        lineage = [
            own.__name__
            for own in type(metric).__mro__
            if own.__module__.startswith("torchmetrics.classification")
        ]
        families = ("Binary", "Multilabel", "Multiclass")
        self.family = next((f for own in lineage for f in families if own.startswith(f)), None)

    def states(self, outputs: Tensor, targets: Tensor) -> dict[str, State]:
        """The batch's state if the outputs are logits, and if they are probabilities.

        Torchmetrics takes them for logits if any lies outside [0, 1]. One batch cannot tell
        whether another has such a value, so a batch within that range keeps both readings.
        """
        if outputs.isnan().any():
            return {}
        state = self._updated(outputs, targets).metric_state
        if self.family and outputs.is_floating_point() and 0 <= outputs.min() <= outputs.max() <= 1:
            squashed = outputs.softmax(1) if self.family == "Multiclass" else outputs.sigmoid()
            return {"probabilities": state, "logits": self._updated(squashed, targets).metric_state}
        return {"logits": state}

    def value(self, tally: Tally) -> Any:
        batches = tally[self.key]
        if not all(batches):
            raise Undefined(NOT_FINITE)
        reading = "probabilities" if all("probabilities" in own for own in batches) else "logits"
        metric = copy.deepcopy(self.blank)
        for key, reduce in metric._reductions.items():
            setattr(metric, key, _merge([own[reading][key] for own in batches], reduce))
        return _unless_undefined(self._compute, metric)

    def at_once(self, outputs: Tensor, targets: Tensor) -> Any:
        if outputs.isnan().any():
            raise Undefined(NOT_FINITE)
        return self._compute(self._updated(outputs, targets))

    def _compute(self, metric: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = metric.compute()
        # Its binary AUROC answers 0 for one class, and only a warning tells.
        if self.family == "Binary" and any("meaningless" in str(own.message) for own in caught):
            raise Undefined("the examples have only one class")
        return value

    def _updated(self, outputs: Tensor, targets: Tensor) -> Any:
        outputs, targets = cpu_copy(outputs), cpu_copy(targets)
        if outputs.squeeze().shape == targets.squeeze().shape:
            outputs = outputs.reshape(targets.shape)
        if self.family and torch.equal(targets, targets.long().to(targets.dtype)):
            targets = targets.long()
        metric = copy.deepcopy(self.blank)
        try:
            # Not all of them check, and they would pair outputs with the wrong labels.
            if self.family in ("Binary", "Multilabel") and outputs.shape != targets.shape:
                raise ValueError("It takes one output for each label.")
            with warnings.catch_warnings(action="ignore"):
                metric.update(outputs, targets)
        except (ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"The metric '{self.name}' refused outputs of shape {list(outputs.shape)} with "
                f"labels of shape {list(targets.shape)}: {str(error).rstrip('.')}. "
                "Choose one that suits the task, or call it from a function of your own."
            ) from error
        return metric


def _can_merge(metric: Any) -> bool:
    """Not a wrapper, whose state lies in others, nor a user's state that only one pass builds."""
    reductions = getattr(metric, "_reductions", None)
    if not reductions or any(hasattr(own, "_reductions") for own in metric.children()):
        return False
    exact = ("dim_zero_sum", "dim_zero_cat", "dim_zero_min", "dim_zero_max")
    return type(metric).__module__.startswith("torchmetrics.") or all(
        isinstance(getattr(metric, key), list) or getattr(reduce, "__name__", "") in exact
        for key, reduce in reductions.items()
    )


def _merge(parts: list[Any], reduce: Any) -> Any:
    if isinstance(parts[0], list):
        return [own.clone() if isinstance(own, Tensor) else own for part in parts for own in part]
    if len(parts) == 1:
        return copy.deepcopy(parts[0])
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return reduce(parts)
    return reduce(torch.stack(parts)) if reduce else torch.stack(parts)


def _unless_undefined(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except InputError:
        raise
    except (ValueError, ZeroDivisionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Undefined(f"it raised {type(error).__name__}: {reason}") from error
