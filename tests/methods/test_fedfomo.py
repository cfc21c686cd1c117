import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import fedrt
from fedrt.algorithms.fedfomo import FedFomo
from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    average,
    make_data,
    mlp,
    normed,
    vector,
)

SIZES = (15, 19, 13, 23)


def validation_loss(run, model, client):
    inputs, labels = run.examples(client, "validation")
    return functional.cross_entropy(model.eval()(inputs), labels).item()


def visit(run, client, base, candidates, batches, order=2):
    """The new base, the new model and each candidate's ω."""
    omega = {}
    for j, model in candidates.items():
        drop = validation_loss(run, base, client) - validation_loss(run, model, client)
        length = torch.dist(vector(model), vector(base), order).item()
        omega[j] = drop / length if length else 0
    if max(omega.values()) > 0:
        base = average(list(candidates.values()), [max(value, 0) for value in omega.values()])
    return base, run.sgd(base, batches), omega


def reference(run, order=2, normalized=False):
    """With few clients, each downloads every model that was uploaded before the round."""
    bases, models, affinity = {}, {}, Counter()
    for round, cohort in enumerate(run.cohorts, 1):
        before = dict(models)
        for i in cohort:
            base, candidates = bases.get(i, run.start()), {i: run.start()} | before
            bases[i], models[i], omega = visit(
                run, i, base, candidates, run.batches(round, i), order
            )
            for j in omega.keys() - {i}:
                affinity[i, j] += omega[j] / (abs(sum(omega.values())) if normalized else 1)
    return bases, models, affinity


@pytest.mark.parametrize(
    ("model", "options", "variant"),
    [
        (mlp, {}, ()),
        (normed, {}, ()),
        (mlp, {"distance": "l1", "affinity": "normalized"}, (1, True)),
    ],
)
def test_matches_the_reference(model, options, variant):
    data, local = make_data(SIZES), {"batch_size": 6}
    run = Run("fedfomo", options, data=data, model=model, rounds=3, cohort=3, local=local)
    bases, models, affinity = reference(run, *variant)
    for client in models:
        assert_same(run.states[client]["base"], bases[client])
        assert_same(run.personal(client), models[client])
    found = {(i, j): value for i, row in run.state["affinity"].items() for j, value in row.items()}
    assert found == pytest.approx(dict(affinity))
    assert min(found.values()) < 0 < max(found.values())
    assert_differ(*list(models.values())[:2])


def test_a_client_that_was_never_sampled_makes_one_visit():
    run = Run("fedfomo", data=make_data(SIZES), cohort=1)
    _, models, _ = reference(run)
    for client in set(range(4)) - models.keys():
        batches = run.batches(2, client, phase="evaluate")
        assert_same(run.personal(client), visit(run, client, run.start(), models, batches)[1])
        assert not run.states[client]


def test_without_downloads_it_is_local_while_the_loss_falls():
    run = Run("fedfomo", {"downloads": 0}, data=make_data((60, 50)), rounds=3, local={"lr": 0.02})
    for client in range(2):
        models = [run.start()]
        for round in (1, 2, 3):
            models.append(run.sgd(models[-1], run.batches(round, client)))
        losses = [validation_loss(run, model, client) for model in models]
        assert all(later < earlier for earlier, later in itertools.pairwise(losses))
        assert_same(run.personal(client), models[-1])


def test_m_models_go_down_and_one_comes_up_with_m_numbers():
    run = Run("fedfomo", {"downloads": 2})
    model = 8 * run.initial.size
    sent = [(r["bytes"]["payload_down"], r["bytes"]["payload_up"]) for r in run.rounds]
    assert sent == [(0, 4 * model), (4 * 2 * model, 4 * (model + 2 * 8))]


@pytest.mark.parametrize(
    ("options", "round", "affinity", "shares"),
    [
        ({}, 1, {2: 1.0}, [0.1, 0.8, 0.1]),
        ({}, 4, {2: 1.0}, [0.05, 0.9, 0.05]),
        ({}, 8, {2: 1.0}, [0, 1, 0]),
        ({"epsilon": 0.6, "epsilon_decay": 0}, 8, {2: 1.0}, [0.2, 0.6, 0.2]),
        ({"epsilon": 0}, 1, {2: -1.0}, [0.5, 0, 0.5]),
    ],
)
def test_peers_go_by_affinity_with_exploration_and_random_ties(options, round, affinity, shares):
    random, state = np.random.default_rng(0), {"models": dict.fromkeys(range(4))}
    state["affinity"] = {0: affinity}
    fed = SimpleNamespace(state=state, round=round, random=lambda purpose: random)
    method = FedFomo(downloads=1, **options)
    counts = Counter(j for _ in range(2000) for j in method.peers(fed, 0))
    assert [counts[j] / 2000 for j in range(4)] == pytest.approx([0, *shares], abs=0.03)


def test_is_refused_without_validation_data():
    with pytest.raises(fedrt.InputError, match=r"partition\.validation"):
        Run("fedfomo", **{"partition.validation": 0})
