"""What the contenders share: one workload's settings, and the line that ends a round.

The rivals take their model, partition and settings from fedrt's own loader, so all train alike.
They hold the inputs as normalised float32 tensors on the device, which is fastest for them.
"""

import functools
import json
import os
import time

import torch
from torch.nn import functional

from fedrt.base.streams import seeded
from fedrt.launcher.prepare import load_job

SETTINGS = json.loads(os.environ["WORKLOAD"])
DEVICE = torch.device(SETTINGS["device"])
TEST_BATCH = 250
torch.manual_seed(0)


def announce(accuracy):
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    print("ROUND", time.time(), accuracy, flush=True)


@functools.cache
def job():
    return load_job([SETTINGS])


@functools.cache
def examples(split):
    dataset = job().dataset
    stored = getattr(dataset, split)
    inputs = torch.tensor(stored.inputs, device=DEVICE).float()
    scale, shift = (inputs.new_tensor(v).view(-1, 1, 1) for v in (dataset.scale, dataset.shift))
    return inputs.mul_(scale).add_(shift), torch.tensor(stored.labels, device=DEVICE)


def shuffled_rows(client):
    rows = torch.tensor(job().partition.rows(client, "train"), device=DEVICE)
    return rows[torch.randperm(len(rows))]


def new_model():
    """With the weights that fedrt starts from."""
    with seeded(job().config.seed, "model", ""):
        return job().config.model.build(job().dataset).to(DEVICE)


def new_optimizer(parameters, lr):
    local = job().config.local
    return torch.optim.SGD(parameters, lr, local.momentum, weight_decay=local.weight_decay)


def train(model, client):
    """Returns the client's number of examples."""
    local, (inputs, labels) = job().config.local, examples("train")
    optimizer = new_optimizer(model.train().parameters(), local.lr)
    for _ in range(local.epochs):
        for rows in shuffled_rows(client).split(local.batch_size):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            if local.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), local.clip)
            optimizer.step()
    return job().partition.size(client)


@torch.no_grad()
def accuracy(model, share=0, shares=1):
    """What one share of the test set adds to the accuracy, in percent."""
    inputs, labels = examples("test")
    batches = (own.chunk(shares)[share].split(TEST_BATCH) for own in (inputs, labels))
    model.eval()
    hits = sum((model(x).argmax(1) == y).sum() for x, y in zip(*batches, strict=True))
    model.train()
    return 100 * hits / len(labels)
