"""What a step rule is handed: one step's batch for all the clients that are still training."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedrt.base.inputs import Inputs
from fedrt.engine.context import Context
from fedrt.engine.effort import Pass
from fedrt.engine.plan import Shape
from fedrt.engine.supply import Window
from fedrt.plugin.layout import Layout
from fedrt.plugin.rules import Batch, Output, Rule
from fedrt.plugin.weights import Weights

if TYPE_CHECKING:
    from fedrt.engine.stack import Stack


class StackBatch(Batch):
    following: Sequence["StackBatch"]

    def __init__(self, stack: "Stack", shape: Shape, index: int) -> None:
        self.stack, self.supply = stack, stack.supply
        self.window = Window(index, shape.clients, shape.widths[index])
        self.ragged = shape.ragged[index]
        self.lr = stack.lr
        self.following = []
        self.first: StackOutput | None = None
        # Each row's share of its client's mean loss: 0 for padding.
        self.shares = self.supply.read("shares", self.window)
        self._inputs: dict[bool, Inputs] = {}

    @staticmethod
    def leading(stack: "Stack", shape: Shape, indices: range) -> "StackBatch":
        """The first of these batches of a step, with the others following it."""
        batch, *following = (StackBatch(stack, shape, index) for index in indices)
        batch.following = following
        return batch

    def first_output(self) -> "StackOutput | None":
        """The pass whose loss is recorded."""
        return next((own.first for own in (self, *self.following) if own.first), None)

    def inputs(self, channels_last: bool) -> Inputs:
        if channels_last not in self._inputs:
            self._inputs[channels_last] = self.supply.inputs(self.window, channels_last)
        return self._inputs[channels_last]

    @cached_property
    def labels(self) -> Tensor:
        return self.supply.gather("labels", self.window)

    @cached_property
    def extras(self) -> Tensor:
        if self.stack.first.extras is None:
            raise ValueError("The rule reads batch.extras, so pass extras= to device.train.")
        return self.supply.gather("extras", self.window)

    def forward(self, model: Weights) -> Output:
        with torch.enable_grad():
            output = StackOutput(self, model, training=True)
        self.first = self.first or output
        return output

    def predict(self, model: Weights) -> Output:
        with torch.no_grad():
            return StackOutput(self, model, training=False)

    def descend(self, model: Weights, gradient: Weights) -> None:
        self.stack.descend(model, gradient)

    def context(self, training: bool) -> Context:
        real = self.shares > 0 if self.ragged else None
        keys = self.supply.read("keys", self.window)[:, 0]
        return Context(self.window.clients, self.window.width, training, real, keys)


class StackOutput(Output):
    def __init__(self, batch: StackBatch, model: Weights, training: bool) -> None:
        stack = batch.stack
        self.engine, self.labels, self.shares = stack.engine, batch.labels, batch.shares
        self.context, self.first = batch.context(training), stack.first
        self.trainable: Layout = stack.trainable(model.layout)
        self.bound = stack.bind(model)
        self.kind, self.index = Pass(model.architecture, training), batch.window.batch
        self.passes = stack.passes
        self.passes.append((self.kind, self.index))
        architecture = stack.engine.architecture(model.architecture)
        self.logits, self.features = stack.engine.forward(
            architecture, self.bound, batch.inputs(architecture.channels_last), self.context
        )

    @cached_property
    def loss(self) -> Tensor:
        loss, batch = self.engine.loss, (self.logits, self.labels, self.context)
        found = loss(*batch, self.first.local.label_smoothing)
        # A rule's own loss may weigh each example, which the batch's mean would not let it.
        return found if type(self.first.rule).loss is Rule.loss else loss.apart(found, *batch)

    def divergence(self, teacher: Tensor, temperature: float = 1.0) -> Tensor:
        return self.engine.loss.task.divergence(self.logits, teacher.detach(), temperature)

    def gradient(self, loss: Tensor | None = None) -> Weights:
        loss = self.loss if loss is None else loss
        if loss.shape != self.labels.shape[:1]:
            raise ValueError(
                f"A rule's loss must have one value for each of the {len(self.labels)} examples, "
                f"but has shape {list(loss.shape)}. Use reduction='none'."
            )
        leaves = [tensor for tensor in self.bound.tensors if tensor.requires_grad]
        with torch.enable_grad():
            loss, shares = loss.to(self.shares), self.shares.flatten()
            # Handing over the shares spares a GPU three kernels, but autograd then imports sympy.
            total, seed = (loss.dot(shares), None) if shares.is_cpu else (loss, shares)
        parts = torch.autograd.grad(total, leaves, seed, materialize_grads=True)
        self.passes.append((self.kind._replace(differentiates=self.trainable), self.index))
        return self._join(parts)

    # The zeros that an older torch gives for an unused weight ask for a gradient themselves.
    @torch.no_grad()
    def _join(self, parts: Sequence[Tensor]) -> Weights:
        clients, flat = self.context.clients, self.context.gradient
        if flat is None and all(part.is_contiguous() for part in parts):
            return Weights(self.trainable, torch.cat([part.view(clients, -1) for part in parts], 1))
        if flat is None or flat.shape[1] != self.trainable.size:
            flat = self.shares.new_empty(clients, self.trainable.size)
        start = flat.data_ptr()
        for part, span in zip(parts, self.trainable.spans.values(), strict=True):
            # A kernel's part is in its place already.
            if part.data_ptr() != start + span.start * flat.element_size():
                flat[:, span].view_as(part).copy_(part)
        return Weights(self.trainable, flat)
