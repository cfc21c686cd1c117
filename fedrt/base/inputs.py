"""A model's inputs are one tensor, or a tuple or a dict of them. Its output holds the logits."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, nn

Inputs: TypeAlias = "Tensor | tuple[Tensor, ...] | dict[str, Tensor]"


def call_model(module: Callable[..., Any], inputs: Inputs) -> "Tensor":
    """The logits."""
    args, kwargs = _arguments(inputs)
    return logits_of(module(*args, **kwargs))


def by_row(logits: "Tensor", rows: int) -> "Tensor":
    """A model that ends in squeeze() loses the axis of a batch of one."""
    return logits[None] if rows == 1 and logits.shape[:1] != (1,) else logits


def logits_of(output: Any) -> "Tensor":
    """Hugging Face's models call them `logits`, and torchvision's for segmentation `out`."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", output))
    logits: Tensor = getattr(output, "logits", output)
    return logits


def from_inputs_to_logits(module: "nn.Module") -> "nn.Module":
    """Makes `module(inputs)` do what `call_model` does."""

    def spread(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _arguments(args[0]) if len(args) == 1 and not kwargs else None

    module.register_forward_pre_hook(spread, with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: logits_of(output))
    return module


def map_inputs(change: Callable[[Any], Any], inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return {name: change(own) for name, own in inputs.items()}
    return tuple(map(change, inputs)) if isinstance(inputs, tuple) else change(inputs)


def each_input(inputs: Any) -> list[Any]:
    args, kwargs = _arguments(inputs)
    return [*args, *kwargs.values()]


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, dict):
        return (), inputs
    return inputs if isinstance(inputs, tuple) else (inputs,), {}
