import copy

import pytest
import torch
from torch.nn import functional

from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    make_data,
    normed,
    one_weight,
    slope,
)

FEDZOO = {
    "c_divisor": "sampled",
    "term": "outside",
    "weights": "samples",
    "buffers": "as_parameters",
}


def floats(module):
    return {name: t for name, t in module.state_dict().items() if t.is_floating_point()}


def corrected_sgd(run, start, batches, correction, outside):
    """The trained module, and how far a unit gradient would have moved it."""
    module = copy.deepcopy(start)
    optimizer, velocity, reach = run.optimizer(module.parameters()), 0, 0
    for inputs, labels in batches:
        optimizer.zero_grad()
        functional.cross_entropy(module(inputs), labels).backward()
        for name, parameter in [] if outside else module.named_parameters():
            parameter.grad += correction[name]
        optimizer.step()
        for name in correction if outside else []:
            floats(module)[name] -= run.local.lr * correction[name]
        velocity = 1 if outside else run.local.momentum * velocity + 1
        reach += run.local.lr * velocity
    return module, reach


@pytest.mark.parametrize("options", [{}, {"server_lr": 0.6}, FEDZOO])
def test_matches_the_reference(options):
    run = Run("scaffold", options, model=normed, cohort=2, rounds=3, local={"lr": 0.03})
    model, fedzoo = run.start(), options is FEDZOO
    corrected = floats(model) if fedzoo else dict(model.named_parameters())
    control = {name: torch.zeros_like(tensor) for name, tensor in corrected.items()}
    controls = [dict(control) for _ in range(4)]
    for round, cohort in enumerate(run.cohorts, 1):
        start, sent = copy.deepcopy(model), dict(control)
        for client in cohort:
            mine, batches = controls[client], run.batches(round, client)
            correction = {name: sent[name] - mine[name] for name in sent}
            trained, reach = corrected_sgd(run, start, batches, correction, outside=fedzoo)
            share = run.size(client) / sum(map(run.size, cohort)) if fedzoo else 1 / 2
            for name, tensor in floats(model).items():
                update = floats(trained)[name] - floats(start)[name]
                tensor += share * update * (options.get("server_lr", 1) if name in sent else 1)
                if name in sent:
                    drift = -sent[name] - update / reach
                    mine[name] = mine[name] + drift
                    control[name] = control[name] + drift / (2 if fedzoo else 4)
    assert_same(run.model.where(lambda entry: entry.dtype.is_floating_point), model)
    for name, tensor in control.items():
        torch.testing.assert_close(run.state["control"][name], tensor)


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize(("momentum", "term"), [(0, "inside"), (0.9, "inside"), (0, "outside")])
def test_a_control_equals_a_constant_gradient(momentum, term, rounds):
    """For a client of 2 batches and one of 5, over 3 epochs."""
    local = {"epochs": 3, "batch_size": 2, "momentum": momentum}
    problem = one_weight([3, -2], [4, 10], slope)
    run = Run("scaffold", {"term": term}, rounds=rounds, local=local, **problem)
    assert [run.states[c]["control"].flat.item() for c in (0, 1)] == pytest.approx([3, -2])


def test_under_adam_a_control_is_the_mean_step():
    """Adam turns a constant gradient into steps of its sign."""
    run = Run("scaffold", local={"optimizer": "adam"}, **one_weight([3, -2, 5], [4, 10, 6], slope))
    assert [run.states[c]["control"].flat.item() for c in range(3)] == pytest.approx([1, -1, 1])


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_server_control_is_the_mean_over_all_clients(rounds):
    run = Run("scaffold", cohort=2, rounds=rounds)
    total = sum(state["control"] for state in run.states.values() if state)
    assert_same(run.state["control"], total / 4)


def test_only_the_first_round_equals_fedavg():
    equal = {"data": make_data([8] * 4)}
    assert_same(Run("scaffold", rounds=1, **equal).model, Run("fedavg", rounds=1, **equal).model)
    assert_differ(Run("scaffold", **equal).model, Run("fedavg", **equal).model)
