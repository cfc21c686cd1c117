"""The run's loss on a stack, as one number for each example."""

import torch
from torch import Tensor

from fedrt.engine import kernels
from fedrt.engine.context import Context
from fedrt.tasks import losses
from fedrt.tasks.criterion import Criterion


class Loss:
    """The mean of a client's numbers is the loss of its batch."""

    def __init__(self, criterion: Criterion, labels: Tensor, compiled: bool) -> None:
        self.criterion, self.task = criterion, criterion.task
        self.weighs = self.task.counted(labels) is not None and (
            criterion.built_in or criterion.reduces
        )
        """Whether examples count unequally, as sentences of unequal length do."""
        self.built_in = criterion.built_in and not self.weighs
        """Whether it is ours, and needs to know nothing of which rows are padding."""
        self.compiled = (
            compiled and criterion.function is losses.cross_entropy and labels.dim() == 1
        )

    def __call__(
        self, logits: Tensor, labels: Tensor, context: Context, smoothing: float = 0.0
    ) -> Tensor:
        if not self.criterion.by_example:
            return self._client_by_client(logits, labels, context)
        found = self.of_batch(logits, labels, smoothing)
        if (counted := self.weights(labels)) is None:
            return found
        counted = counted.view(context.clients, context.width)
        real = torch.ones_like(counted) if context.real is None else context.real
        counted = (counted * real).to(found.dtype)
        scale = real.sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)
        return found * (counted * scale).flatten()

    def of_batch(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Each example's own, or else the batch's for each. `weights` are not in them."""
        if self.compiled and not smoothing and logits.dim() == 2 and logits.dtype == torch.float32:
            return kernels.cross_entropy(logits, labels)
        found = self.criterion(logits, labels, smoothing)
        return found.reshape(-1).expand(len(labels))

    def weights(self, labels: Tensor) -> Tensor | None:
        return self.task.counted(labels) if self.weighs else None

    def apart(self, found: Tensor, logits: Tensor, labels: Tensor, context: Context) -> Tensor:
        """`found` with each example's own loss, where the function gave their mean or sum."""
        if not self.criterion.reduces:
            return found
        parts = []
        for start, size in zip(range(0, len(found), context.width), _sizes(context), strict=True):
            rows, own = slice(start, start + size), found[start : start + context.width]
            alone = self.criterion.one_by_one(logits[rows], labels[rows])
            for each in () if alone is None else (alone, alone * size):
                if torch.allclose(each.mean(), own[0], 1e-4, 1e-7):
                    own = torch.cat([each, own[size:]])
                    break
            parts.append(own)
        return torch.cat(parts)

    def _client_by_client(self, logits: Tensor, labels: Tensor, context: Context) -> Tensor:
        width = context.width
        batches = zip(logits.split(width), labels.split(width), _sizes(context), strict=True)
        found = [self.criterion(own[:size], truth[:size]) for own, truth, size in batches]
        if self.criterion.reduces:
            return torch.stack([own.reshape(()) for own in found]).repeat_interleave(width)
        found = [own.reshape(-1) for own in found]
        return torch.cat([torch.cat([own, own.new_zeros(width - len(own))]) for own in found])


def _sizes(context: Context) -> list[int]:
    if context.real is None:
        return [context.width] * context.clients
    return context.real.sum(1).tolist()
