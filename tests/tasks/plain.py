"""Three unequal sites, and FedAvg on them as a plain PyTorch loop."""

import copy

import torch
from torch import nn

SIZES = (11, 7, 4)
OWNERS = torch.repeat_interleave(torch.arange(len(SIZES)), torch.tensor(SIZES))
COUNT = len(OWNERS)
# One batch holds a client's every example, so their order cannot matter.
RECIPE = {"rounds": 2, "local": {"epochs": 2, "batch_size": 16, "lr": 0.3}}


def drawn(*shape, seed=0):
    return torch.randn(COUNT, *shape, generator=torch.Generator().manual_seed(seed))


def whole(below, *shape, seed=1):
    return torch.randint(below, (COUNT, *shape), generator=torch.Generator().manual_seed(seed))


def net(outputs, *after):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs), *after)


def sites(inputs, targets):
    """Settings under which the test set is the training set."""
    return {"data": ((inputs, targets, OWNERS), (inputs, targets, OWNERS))} | RECIPE


def fedavg(model, inputs, targets, loss):
    model = copy.deepcopy(model)
    for _ in range(RECIPE["rounds"]):
        total = 0
        for x, y in zip(inputs.split(SIZES), targets.split(SIZES), strict=True):
            own = copy.deepcopy(model)
            optimizer = torch.optim.SGD(own.parameters(), RECIPE["local"]["lr"])
            for _ in range(RECIPE["local"]["epochs"]):
                optimizer.zero_grad()
                loss(own(x), y).mean().backward()
                optimizer.step()
            total = total + len(x) / COUNT * flat(own)
        nn.utils.vector_to_parameters(total, model.parameters())
    return model


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def standard(inputs):
    """So that a table's own standardising changes nothing."""
    return (inputs - inputs.mean(0)) / inputs.std(0, correction=0)


def table(folder, inputs, labels):
    labels = labels.tolist() if torch.is_tensor(labels) else labels
    rows = zip(inputs.tolist(), labels, OWNERS.tolist(), strict=True)
    lines = ["a,b,c,d,label,client", *(",".join(map(str, [*x, y, c])) for x, y, c in rows)]
    path = folder / "sites.csv"
    path.write_text("\n".join(lines))
    return {"data": {"path": path, "test_path": path}} | RECIPE
