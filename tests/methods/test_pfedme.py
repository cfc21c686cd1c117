import copy

import pytest
import torch
from torch import nn

from fedrt import InputError
from tests.methods.harness import (
    CLASSES,
    Run,
    assert_differ,
    assert_same,
    average,
    mlp,
    normed,
    vector,
    with_vector,
)
from tests.methods.test_perfedavg import gradient


def visit(model, batches, lam=15, inner_steps=5, personal_lr=0.01, mu=0.001, **_):
    theta, y = copy.deepcopy(model), vector(model)
    for batch in batches:
        for _ in range(inner_steps):
            now = vector(theta)
            step = gradient(theta, batch) + lam * (now - y) + mu * now
            nn.utils.vector_to_parameters(now - (personal_lr or 0.1) * step, theta.parameters())
        y = y - 0.1 * lam * (y - vector(theta))
    return {"personal": theta, "local": with_vector(theta, y)}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (mlp, {}),
        (normed, {"lam": 4, "inner_steps": 2, "mu": 0.1, "beta": 2}),
        (mlp, {"lam": 4, "inner_steps": 2, "personal_lr": None, "eval_model": "local"}),
    ],
)
def test_matches_the_reference_for_sampled_and_other_clients(model, options):
    run = Run("pfedme", options, model=model, cohort=2, local={"weight_decay": 0.3})
    shared = run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        visits = {client: visit(shared, run.batches(round, client), **options) for client in cohort}
        mean = average([own["local"] for own in visits.values()])
        shared = with_vector(mean, vector(shared).lerp(vector(mean), options.get("beta", 1)))
    assert_same(run.model, shared)
    for client in range(4):
        batches = run.batches(2, client, phase="evaluate")
        expected = visits.get(client) or visit(shared, batches, **options)
        assert_same(run.personal(client), expected[options.get("eval_model", "personal")])
    assert_differ(run.personal(0), shared)


def test_one_inner_step_on_one_batch_is_a_scaled_gradient_step():
    one_batch = {"epochs": 1, "batch_size": 100}
    run = Run("pfedme", {"inner_steps": 1, "mu": 0}, rounds=1, cohort=1, local=one_batch)
    step = 0.1 * 15 * 0.01 * gradient(run.start(), run.examples(*run.cohorts[0]))
    assert_same(run.model, with_vector(run.start(), vector(run.start()) - step))


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = nn.Parameter(torch.zeros(CLASSES, dtype=torch.float64))

    def forward(self, inputs):
        return inputs[:, :CLASSES] * 0 + self.place


def test_the_inner_loop_solves_the_proximal_problem():
    def loss(outputs, labels):
        return (outputs - 6).square().sum(1) / 2

    options = {"lam": 2, "inner_steps": 20, "personal_lr": 0.25, "mu": 0}
    run = Run("pfedme", options, model=Point, loss=loss, local={"steps": 1})
    # θ = (6 + 2y) / 3. Round 1 has θ = 2 and leaves y = 0.1 · 2 · 2.
    assert run.personal(0).place.tolist() == pytest.approx([(6 + 2 * 0.4) / 3] * CLASSES)


def test_refuses_inner_steps_that_must_diverge():
    with pytest.raises(InputError, match="below 2, and it is 3"):
        Run("pfedme", {"personal_lr": 0.2})
