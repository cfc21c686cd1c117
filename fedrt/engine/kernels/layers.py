"""Layers that run in C, each client with its own weights and its own share of the batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedrt.engine.kernels.compiler import Library
from fedrt.engine.kernels.stack import Stack

Saved = tuple[Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    weight_at: int
    """Where the weight starts in a client's flat weights."""
    bias_at: int | None
    relu: bool

    @abstractmethod
    def pays(self, batch: int) -> bool:
        """Whether the kernel beats PyTorch's operators, with `batch` examples for each client."""

    @abstractmethod
    def forward(self, stack: Stack, inputs: Tensor, training: bool) -> tuple[Tensor, Saved]: ...

    @abstractmethod
    def backward(
        self, stack: Stack, saved: Saved, gradient: Tensor, propagate: bool
    ) -> Tensor | None:
        """Hands the weights' gradient to the stack, and returns the inputs' if `propagate`."""

    @property
    @abstractmethod
    def weight_shape(self) -> tuple[int, ...]: ...

    @cached_property
    def _end(self) -> int:
        bias_end = 0 if self.bias_at is None else self.bias_at + self.weight_shape[0]
        return max(self.weight_at + math.prod(self.weight_shape), bias_end)

    def _place(self, stack: Stack, inputs: Tensor, features: int) -> tuple[int, int, int, int]:
        """The arguments that every layer's C functions begin with."""
        batch, left = divmod(inputs.numel(), stack.clients * features)
        if left or inputs.dtype != torch.float32 or not inputs.is_cpu or self._end > stack.size:
            raise ValueError(
                f"{self} cannot take {inputs.dtype} {tuple(inputs.shape)} on {inputs.device} "
                f"with weights of shape {tuple(stack.weights.shape)}."
            )
        return stack.address, self.weight_at, -1 if self.bias_at is None else self.bias_at, batch


@dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    """A linear layer and an optional ReLU. Inputs are flattened to [examples, inputs]."""

    inputs: int
    outputs: int

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs

    def pays(self, batch: int) -> bool:
        return batch <= 64

    def forward(self, stack: Stack, inputs: Tensor, training: bool) -> tuple[Tensor, Saved]:
        inputs = inputs.contiguous()
        place = self._place(stack, inputs, self.inputs)
        outputs = inputs.new_empty(stack.clients * place[-1], self.outputs)
        self._library.call("forward", *place, inputs, outputs)
        return outputs, (inputs, outputs)

    def backward(
        self, stack: Stack, saved: Saved, gradient: Tensor, propagate: bool
    ) -> Tensor | None:
        inputs, outputs = saved
        result = torch.empty_like(inputs) if propagate else None
        place = self._place(stack, inputs, self.inputs)
        self._library.call("backward", *place, inputs, outputs, gradient.contiguous(), result)
        return result

    @cached_property
    def _library(self) -> Library:
        return Library("linear", inputs=self.inputs, outputs=self.outputs, relu=self.relu)


@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    """A convolution of stride 1, max-pooling without overlap, and an optional ReLU."""

    image: tuple[int, int, int]
    """Channels, height and width."""
    filters: int
    kernel: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    pool: int = 1
    planar: bool = False
    """Whether outputs are contiguous, ready to be flattened, rather than channels-last."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.image[0], *self.kernel

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        sides = zip(self.image[1:], self.padding, self.kernel, strict=True)
        return self.filters, *((side + 2 * pad - k + 1) // self.pool for side, pad, k in sides)

    def pays(self, batch: int) -> bool:
        return self.pool > 1 and max(*self.kernel, self.pool) <= 11 and self.image[0] <= 64

    def forward(self, stack: Stack, inputs: Tensor, training: bool) -> tuple[Tensor, Saved]:
        if inputs.shape[1:] != self.image:
            raise ValueError(f"{self} cannot take images of shape {tuple(inputs.shape[1:])}.")
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        place = self._place(stack, inputs, math.prod(self.image))
        shape = (inputs.shape[0], *self.output_shape)
        outputs = torch.empty(shape, dtype=torch.float32, memory_format=self._layout)
        winners = torch.empty(shape, dtype=torch.int32) if training else None
        self._library.call("forward", *place, inputs, outputs, winners)
        return outputs, () if winners is None else (inputs, winners)

    def backward(
        self, stack: Stack, saved: Saved, gradient: Tensor, propagate: bool
    ) -> Tensor | None:
        inputs, winners = saved
        result = torch.empty_like(inputs) if propagate else None
        place = self._place(stack, inputs, math.prod(self.image))
        gradient = gradient.contiguous(memory_format=self._layout)
        self._library.call("backward", *place, inputs, winners, gradient, result)
        return result

    @property
    def _layout(self) -> torch.memory_format:
        return torch.contiguous_format if self.planar else torch.channels_last

    @cached_property
    def _library(self) -> Library:
        return Library(
            "convolution",
            **dict(zip(("channels", "height", "width"), self.image, strict=True)),
            **dict(zip(("rows", "columns"), self.kernel, strict=True)),
            **dict(zip(("pad_y", "pad_x"), self.padding, strict=True)),
            filters=self.filters,
            pool=self.pool,
            relu=self.relu,
            planar=self.planar,
        )


def run_layers(layers: Sequence[Layer], stack: Stack, inputs: Tensor) -> Tensor:
    """Runs consecutive layers as one node of autograd, since each node costs time.

    Differentiating by `stack.weights` (with `allow_unused`) runs the layers' backward passes.
    Their weights' gradient goes to the stack, not through autograd, so a weight may be used once.
    """
    if torch.is_grad_enabled() and (stack.weights.requires_grad or inputs.requires_grad):
        outputs: Tensor = _Layers.apply(inputs, stack.weights, layers, stack)
        return outputs
    for layer in layers:
        inputs, _ = layer.forward(stack, inputs, training=False)
    return inputs


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weights: Tensor, layers: Sequence[Layer], stack: Stack
    ) -> Tensor:
        saved: list[Tensor] = []
        for layer in layers:
            inputs, pair = layer.forward(stack, inputs, training=True)
            saved += pair
        context.save_for_backward(*saved)
        context.layers, context.stack = layers, stack
        return inputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        saved = context.saved_tensors
        for index, layer in reversed(list(enumerate(context.layers))):
            propagate = index > 0 or context.needs_input_grad[0]
            gradient = layer.backward(
                context.stack, saved[2 * index : 2 * index + 2], gradient, propagate
            )
        return gradient, None, None, None
