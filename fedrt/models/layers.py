"""Pieces that the built-in networks share."""

from collections import Counter, OrderedDict

from torch import Tensor, nn

_STEMS: dict[type[nn.Module], str] = {
    nn.Conv2d: "conv",
    nn.BatchNorm1d: "bn",
    nn.BatchNorm2d: "bn",
    nn.MaxPool2d: "pool",
    nn.AdaptiveAvgPool2d: "pool",
    nn.Linear: "fc",
    nn.LazyLinear: "fc",
}


def chain(*layers: nn.Module) -> nn.Sequential:
    """A sequence whose layers are numbered by kind: conv1, relu1, conv2, ..., fc1."""
    seen: Counter[str] = Counter()
    named = OrderedDict()
    for layer in layers:
        stem = _STEMS.get(type(layer), type(layer).__name__.lower())
        seen[stem] += 1
        named[f"{stem}{seen[stem]}"] = layer
    return nn.Sequential(named)


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + (x if self.shortcut is None else self.shortcut(x))
        return total


class Reader(nn.Module):
    """Runs an LSTM from a zero state over [examples, steps, width], and keeps the last step."""

    def __init__(self, width: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, hidden, depth, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        steps: Tensor = self.lstm(x)[0]
        return steps[:, -1]
