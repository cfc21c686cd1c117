import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.methods.harness import (
    CLASSES,
    FEATURES,
    Run,
    assert_differ,
    assert_same,
    average,
    mlp,
    normed,
    vector,
    with_vector,
)


def gradient(module, batch, loss=functional.cross_entropy):
    parts = torch.autograd.grad(loss(module(batch[0]), batch[1]), list(module.parameters()))
    return nn.utils.parameters_to_vector(parts)


def steps(run, round, client, count):
    """Each step's batches. An epoch with too few for one step uses them again."""
    batches = run.batches(round, client)
    in_epoch = len(batches) // 2
    for epoch in (batches[:in_epoch], batches[in_epoch:]):
        for step in range(max(in_epoch // count, 1)):
            yield [epoch[(step * count + index) % in_epoch] for index in range(count)]


def federate(run, train):
    model = run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        model = average([train(copy.deepcopy(model), round, client) for client in cohort])
    return model


def reference(run, alpha, delta=None, momentum=0):
    def train(module, round, client):
        velocity = 0
        for first, second, *third in steps(run, round, client, 3 if delta else 2):
            y = vector(module)
            velocity = momentum * velocity + gradient(copy.deepcopy(module), first)
            module = with_vector(module, y - alpha * velocity)
            h = velocity = momentum * velocity + gradient(module, second)
            if delta:
                ahead = gradient(with_vector(module, y + delta * h), *third)
                behind = gradient(with_vector(module, y - delta * h), *third)
                h = h - alpha * (ahead - behind) / (2 * delta)
            module = with_vector(module, y - 0.1 * h)
        return module

    return federate(run, train)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (mlp, {}, {}),
        (normed, {}, {}),
        (normed, {"variant": "hessian_free", "delta": 0.05}, {"delta": 0.05}),
        (mlp, {"variant": "shared_momentum"}, {"momentum": 0.5}),
    ],
)
def test_matches_the_reference(model, options, expected):
    run = Run("perfedavg", {"alpha": 0.3} | options, model=model, cohort=3)
    shared = reference(run, 0.3, **expected)
    assert_same(run.model, shared)
    step = gradient(copy.deepcopy(shared), run.batches(2, 1, phase="evaluate")[0])
    assert_same(run.personal(1), with_vector(shared, vector(shared) - 0.3 * step))
    assert_differ(run.personal(1), shared)


def test_without_an_inner_step_it_is_sgd_on_the_second_batches():
    run = Run("perfedavg", {"alpha": 0}, local={"momentum": 0})

    def train(module, round, client):
        return run.sgd(module, [second for _, second in steps(run, round, client, 2)])

    assert_same(run.model, federate(run, train))


def test_hessian_free_is_exact_for_a_quadratic_loss():
    def linear():
        return nn.Linear(FEATURES, CLASSES, bias=False).double()

    def squared(outputs, labels):
        return functional.mse_loss(outputs, functional.one_hot(labels, CLASSES).double())

    run = Run("perfedavg", {"alpha": 0.3, "variant": "hessian_free"}, model=linear, loss="mse")

    def train(module, round, client):
        for first, second, (inputs, _) in steps(run, round, client, 3):
            y = vector(module)
            adapted = with_vector(module, y - 0.3 * gradient(module, first, squared))
            h = gradient(adapted, second, squared)
            hessian = torch.block_diag(*[2 * inputs.T @ inputs / (CLASSES * len(inputs))] * CLASSES)
            module = with_vector(module, y - 0.1 * (h - 0.3 * hessian @ h))
        return module

    assert_same(run.model, federate(run, train))
