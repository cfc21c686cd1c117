"""The run's loss function, and what a trial shows about one that the user wrote."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import describe, is_reference, resolve, spell
from fedrt.data.arrays import squeezed
from fedrt.tasks import losses
from fedrt.tasks.task import Task

AUTO = "auto"
NAMES = ("bce", "cross_entropy", "mae", "mse")


def is_own(task: Task, loss: Any) -> bool:
    """Whether the user wrote the loss."""
    if not is_reference(loss) and loss not in (AUTO, *NAMES):
        raise unknown("loss", loss, NAMES)
    return is_reference(loss) or (loss == AUTO and type(task).loss is not Task.loss)


class Criterion:
    """A function of outputs and targets that gives a value for each example, or the batch's."""

    def __init__(self, task: Task, loss: Any, outputs: Tensor, targets: Tensor) -> None:
        """`outputs` and `targets` are those of a few examples."""
        self.task, self.built_in = task, not is_own(task, loss)
        self.function: Callable[..., Tensor]
        if self.built_in:
            self.name = _built_in_name(task, loss)
            self.function = task.built_in_losses[self.name]
        else:
            found = resolve(loss) if is_reference(loss) else task.loss
            self.name, self.function = spell(found), found() if isinstance(found, type) else found
        if isinstance(self.function, nn.Module):
            self.function = copy.deepcopy(self.function).to(outputs.device)
        # With as many examples as some axis is long, a wrong broadcast would go unseen.
        taken = {*outputs.shape[1:], *targets.shape[1:]}
        count = next((n for n in range(len(targets), 1, -1) if n not in taken), len(targets))
        self.outputs, self.targets = outputs.detach()[:count].nan_to_num(0.5), targets[:count]
        self._shape: tuple[int, ...] | None = None
        self._dtype: torch.dtype | None = None
        self._squeezes = False
        shape = self._settle().shape
        # A loss that calls squeeze() loses the axis of a batch of one, so its targets must too.
        one = self.outputs[:1].clone(), self.targets[:1].clone()
        self._squeezes = not self.built_in and self.one_by_one(*one) is None
        self._squeezes &= self.one_by_one(*one) is not None
        self.reduces = shape.numel() == 1
        if not self.reduces and shape[0] != count:
            raise InputError(
                f"The loss {self.name} gave shape {list(shape)} for {count} examples. "
                "Return a value for each example, or their mean."
            )
        self.by_example = self.built_in or (not self.reduces and self._keeps_examples_apart())
        """Whether an example's loss is its own, whatever else is in the batch."""

    def __call__(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if smoothing:
            self.require_smoothing()
            found = self.function(*self.task.view(outputs, targets), smoothing)
        elif self.built_in:
            found = self.function(*self.task.view(outputs, targets))
        else:
            found = self._own(outputs, targets.to(self._dtype or targets.dtype))
        return found.flatten(1).mean(1) if found.dim() > 1 else found

    def _own(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._squeezes and len(targets) == 1:
            return self.function(outputs, targets.squeeze())[None]
        targets = targets if self._shape is None else targets.reshape(len(targets), *self._shape)
        return self.function(outputs, targets)

    def require_smoothing(self) -> None:
        if self.function not in losses.SMOOTHED:
            raise InputError(
                f"local.label_smoothing applies to the built-in cross-entropies, not to the loss "
                f"{self.name}. Remove it, or smooth inside a loss of your own."
            )

    def _settle(self) -> Tensor:
        """Targets stay as they are, unless the loss fails on them or pairs each with all outputs.

        A file cannot say whether its column is [examples] or [examples, 1], nor of which type.
        """
        outputs, targets = self.outputs, self.targets
        leaf = outputs.clone().requires_grad_()
        shapes: list[tuple[int, ...] | None] = [None]
        if not self.built_in and outputs.numel() == targets.numel():
            shapes += [outputs.shape[1:], *([(), (1,)] if targets.numel() == len(targets) else [])]
        dtypes: list[torch.dtype | None] = [None, outputs.dtype]
        if self.task.kind == "positions":
            # Masks are stored as bytes or floats, and often with an axis for their one channel.
            shapes, dtypes = [*shapes, squeezed(targets.shape[1:])], [*dtypes, torch.int64]
        working, errors = [], []
        for form in itertools.product(dtypes, shapes):
            self._dtype, self._shape = form
            try:
                with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                    with _Broadcasts(len(targets)) as watch:
                        found = self(leaf.clone(), targets.clone())
                    # Some losses refuse a type only on the way back.
                    if found.requires_grad:
                        torch.autograd.grad(found.sum(), leaf, allow_unused=True)
                    working.append((watch.seen, form, found.detach()))
            except Exception as error:
                errors.append(error)
            if working and not working[-1][0]:
                break
        if not working:
            raise InputError(
                f"The loss {self.name} failed on outputs of shape {list(outputs.shape)} and "
                f"labels of shape {list(targets.shape)}: {describe(errors[0])}"
            ) from errors[0]
        _, (self._dtype, self._shape), found = min(working, key=lambda own: own[0])
        return found

    def _keeps_examples_apart(self) -> bool:
        outputs, targets = spread_like(self.outputs), self.targets
        together = self(outputs.clone(), targets.clone())
        alone = self.one_by_one(outputs, targets)
        # Like targets, or losses of 0, could hide what the examples do to each other.
        telling = bool((targets != targets[0]).any() and together.all())
        return telling and alone is not None and torch.allclose(together, alone, 1e-4, 1e-7)

    def one_by_one(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Each example's loss as a batch of its own, if the function takes such batches."""
        try:
            pairs = zip(outputs.split(1), targets.split(1), strict=True)
            return torch.stack([self(*pair).reshape(()) for pair in pairs])
        except Exception:
            return None


def _built_in_name(task: Task, loss: str) -> str:
    if loss == AUTO and task.kind == "own":
        raise InputError("This task has no default loss. Give one, as in loss=file.py:name.")
    if loss != AUTO and loss not in task.built_in_losses:
        raise InputError(
            f"loss={loss} does not suit task={task.kind}. Choose from: "
            f"{', '.join(task.built_in_losses)}, or set another task."
        )
    return next(iter(task.built_in_losses)) if loss == AUTO else loss


def spread_like(outputs: Tensor) -> Tensor:
    """Unlike values between 0 and 1, which a model that fits its targets well would not give."""
    steps = torch.arange(1, outputs.numel() + 1, dtype=torch.float64, device=outputs.device)
    return (steps * 0.618034 % 0.9 + 0.05).view(outputs.shape).to(outputs.dtype)


class _Broadcasts(TorchFunctionMode):
    """Sees an operator take a column of outputs and a row of targets, or the reverse."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.shapes, self.seen = {(count,), (count, 1)}, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pair = [own for own in args[:2] if isinstance(own, Tensor)]
        if {own.shape for own in pair} == self.shapes and func is not Tensor.__getitem__:
            self.seen |= pair[0].requires_grad != pair[1].requires_grad
        return func(*args, **(kwargs or {}))
