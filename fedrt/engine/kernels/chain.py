"""Consecutive layers that run in C, each client with its own weights and share of the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrt.engine.kernels.compiler import Argument, Library
from fedrt.engine.kernels.layers import Convolution, Layer
from fedrt.engine.kernels.step import Source
from fedrt.engine.kernels.structs import (
    ChainStruct,
    LayerStruct,
    StackStruct,
    TableStruct,
    address,
    stack_of,
)

# As in chain.c.
DEEPEST = 32


def follows(before: Layer, after: Layer) -> bool:
    """Whether one layer's outputs lie in memory as the other wants its inputs."""
    channels_last = isinstance(before, Convolution) and not before.planar
    if isinstance(after, Convolution):
        return channels_last and before.output_shape == after.image
    return not channels_last and (math.prod(before.output_shape),) == after.input_shape


class Chain:
    """Weights are flat, as [clients, size]. `frozen` has a bit for each layer that stays put."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        if len(layers) > DEEPEST or not all(map(follows, layers, layers[1:])):
            raise ValueError(f"These layers do not form a chain: {layers}.")
        self.layers, first, last = layers, layers[0], layers[-1]
        self.takes_images = isinstance(first, Convolution)
        self._input_layout = _layout(self.takes_images)
        self._output_layout = _layout(isinstance(last, Convolution) and not last.planar)
        self._input_shape, self._output_shape = first.input_shape, last.output_shape
        self._structs = (LayerStruct * len(layers))(*(layer.compile() for layer in layers))
        self._size = max(span.stop for layer in layers for span in layer.spans)
        self._saved = 2 * sum(struct.outputs for struct in self._structs)
        self._library = Library("chain")

    def forward(self, weights: Tensor, inputs: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and if `keep`, what `backward` needs."""
        count = len(inputs)
        fits = inputs.shape[1:] == self._input_shape and not count % len(weights)
        if not (fits and inputs.dtype == torch.float32 and inputs.is_cpu):
            raise ValueError(
                f"{self.layers[0]} cannot take {inputs.dtype} {tuple(inputs.shape)} on "
                f"{inputs.device} for {len(weights)} clients."
            )
        inputs = inputs.contiguous(memory_format=self._input_layout)
        shape = count, *self._output_shape
        outputs = torch.empty(shape, dtype=torch.float32, memory_format=self._output_layout)
        saved = inputs.new_empty(count * self._saved) if keep else None
        self._call("forward", stack_of(weights), count // len(weights), inputs, saved, outputs)
        return outputs, [] if saved is None else [inputs, saved]

    def backward(
        self,
        weights: Tensor,
        kept: Sequence[Tensor],
        by_outputs: Tensor,
        by_weights: Tensor,
        propagate: bool,
        frozen: int = 0,
    ) -> Tensor | None:
        """Fills the layers' part of `by_weights`. Returns the inputs' gradient if `propagate`."""
        inputs, saved = kept
        weights = weights[:, : by_weights.shape[1]]
        by_inputs = torch.empty_like(inputs) if propagate else None
        by_outputs = by_outputs.contiguous(memory_format=self._output_layout)
        arguments = len(inputs) // len(weights), inputs, saved, by_outputs, by_inputs
        stack = stack_of(weights, gradient=by_weights)
        self._call("backward", stack, *arguments, frozen=frozen)
        return by_inputs

    def reads(self, source: Source) -> bool:
        """Whether `predict` and `train` can take their examples straight from this source."""
        channels_match = not self.takes_images or self._input_shape[0] == source.channels
        return channels_match and math.prod(self._input_shape) == math.prod(source.shape)

    def predict(self, weights: Tensor, source: Source, rows: Tensor) -> Tensor:
        """One client's outputs, as [rows, outputs]."""
        outputs = weights.new_empty(len(rows), math.prod(self._output_shape))
        places = address(rows, torch.int64, (len(rows),)), len(rows)
        self._call("predict", stack_of(weights), self._table(source), *places, outputs)
        return outputs

    def train(
        self,
        client: StackStruct,
        after: StackStruct | None,
        source: Source,
        rows: NDArray[np.int64],
        sizes: NDArray[np.int64],
        frozen: int = 0,
    ) -> Tensor:
        """One client's SGD, as `train` in chain.c describes it. Returns each step's loss."""
        steps, width = rows.shape
        if len(sizes) != steps or sizes.min() < 1 or sizes.max() > width:
            raise ValueError(f"Each of the {steps} batches must have from 1 to {width} examples.")
        losses = torch.empty(steps, dtype=torch.float32)
        plan = [torch.from_numpy(np.array(own, np.int64, order="C")) for own in (rows, sizes)]
        arguments = after, self._table(source), *plan, steps, width, losses
        self._call("train", client, *arguments, frozen=frozen)
        return losses

    def _table(self, source: Source) -> TableStruct:
        if not self.reads(source):
            raise ValueError(f"{self.layers[0]} cannot take examples of shape {source.shape}.")
        return source.struct(self.takes_images)

    def _call(
        self, function: str, stack: StackStruct, *arguments: Argument, frozen: int = 0
    ) -> None:
        if stack.width < self._size:
            raise ValueError(
                f"These layers cannot take {stack.width} weights; they need {self._size}."
            )
        chain = ChainStruct(len(self.layers), self._structs, frozen)
        self._library.call(function, chain, stack, *arguments)


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format
