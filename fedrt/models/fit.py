"""A trial pass, which shows whether a module fits the data and in what order its layers run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from fedrt.base.errors import InputError
from fedrt.base.inputs import Inputs, call_model, map_inputs
from fedrt.base.references import describe
from fedrt.data.dataset import Dataset
from fedrt.data.fields import Forward

# More than one, so that a `view(-1, n)` that mixes up examples shows in the output's shape.
TRIAL_BATCH = 3
# Kept on the module so that its copies know the order too. It is no part of the state_dict.
_LINEAR_ORDER = "_fedrt_linear_order"

Call = tuple[str, nn.Module, list[int]]


def check_fit(module: nn.Module, dataset: Dataset, label: str) -> None:
    """Refuses a module that does not fit, and gives its lazy layers their sizes."""
    has_tokenizer = {"input_ids", "attention_mask"} <= set(Forward.of(module.forward).names)
    if has_tokenizer and {"token", "columns"} & dataset.transform.keys():
        raise InputError(
            f"The {label} takes its tokenizer's ids, but the data is raw text or a table. Give "
            "examples with input_ids, as dataset.map(tokenize) makes them."
        )
    batch, given = _trial_batch(module, dataset)
    with _watched(module) as calls, torch.no_grad():
        try:
            output = call_model(module, batch)
        except Exception as error:
            remedy = "Choose a model for this shape, such as a built-in one."
            if isinstance(error, TypeError) and "argument" in str(error):
                remedy = (
                    "For several inputs, give examples as ((input, input), label), or as dicts."
                )
            raise InputError(
                f"The {label} does not fit the data, which has {given}. {_last_call(calls)}"
                f"{describe(error)}. {remedy}"
            ) from error
    _check_output(output, dataset, label)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"The {label} never runs the lazy layer that holds '{name}', so its size is "
                "unknown. Remove the layer or give it a size."
            )
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError(f"The {label} has no trainable parameters. Add or unfreeze a layer.")
    kind = _linear_kind(module)
    ran = [name for name, layer, _ in calls if isinstance(layer, kind)]
    setattr(module, _LINEAR_ORDER, list(dict.fromkeys(reversed(ran)))[::-1])


def linear_layers(module: nn.Module) -> list[str]:
    """Their names in the order in which they ran, or else in which they were declared."""
    kind = _linear_kind(module)
    declared = [name for name, layer in module.named_modules() if isinstance(layer, kind)]
    return list(getattr(module, _LINEAR_ORDER, None) or declared)


def _linear_kind(module: nn.Module) -> type[nn.Module]:
    """Convolutions stand in where there is nothing else, as in a U-Net."""
    has_linear = any(isinstance(layer, nn.Linear) for layer in module.modules())
    return nn.Linear if has_linear else nn.modules.conv._ConvNd


def _trial_batch(module: nn.Module, dataset: Dataset) -> tuple[Inputs, str]:
    """And how to describe it."""
    double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    dtype, shape = torch.float64 if double else torch.float32, list(dataset.shape)
    if dataset.lazy and dataset.as_given:
        arrays = dataset.lazy.read(np.arange(TRIAL_BATCH) % len(dataset.train))[0]
        batch = map_inputs(torch.tensor, arrays)
        batch = map_inputs(lambda own: own.to(dtype) if own.is_floating_point() else own, batch)
        return batch, f"batches of shape {map_inputs(lambda own: list(own.shape), batch)}"
    if dataset.vocabulary is None:
        return torch.zeros(TRIAL_BATCH, *shape, dtype=dtype), f"examples of shape {shape}"
    tokens = torch.full((TRIAL_BATCH, *shape), dataset.vocabulary - 1)
    return tokens, f"int64 tokens below {dataset.vocabulary} of shape {shape}"


@contextmanager
def _watched(module: nn.Module) -> Iterator[list[Call]]:
    """Lists the layers as they are called, in evaluation mode so that no statistics move."""
    calls: list[Call] = []
    names = {layer: name for name, layer in module.named_modules()}
    modes = {layer: layer.training for layer in names}

    def record(layer: nn.Module, inputs: tuple[object, ...]) -> None:
        shape = inputs[0].shape if inputs and isinstance(inputs[0], torch.Tensor) else ()
        calls.append((names[layer], layer, list(shape)))

    hooks = [
        layer.register_forward_pre_hook(record)
        for layer in names
        if not isinstance(layer, torch.jit.ScriptModule)
        and (isinstance(layer, nn.Linear) or not any(True for _ in layer.children()))
    ]
    module.eval()
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in modes.items():
            layer.training = training


def _last_call(calls: list[Call]) -> str:
    if not calls:
        return ""
    name, layer, shape = calls[-1]
    return f"A batch of {TRIAL_BATCH} got as far as '{name}', {layer}, with shape {shape}. "


def _check_output(output: object, dataset: Dataset, label: str) -> None:
    """The task checks the rest of the shape."""
    if not isinstance(output, torch.Tensor):
        raise InputError(
            f"The {label} returns a {type(output).__name__}. "
            f"Make it return one tensor, such as [examples, {dataset.outputs}], or an "
            "object with that as its `logits`."
        )
    if output.shape[:1] != (TRIAL_BATCH,):
        raise InputError(
            f"The {label} turns a batch of shape {[TRIAL_BATCH, *dataset.shape]} into "
            f"{list(output.shape)}, but needs a row for each example. Change the model's sizes, "
            "or choose a built-in model, which sizes itself."
        )
