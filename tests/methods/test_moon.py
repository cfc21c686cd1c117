import copy

import pytest
import torch
from torch.nn import functional

import fedrt
from tests.methods.harness import Run, assert_differ, assert_same, average, normed

PLAIN = {"model.projection": None}


def contrastive_sgd(run, start, previous, batches, mu, temperature):
    """The loss as the paper writes it: cross-entropy over the two similarities."""
    module = copy.deepcopy(start).train()
    frozen = [copy.deepcopy(own).eval()[:-1] for own in (start, previous)]
    optimizer = run.optimizer(module.parameters())
    for inputs, labels in batches:
        optimizer.zero_grad()
        z = module[:-1](inputs)
        cosines = [functional.cosine_similarity(z, own(inputs).detach()) for own in frozen]
        contrast = functional.cross_entropy(torch.stack(cosines, 1) / temperature, labels * 0)
        (functional.cross_entropy(module[-1](z), labels) + mu * contrast).backward()
        optimizer.step()
    return module


@pytest.mark.parametrize("first_visit", ["current", "initial"])
def test_matches_the_reference(first_visit):
    options = {"mu": 2, "temperature": 0.3, "first_visit": first_visit}
    run = Run("moon", options, model=normed, cohort=2, rounds=3, **PLAIN)
    visits = [client for cohort in run.cohorts for client in cohort]
    assert 2 < len(set(visits)) < len(visits), "some client must come late, and some twice"
    model, previous = run.start(), {}
    for round, cohort in enumerate(run.cohorts, 1):
        for client in cohort:
            last = previous.get(client, model if first_visit == "current" else run.start())
            previous[client] = contrastive_sgd(run, model, last, run.batches(round, client), 2, 0.3)
        model = average([previous[c] for c in cohort], [run.size(c) for c in cohort])
    assert_same(run.model.where(lambda entry: entry.dtype.is_floating_point), model)


def test_is_fedavg_only_without_the_loss_or_at_a_first_visit():
    fedavg = Run("fedavg").model
    assert_differ(Run("moon", **PLAIN).model, fedavg)
    assert_same(Run("moon", {"mu": 0}, **PLAIN).model, fedavg)
    assert_same(Run("moon", rounds=1, **PLAIN).model, Run("fedavg", rounds=1).model)


def test_adds_the_papers_projection_head(tmp_path):
    brief = {"rounds": 1, "cohort": 1, "local.steps": 1, "engine.threads": 1}
    result = fedrt.run(algorithm="moon", workers=0, quiet=True, out=tmp_path, **brief)
    widths = [m.out_features for m in result.model().modules() if isinstance(m, torch.nn.Linear)]
    assert widths == [200, 200, 200, 256, 10]
