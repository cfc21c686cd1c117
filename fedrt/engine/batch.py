"""What a step rule is handed: one step's batch for all the clients that are still training."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedrt.engine.context import Context
from fedrt.engine.effort import Pass
from fedrt.engine.plan import Shape
from fedrt.plugin.layout import Layout
from fedrt.plugin.rules import Batch, Output
from fedrt.plugin.weights import Weights

if TYPE_CHECKING:
    from fedrt.engine.training import Stack


class StackBatch(Batch):
    def __init__(self, stack: "Stack", shape: Shape, index: int) -> None:
        self.stack, self.index = stack, index
        self.clients, self.width = shape.clients, shape.widths[index]
        self.ragged = shape.ragged[index]
        self.lr = stack.local.lr
        self.following = []
        self.first: StackOutput | None = None
        self.examples = self._now(stack.plan.examples)[:, : self.width].flatten()
        self.rows = stack.rows.index_select(0, self.examples)
        # Each row's share of its client's mean loss: 0 for padding.
        self.shares = self._now(stack.shares)[:, : self.width]
        self._inputs: dict[bool, Tensor] = {}

    def inputs(self, channels_last: bool) -> Tensor:
        if channels_last not in self._inputs:
            jitter = self.stack.plan.jitter
            if jitter is not None:
                jitter = self._now(jitter)[:, : self.width].flatten(0, 1)
            self._inputs[channels_last] = self.stack.table.inputs(self.rows, jitter, channels_last)
        return self._inputs[channels_last]

    @cached_property
    def labels(self) -> Tensor:
        return self.stack.table.labels.index_select(0, self.rows)

    @cached_property
    def extras(self) -> Tensor:
        if self.stack.extras is None:
            raise ValueError("The rule reads batch.extras, so pass extras= to device.train.")
        return self.stack.extras.index_select(0, self.examples)

    def forward(self, model: Weights) -> Output:
        with torch.enable_grad():
            output = StackOutput(self, model, training=True)
        self.first = self.first or output
        return output

    def predict(self, model: Weights) -> Output:
        with torch.no_grad():
            return StackOutput(self, model, training=False)

    def descend(self, model: Weights, gradient: Weights) -> None:
        self.stack.optimizer(model).descend(model, gradient)

    def context(self, training: bool) -> Context:
        real = self.shares > 0 if self.ragged else None
        return Context(self.clients, self.width, training, real, self._now(self.stack.plan.keys))

    def _now(self, planned: Tensor) -> Tensor:
        # The cursor is a tensor so that a CUDA graph, when replayed, moves on through the plan.
        return planned.index_select(0, self.stack.cursor)[0, self.index, : self.clients]


class StackOutput(Output):
    def __init__(self, batch: StackBatch, model: Weights, training: bool) -> None:
        stack = batch.stack
        self.engine, self.labels, self.shares = stack.engine, batch.labels, batch.shares
        self.context = batch.context(training)
        self.trainable: Layout = stack.trainable(model.layout)
        self.bound = stack.bind(model)
        self.kind, self.index = Pass(model.architecture, training), batch.index
        self.passes = stack.passes
        self.passes.append((self.kind, self.index))
        architecture = stack.engine.architecture(model.architecture)
        self.logits, self.features = stack.engine.forward(
            architecture, self.bound, batch.inputs(architecture.channels_last), self.context
        )

    @cached_property
    def loss(self) -> Tensor:
        return self.engine.loss(self.logits, self.labels, self.context)

    def gradient(self, loss: Tensor | None = None) -> Weights:
        loss = self.loss if loss is None else loss
        if loss.shape != self.labels.shape[:1]:
            raise ValueError(
                f"A rule's loss must have one value for each of the {len(self.labels)} examples, "
                f"but has shape {list(loss.shape)}. Use reduction='none'."
            )
        leaves = [tensor for tensor in self.bound.tensors if tensor.requires_grad]
        with torch.enable_grad():
            total = loss.to(self.shares).dot(self.shares.flatten())
        parts = torch.autograd.grad(total, leaves, materialize_grads=True)
        self.passes.append((self.kind._replace(differentiates=self.trainable), self.index))
        clients, flat = self.context.clients, self.context.gradient
        if flat is None or flat.shape[1] != self.trainable.size:
            flat = self.shares.new_empty(clients, self.trainable.size)
        start = flat.data_ptr()
        for part, span in zip(parts, self.trainable.spans.values(), strict=True):
            # A kernel's part is in its place already.
            if part.data_ptr() != start + span.start * flat.element_size():
                flat[:, span].view_as(part).copy_(part)
        return Weights(self.trainable, flat)
