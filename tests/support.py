"""Federations small enough to work out by hand."""

import subprocess
import sys
import time

import numpy as np
import psutil
import torch
from torch import nn

from fedrt import Rule
from fedrt.data import Dataset, Examples


class Vector(nn.Module):
    """`size` weights that start at `value`. Its output is their mean times the input."""

    def __init__(self, size=1, value=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.full((size,), value))

    def forward(self, inputs):
        return inputs[:, :1] * self.w.mean()


def constant_clients(*sizes):
    """Settings for natural clients with so many examples, each with input 1 and target 1."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    ones = np.ones((len(owners), 1), np.float32)
    examples = Examples(ones, ones, owners)
    data = Dataset(examples, examples, None, tuple(f"{n:05}" for n in range(len(sizes))))
    return {"data": data, "partition": "natural", "loss": "mse", "model": Vector, "rounds": 1}


class Add(Rule):
    """Each step adds `amount` to every weight."""

    amount: torch.Tensor

    def step(self, batch, model):
        model.copy_(model + self.amount)


def final(result):
    return result.model().w.detach()


def hashes(result):
    return result.summary["model_sha256"], result.summary["state_sha256"]


def without_costs(records):
    return [{k: v for k, v in own.items() if k not in ("bytes", "seconds")} for own in records]


def command(*words, **options):
    """The command line, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "fedrt", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
