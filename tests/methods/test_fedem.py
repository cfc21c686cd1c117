import copy

import pytest
import torch
from torch.nn import functional

from tests.methods.harness import Run, assert_same, average, mlp, normed
from tests.methods.test_fedper import NEWCOMER, reference


@torch.no_grad()
def posterior(models, prior, inputs, labels):
    """Bayes' rule, with a row for each example."""
    chances = [model.eval()(inputs).softmax(1)[range(len(labels)), labels] for model in models]
    joint = torch.stack(chances, dim=1) * prior
    return joint / joint.sum(1, keepdim=True)


def train(run, model, weights, round, client):
    model, (inputs, labels) = copy.deepcopy(model).train(), run.examples(client)
    optimizer = run.optimizer(model.parameters())
    for at in run.order(round, client):
        optimizer.zero_grad()
        losses = functional.cross_entropy(model(inputs[at]), labels[at], reduction="none")
        (weights[at] * losses).mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("model", [mlp, normed])
def test_matches_the_reference_for_members_and_newcomers(model):
    run = Run("fedem", model=model, cohort=2, **NEWCOMER)
    drawn = [run.engine.new_model("", "server", f"component {k}") for k in (1, 2)]
    models, shares = [run.start(), *map(run.start, drawn)], {}
    for round, cohort in enumerate(run.cohorts, 1):
        q = {c: posterior(models, shares.get(c, 1 / 3), *run.examples(c)) for c in cohort}
        shares |= {client: own.mean(0) for client, own in q.items()}
        sizes = [run.size(client) for client in cohort]
        models = [
            average([train(run, start, q[c][:, k], round, c) for c in cohort], sizes)
            for k, start in enumerate(models)
        ]
    for client in range(4):
        mixture = run.personal(client)
        expected = shares.get(client, posterior(models, 1 / 3, *run.examples(client)).mean(0))
        assert mixture.shares.tolist() == pytest.approx(expected.tolist())
        assert mixture.shares.sum().item() == pytest.approx(1)
        for member, component in zip(mixture.members, models, strict=True):
            assert_same(member, component)
    sizes = run.rounds[-1]["bytes"]
    assert sizes["payload_down"] == sizes["payload_up"] == 2 * 3 * 8 * run.initial.size


def test_one_component_is_fedavg():
    run = Run("fedem", {"components": 1}, cohort=3)
    assert_same(run.state["components"][0], reference(run, lambda shared, own: shared)[0])
