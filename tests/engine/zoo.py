"""Small unmodified modules, and a way to train them on either engine."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedrt import Rule, Weights
from fedrt.data import Dataset, Examples
from fedrt.engine.engine import Engine
from fedrt.engine.options import EngineOptions
from fedrt.engine.training import Training
from fedrt.plugin.local import Local

CLASSES = 3


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(2, 4, 3), nn.Linear(36, CLASSES)

    def forward(self, x):
        assert x.dim() == 4
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        return self.out(functional.dropout(x.view(len(x), -1), 0.3, self.training))


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 3, stride=2, padding=1, padding_mode="reflect")
        self.block = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), norm, nn.ReLU(inplace=True)
        )
        self.gain = nn.Parameter(torch.ones(4, 1, 1))
        self.out = nn.Linear(4, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x) * self.gain
        y += x
        return self.out(functional.adaptive_avg_pool2d(y, 1).flatten(1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, 5, padding_idx=0), nn.Linear(5, CLASSES)
        self.out.weight = self.embed.weight

    def forward(self, x):
        return self.out(self.embed(x).mean(1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.out = nn.Linear(8, CLASSES)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.size(0), -1, -1), x.flatten(1, 2)], dim=1)
        return self.out(self.layer(x)[:, 0])


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(128, CLASSES).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, 128) / 10)
        self.up = nn.Parameter(torch.randn(CLASSES, 2))

    def forward(self, x):
        return self.frozen(x.flatten(1)) + x.flatten(1) @ (self.up @ self.down).T


def dense(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 6), *middle, nn.Linear(6, CLASSES))


STACKABLE = {
    "mlp": lambda: dense(nn.ReLU()),
    "dropout": lambda: dense(nn.Dropout(0.5), nn.Tanh(), nn.Dropout(0.2)),
    "functional": Functional,
    "batch norm 1d": lambda: dense(nn.BatchNorm1d(6), nn.ReLU()),
    "batch norm 2d": lambda: Residual(nn.BatchNorm2d(4)),
    "group norm": lambda: Residual(nn.GroupNorm(2, 4)),
    "channel dropout": lambda: Residual(nn.Dropout2d(0.5)),
    "layer norm": lambda: dense(nn.LayerNorm(6), nn.PReLU()),
    "tied embedding": Tied,
    "attention": Attention,
    "adapter": Adapter,
}


def images(count=60, **options):
    random = np.random.default_rng(0)
    examples = Examples(random.normal(size=(count, 2, 8, 8)), random.integers(0, CLASSES, count))
    return Dataset(examples, examples, CLASSES, **options)


def tokens(count=60):
    random = np.random.default_rng(0)
    examples = Examples(random.integers(0, CLASSES, (count, 4)), random.integers(0, CLASSES, count))
    return Dataset(examples, examples, CLASSES, vocabulary=CLASSES)


def make_engine(
    factory,
    name,
    dataset=None,
    loss="cross_entropy",
    device="cpu",
    double=True,
    kernel="auto",
    **options,
):
    """The module counts as built in, so a GPU replays its steps."""
    dataset = dataset or (tokens() if factory is Tied else images())

    def build(_):
        return factory().double() if double else factory(), []

    options = EngineOptions(name=name, kernel=kernel, **options)
    return Engine(
        options, dataset, build, loss, 0, torch.device(device), is_built_in=lambda _: True
    )


def trainings(engine, sizes, rule=None, **local):
    """Each client has its own start and its own rows."""
    settings = Local(**{"epochs": 2, "batch_size": 4, "lr": 0.05} | local)
    starts = np.cumsum([0, *sizes])
    return [
        Training(
            model := engine.new_model("", client),
            rule(model) if rule else Rule(),
            settings,
            np.arange(starts[client], starts[client + 1]),
            (0, client),
        )
        for client in range(len(sizes))
    ]


def assert_same(got: Weights, expected: Weights, tolerance=1e-8):
    torch.testing.assert_close(got.flat.cpu(), expected.flat.cpu(), rtol=tolerance, atol=tolerance)
