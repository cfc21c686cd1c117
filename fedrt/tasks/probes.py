"""What a user's loss takes outputs and targets to mean, from its values on made-up ones."""

import torch
from torch import Tensor

from fedrt.tasks.criterion import Criterion, spread_like


def takes_classes(criterion: Criterion, count: int) -> bool:
    """Whether it is least where each label's own output is the largest."""
    labels = _repeated(criterion, [0, count - 1, 1, count // 2])
    own = labels.long().view(-1, 1)
    guesses = own, (own + 1) % count, (own - 1).clamp(min=0), (own + 1).clamp(max=count - 1)
    # As logits, and as probabilities.
    for low, high in ((0.0, 10.0), (0.1 / count, 0.9)):
        blank = torch.full_like(criterion.outputs, low)
        right, wrong, *near = (
            _value(criterion, blank.scatter(1, guess, high), labels) for guess in guesses
        )
        if right < wrong and not right.isclose(wrong) and all(right <= own for own in near):
            return True
    return False


def takes_labels(criterion: Criterion, labels: list[int]) -> bool:
    extremes = _repeated(criterion, [min(labels), max(labels)])
    return not _value(criterion, spread_like(criterion.outputs), extremes).isnan()


def only_compares(criterion: Criterion) -> bool:
    """Whether it asks only which labels are equal, as the losses of embeddings do."""
    outputs = spread_like(criterion.outputs)
    first, second = (
        _value(criterion, outputs, _repeated(criterion, labels))
        for labels in ([0, 1, 1], [3, 2, 2])
    )
    return bool(first == second and first != 0)


def takes_bits(criterion: Criterion, probabilities: bool) -> bool:
    """Whether it wants an output ever higher for a 1, and ever lower for a 0."""
    spread, ones = spread_like(criterion.outputs), torch.ones_like(criterion.targets)
    # Beyond where a squared error turns back, but not a smoothed cross-entropy.
    far = 1.1 + spread / 2
    high, low = (own.sigmoid() if probabilities else own for own in (far, -far))
    # An overlap, such as Dice's, has no slope without a single 1.
    zeros = torch.zeros_like(ones).flatten().index_fill(0, torch.tensor(0), 1).view(ones.shape)
    up, down = _slopes(criterion, high, ones), _slopes(criterion, low, zeros)[1:]
    return bool((up < 0).all() and (down >= 0).all() and down.any())


def learns_from(criterion: Criterion, label: int) -> bool:
    """Whether outputs have a slope where their own target is this one."""
    outputs, targets = spread_like(criterion.outputs), _repeated(criterion, [label, 1, 0])
    if targets.numel() not in (len(outputs), outputs.numel()):
        return False
    return bool((_slopes(criterion, outputs, targets).view(targets.numel(), -1)[0].abs() > 0).any())


def takes_differences(criterion: Criterion) -> bool:
    """Whether it sees only how far outputs are from targets, so that any origin will do."""
    outputs, targets = spread_like(criterion.outputs), spread_like(criterion.targets).flip(0)
    here, there = (_value(criterion, outputs + shift, targets + shift) for shift in (0, -2))
    return bool(here.isclose(there, 1e-3))


def _repeated(criterion: Criterion, labels: list[int]) -> Tensor:
    targets = criterion.targets
    return targets.new_tensor(labels)[torch.arange(targets.numel()) % len(labels)].view_as(targets)


def _value(criterion: Criterion, outputs: Tensor, targets: Tensor) -> Tensor:
    """NaN if the loss fails."""
    try:
        return criterion(outputs.clone(), targets.clone()).detach().double().sum()
    except Exception:
        return torch.tensor(torch.nan, dtype=torch.float64)


def _slopes(criterion: Criterion, outputs: Tensor, targets: Tensor) -> Tensor:
    """Flat, and NaN if the loss fails."""
    try:
        with torch.enable_grad():
            total = criterion(outputs.requires_grad_().clone(), targets).sum()
            return torch.autograd.grad(total, outputs)[0].flatten()
    except Exception:
        return torch.full((outputs.numel(),), torch.nan)
