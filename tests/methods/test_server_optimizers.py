import math

import pytest
import torch

from fedrt import Mean
from fedrt.launcher.methods import choose
from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    normed,
    one_weight,
    slope,
    vector,
    with_vector,
)

DELTAS = [1, -1, 0.5, 0.1]
MEANS = [0.1, -0.01, 0.041, 0.0469]
# u and s after each delta, worked by hand from s = τ² = 1e-6. Yogi's s falls only at the last.
BY_HAND = {
    "fedadagrad": (DELTAS, [1.000001, 2.000001, 2.250001, 2.260001]),
    "fedadam": (MEANS, [0.01000099, 0.0199009801, 0.022201970299, 0.02207995059601]),
    "fedyogi": (MEANS, [0.010001, 0.020001, 0.022501, 0.022401]),
}


def after_scripted_deltas(name, rounds, **options):
    class Scripted(choose(name)):
        async def client(self, device, model):
            return {"update": Mean(model.zeros() + DELTAS[device.round - 1])}

    return Run(Scripted, options, rounds=rounds, **one_weight([0], [1], slope)).model.flat.item()


@pytest.mark.parametrize("rounds", [3, 4])
@pytest.mark.parametrize("name", BY_HAND)
def test_adaptive_steps_by_hand(name, rounds):
    steps = [0.1 * u / (math.sqrt(s) + 0.001) for u, s in zip(*BY_HAND[name], strict=True)]
    reached = after_scripted_deltas(name, rounds, server_lr=0.1)
    assert reached == pytest.approx(sum(steps[:rounds]), rel=1e-12)


def test_momentum_by_hand():
    """u is 1, −0.1 and 0.41."""
    assert after_scripted_deltas("fedavgm", 3, server_lr=2) == pytest.approx(2 * 1.31)
    assert after_scripted_deltas("fedavgm", 3, nesterov=True) == pytest.approx(0.5 + 0.9 * 1.31)


@pytest.mark.parametrize(
    ("name", "options", "optimizer"),
    [
        ("fedavgm", {}, lambda p: torch.optim.SGD(p, 1, 0.9)),
        ("fedavgm", {"nesterov": True}, lambda p: torch.optim.SGD(p, 1, 0.9, nesterov=True)),
        (
            "fedadagrad",
            {"server_lr": 0.05, "tau": 0.1},
            lambda p: torch.optim.Adagrad(p, 0.05, initial_accumulator_value=0.1**2, eps=0.1),
        ),
    ],
)
def test_matches_pytorchs_optimizer_and_averages_buffers(name, options, optimizer):
    run = Run(name, options, model=normed, rounds=3)
    model = run.start()
    weights = vector(model)
    optimizer = optimizer([weights])
    for round in (1, 2, 3):
        mean = run.fedavg(model, round)
        weights.grad = weights - vector(mean)
        optimizer.step()
        model = with_vector(mean, weights)
    assert_same(run.model.where(lambda entry: entry.dtype.is_floating_point), model)


def test_adam_without_memory_takes_a_normalised_step():
    run = Run("fedadam", {"beta1": 0, "beta2": 0, "server_lr": 0.05})
    model = run.start()
    for round in (1, 2):
        delta = vector(run.fedavg(model, round)) - vector(model)
        model = with_vector(model, vector(model) + 0.05 * delta / (delta.abs() + 0.001))
    assert_same(run.model, model)


def test_only_fedavgm_without_momentum_is_fedavg():
    fedavg = Run("fedavg").model
    assert_same(Run("fedavgm", {"beta": 0}).model, fedavg)
    for name in ("fedavgm", *BY_HAND):
        assert_differ(Run(name).model, fedavg)
