"""Deterministic forms of operators whose backward pass on a GPU adds in no fixed order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Reduction = Callable[[Tensor, int], Tensor]


def _adaptive_pool(
    axes: int, reduce: Reduction, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    """A window is a box, so the axes can take turns. Last first, so that ties fall as in torch."""
    assert not return_indices, "torch sends such a call to another function"
    sizes = [output_size] * axes if isinstance(output_size, int) else output_size
    for axis, size in zip(range(-1, -axes - 1, -1), reversed(sizes), strict=True):
        given = input.shape[axis]
        wanted = given if size is None else size
        if given % wanted == 0:
            input = reduce(torch.unflatten(input, axis, (wanted, -1)), axis)
            continue
        bounds = [(n * given // wanted, -(-(n + 1) * given // wanted)) for n in range(wanted)]
        windows = (input.narrow(axis, start, stop - start) for start, stop in bounds)
        input = torch.stack([reduce(window, axis) for window in windows], axis)
    return input


def _largest(values: Tensor, axis: int) -> Tensor:
    """`amax` would share the gradient among ties."""
    return values.max(axis).values


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "reflect" or min(pad) < 0:
        return functional.pad(input, list(pad), mode, value)
    for axis, before, after in zip(range(-1, -len(pad), -1), pad[::2], pad[1::2], strict=False):
        mirrored = input.narrow(axis, 1, before), input.narrow(axis, -after - 1, after)
        input = torch.cat([mirrored[0].flip(axis), input, mirrored[1].flip(axis)], axis)
    return input


_FORMS: dict[Any, Callable[..., Tensor]] = {
    getattr(functional, f"adaptive_{kind}_pool{axes}d"): functools.partial(
        _adaptive_pool, axes, reduce
    )
    for kind, reduce in (("avg", torch.mean), ("max", _largest))
    for axes in (1, 2, 3)
} | {functional.pad: _pad}


def steady(operator: Any, on_gpu: bool) -> Any:
    """The operator itself, wherever that repeats."""
    return _FORMS.get(operator, operator) if on_gpu else operator
