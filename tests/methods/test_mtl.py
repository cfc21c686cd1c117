import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

from tests.methods.harness import Run, assert_differ, assert_same, average, mlp, normed, vector


def reference(run, lam1, lam2=0, omega_every=None, ridge=None, starts=None):
    """Each client descends the whole objective, with the other models held as they were."""
    models = starts or [run.start()] * 4
    omega = torch.eye(4).double() - 1 / 4
    for round, cohort in enumerate(run.cohorts, 1):
        before = [vector(model) for model in models]
        for client in cohort:

            def penalty(module, client=client, before=before, omega=omega):
                live = nn.utils.parameters_to_vector(module.parameters())
                rows = torch.stack([*before[:client], live, *before[client + 1 :]])
                return lam1 * (omega * (rows @ rows.T)).sum() + lam2 * rows.square().sum()

            models[client] = run.sgd(models[client], run.batches(round, client), penalty)
        if omega_every and round % omega_every == 0:
            rows = np.stack([vector(model) for model in models])
            root = scipy.linalg.sqrtm(rows @ rows.T + ridge * np.eye(4))
            omega = torch.tensor(np.trace(root) * np.linalg.inv(root))
    return models


@pytest.mark.parametrize(
    ("model", "omega", "options"),
    [
        (normed, "fixed", {"lam1": 0.5, "lam2": 0.05}),
        (normed, "learned", {"lam1": 0.01, "lam2": 0.05, "omega_every": 1, "ridge": 0.01}),
        (mlp, "learned", {"lam1": 0.01, "omega_every": 2, "ridge": 0.1}),
    ],
)
def test_matches_the_reference(model, omega, options):
    run = Run("mtl", options | {"omega": omega}, model=model, cohort=3, rounds=3)
    models = reference(run, **options)
    assert_same(run.model, average(models))
    for client in set().union(*run.cohorts):
        assert_same(run.personal(client), models[client])
    assert_differ(run.personal(0), run.model)


def test_the_mean_counts_independent_starts_and_serves_unsampled_clients():
    run = Run("mtl", cohort=1, personal_init="independent")
    starts = [run.start(run.engine.new_model("", "client", client)) for client in range(4)]
    mean = average(reference(run, 0.1, starts=starts))
    assert_same(run.personal(min({0, 1, 2, 3}.difference(*run.cohorts))), mean)


@pytest.mark.parametrize("omega", ["fixed", "learned"])
def test_is_local_without_penalties(omega):
    run = Run("mtl", {"lam1": 0, "omega": omega})
    alone = run.sgd(run.sgd(run.start(), run.batches(1, 0)), run.batches(2, 0))
    assert_same(run.personal(0), alone)
    sizes = run.rounds[-1]["bytes"]
    assert (sizes["payload_down"], sizes["payload_up"]) == (4 * 8 * (43 + 1), 4 * 8 * 43)


def test_equal_models_do_not_pull_at_the_first_step():
    run = Run("mtl", {"lam1": 5}, rounds=1, local={"steps": 1})
    assert_same(run.personal(0), run.sgd(run.start(), run.batches(1, 0)[:1]))
