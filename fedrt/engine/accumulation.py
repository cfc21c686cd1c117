"""A step over several batches, of which only one is in memory at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, cast

import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.engine.batch import StackBatch
from fedrt.engine.plan import Shape
from fedrt.plugin.rules import Batch, Gradients, Output
from fedrt.plugin.weights import Weights

if TYPE_CHECKING:
    from fedrt.engine.stack import Stack


class Accumulation(Batch):
    """What `Rule.step` is handed under `local.accumulate`."""

    def __init__(self, stack: "Stack", shape: Shape) -> None:
        self.stack, self.shape, self.lr = stack, shape, stack.lr
        count, together = sum(map(bool, shape.widths)), stack.first.rule.batches
        self.parts = [range(start, start + together) for start in range(0, count, together)]
        weights = torch.stack([self._weigh(index) for index in range(count)])
        weights = weights.view(len(self.parts), together, -1).sum(1)
        # Where no position counts in any part, a rule's own terms must still arrive.
        weights += weights.sum(0) == 0
        self.shares = weights / weights.sum(0)
        """[parts, clients]"""
        self.recorded: set[range] = set()

    def accumulate(self, gradient: Callable[[Batch], Gradients]) -> Gradients:
        means: list[Weights] = []
        for part, share in zip(self.parts, self.shares, strict=True):
            found = self._run(gradient, part, share)
            each: tuple[Weights, ...] = found if isinstance(found, tuple) else (found,)
            means = means or [own.zeros() for own in each]
            for mean, own in zip(means, each, strict=True):
                mean.add_(own, share)
        return cast(Gradients, tuple(means) if isinstance(found, tuple) else means[0])

    def forward(self, model: Weights) -> Output:
        self._refuse()

    def predict(self, model: Weights) -> Output:
        self._refuse()

    def descend(self, model: Weights, gradient: Weights) -> None:
        self.stack.descend(model, gradient)

    def _weigh(self, index: int) -> Tensor:
        """Each client's examples in a batch, or the positions that its loss counts."""
        batch = StackBatch(self.stack, self.shape, index)
        real, counted = batch.shares.sign(), self.stack.engine.loss.weights(batch.labels)
        return (real if counted is None else real * counted.view_as(real)).sum(1)

    def _run(self, gradient: Callable[[Batch], Gradients], part: range, share: Tensor) -> Gradients:
        """The batch, with its inputs and its graphs, is gone when this returns."""
        batch = StackBatch.leading(self.stack, self.shape, part)
        found = gradient(batch)
        if part not in self.recorded and (output := batch.first_output()):
            self.recorded.add(part)
            losses = output.loss.detach().view_as(output.shares)
            self.stack.add_losses(losses, output.shares * share[:, None])
        return found

    def _refuse(self) -> NoReturn:
        raise InputError(
            f"{type(self.stack.first.rule).__name__}.step reads a single batch, but "
            f"local.accumulate={self.stack.first.local.accumulate} gives a step several. Set "
            "local.accumulate=1, or have the step take its gradient from "
            "batch.accumulate(lambda part: part.forward(model).gradient())."
        )

    labels = extras = following = property(_refuse)
