"""Federated fine-tuning of low-rank adapters (LoRA, Hu et al., 2022) on a large frozen model.

    fedrt run model=examples/adapter.py:adapted

Parameters with `requires_grad=False` are held once by each rank. They are not sent, stacked or
checkpointed, so a round costs what the adapters cost.
"""

import torch
from torch import nn

WIDTH, RANK = 2048, 4


class Adapted(nn.Module):
    """A frozen layer, plus a low-rank change that starts at zero."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Linear(layer.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layer(inputs) + self.up(self.down(inputs))


def pretrained(inputs: int, outputs: int) -> nn.Linear:
    """Load your own weights here. Random ones keep the example free of downloads."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def adapted(in_features: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        Adapted(pretrained(in_features, WIDTH)),
        nn.ReLU(),
        Adapted(pretrained(WIDTH, WIDTH)),
        nn.ReLU(),
        nn.Linear(WIDTH, classes),
    )
