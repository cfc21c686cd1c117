"""A tiny float64 federation, and the pieces of a plain-PyTorch reference to compare it with."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fedrt
from fedrt.base.streams import stream
from fedrt.data import Dataset, Examples
from fedrt.runtime.store import Key

FEATURES, CLASSES = 4, 3
SIZES = (12, 7, 10, 18)
LOCAL = {"epochs": 2, "batch_size": 4, "lr": 0.1, "momentum": 0.5}


def make_data(sizes=SIZES, seed=0):
    """Natural clients, each with its own shift of the inputs and six test examples."""
    random = np.random.default_rng(seed)
    truth, shifts = random.normal(size=(FEATURES, CLASSES)), random.normal(size=len(sizes))

    def examples(counts):
        owners = np.repeat(np.arange(len(sizes)), counts)
        inputs = random.normal(size=(len(owners), FEATURES)) + shifts[owners, None] / 2
        return Examples(inputs.astype(np.float32), (inputs @ truth).argmax(1), owners)

    names = tuple(f"client {index}" for index in range(len(sizes)))
    return Dataset(examples(sizes), examples(6), CLASSES, names)


def mlp():
    """Its head is the layer `2`."""
    return nn.Sequential(nn.Linear(FEATURES, 5), nn.Tanh(), nn.Linear(5, CLASSES)).double()


def normed():
    """Its BatchNorm is the layer `1`, and its head the layer `3`."""
    layers = nn.Linear(FEATURES, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, CLASSES)
    return nn.Sequential(*layers).double()


def one_weight(targets, sizes, loss):
    """Settings for hand calculations: the model is one number w, from 0, and outputs itself.

    Client i has `sizes[i]` examples, all with the target `targets[i]`.
    """
    owners = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.array(targets, np.float32)[owners, None]
    examples = Examples(np.ones_like(labels), labels, owners)

    def model():
        layer = nn.Linear(1, 1, bias=False).double()
        nn.init.zeros_(layer.weight)
        return layer

    data = Dataset(examples, examples, None, tuple(map(str, range(len(sizes)))))
    return {"data": data, "model": model, "loss": loss}


def half_square(outputs, targets):
    return (outputs - targets).square().sum(1) / 2


def slope(outputs, targets):
    """With `one_weight`, a client's gradient is its target, wherever w is."""
    return (outputs * targets).sum(1)


class Run:
    """A finished run, opened up: `Run("fedprox", {"mu": 1}, rounds=3, local={"lr": 0})`.

    `model`, `state` and `states[client]` are what the server and the clients held at the end.
    """

    def __init__(self, algorithm, options=(), *, data=None, model=mlp, local=(), **settings):
        self.data, self.factory = data or make_data(), model
        settings = {"rounds": 2, "partition": "natural", "workers": 0, "quiet": True} | settings
        settings.setdefault("engine.threads", 1)
        settings |= {f"algorithm.{name}": value for name, value in dict(options).items()}
        self._scratch = tempfile.TemporaryDirectory()
        self.result = fedrt.run(
            algorithm=algorithm,
            data=self.data,
            model=model,
            local=LOCAL | dict(local),
            out=Path(self._scratch.name, "run"),
            **settings,
        )
        self.rounds, self.summary = self.result.rounds, self.result.summary
        self.cohorts = [record["clients"] for record in self.rounds]
        with self.result._restored() as coordinator:
            server, worker = coordinator.server, coordinator.worker
            self.job, self.engine, self.initial = server.job, worker.engine, worker.site.initial
            self.model, self.state, self.local = server.model, server.state, server.config.local
            clients = range(self.job.partition.clients)
            packets = {c: coordinator.store.get(Key("client", c)) for c in clients}
            self.states = {
                c: worker.unpack(p)[0] if p and p.header else {} for c, p in packets.items()
            }

    def personal(self, client):
        return self.result.personal_model(client)

    # Inputs to a reference: the start, the examples and their order. No arithmetic of the product.

    def start(self, weights=None):
        """A plain module with these weights: by default those before round 1."""
        module = self.factory()
        module.load_state_dict((weights or self.initial).state_dict())
        return module

    def examples(self, client, split="train"):
        held = self.data.test if split == "test" else self.data.train
        rows = self.job.partition.rows(client, split)
        return torch.tensor(held.inputs[rows]).double(), torch.tensor(held.labels[rows])

    def size(self, client):
        return len(self.job.partition.rows(client, "train"))

    def order(self, round, client, epochs=None, role="", phase="train"):
        """Each batch's places among the client's examples. `phase` is "evaluate" in evaluation."""
        key = (self.job.config.seed, round, client, phase, "batches", role)
        for epoch in range(self.local.epochs if epochs is None else epochs):
            places = torch.tensor(stream(*key, epoch).permutation(self.size(client)))
            yield from places.split(self.local.batch_size)

    def batches(self, round, client, *args, **kwargs):
        inputs, labels = self.examples(client)
        return [(inputs[at], labels[at]) for at in self.order(round, client, *args, **kwargs)]

    def fedavg(self, module, round, extra_loss=None):
        """A reference round of FedAvg from `module`, weighted by size."""
        cohort = self.cohorts[round - 1]
        trained = [self.sgd(module, self.batches(round, c), extra_loss) for c in cohort]
        return average(trained, [self.size(client) for client in cohort])

    def optimizer(self, parameters):
        local = self.local
        return torch.optim.SGD(
            parameters, local.lr, local.momentum, weight_decay=local.weight_decay
        )

    def sgd(self, module, batches, extra_loss=None):
        """A trained copy of `module`. `extra_loss` takes the copy and returns a number to add."""
        module = copy.deepcopy(module).train()
        optimizer = self.optimizer(module.parameters())
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = functional.cross_entropy(module(inputs), labels)
            (loss + (extra_loss(module) if extra_loss else 0)).backward()
            optimizer.step()
        return module


def vector(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def with_vector(module, values):
    module = copy.deepcopy(module)
    nn.utils.vector_to_parameters(values.clone(), module.parameters())
    return module


def average(modules, weights=None):
    """The weighted mean of parameters and buffers, as a new module."""
    shares = np.array(weights or [1] * len(modules)) / sum(weights or [1] * len(modules))
    mean = copy.deepcopy(modules[0])
    for name, tensor in mean.state_dict().items():
        parts = zip(shares, modules, strict=True)
        total = sum(share * module.state_dict()[name].double() for share, module in parts)
        tensor.copy_(total if tensor.is_floating_point() else total.round())
    return mean


def distance(first, second):
    """The largest difference over the entries of `first`. Each is a module or `Weights`."""
    mine, theirs = first.state_dict(), second.state_dict()
    return max((tensor - theirs[name]).abs().max().item() for name, tensor in mine.items())


def assert_same(first, second):
    assert distance(first, second) < 1e-9


def assert_differ(first, second):
    assert distance(first, second) > 1e-5
