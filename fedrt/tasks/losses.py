"""The built-in losses. Each gives a value for every example."""

import torch
from torch import Tensor
from torch.nn import functional

from fedrt.data.unlabelled import NO_LABEL


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


def cross_entropy_of_positions(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean over the positions that count, or 0 where none does."""
    counted = (labels != NO_LABEL).sum(1)
    return cross_entropy(logits, labels, smoothing).sum(1) / counted.clamp(min=1)


def bce(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    targets = labels.to(logits.dtype)
    targets = targets * (1 - smoothing) + smoothing / 2 if smoothing else targets
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    return _errors(outputs, targets).square().mean(1)


def mae(outputs: Tensor, targets: Tensor) -> Tensor:
    return _errors(outputs, targets).abs().mean(1)


def mse_of_classes(outputs: Tensor, labels: Tensor) -> Tensor:
    return mse(outputs, torch.zeros_like(outputs).scatter_(1, labels[:, None], 1))


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets.reshape(outputs.shape)).reshape(len(targets), -1)


SMOOTHED = (cross_entropy, cross_entropy_of_positions, bce)
