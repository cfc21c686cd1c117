import copy

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional

from tests.methods.harness import Run, assert_differ, assert_same, average, mlp, normed
from tests.methods.test_fedper import NEWCOMER, reference


def visit(run, model, mine, alpha, batches, adaptive):
    """Autograd finds the steps of v and α from the loss of the mixture."""
    y, v = copy.deepcopy(model), copy.deepcopy(mine)
    alpha = torch.tensor(alpha, dtype=torch.float64, requires_grad=adaptive)
    optimizers = [run.optimizer(own.parameters()) for own in (y, v)]
    optimizers.append(torch.optim.SGD([alpha], 0.1))
    for inputs, labels in batches:
        pairs = zip(v.named_parameters(), y.parameters(), strict=True)
        x = {name: alpha * own + (1 - alpha) * other.detach() for (name, own), other in pairs}
        for logits in (y(inputs), functional_call(v, x, inputs)):
            functional.cross_entropy(logits, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        alpha.data.clamp_(0, 1)
    return y, v, alpha.item()


def overwriting_visit(run, model, mine, alpha, batches, adaptive):
    """One network and one optimizer take each model in turn."""
    network, models = copy.deepcopy(model), [model, mine]
    optimizer = run.optimizer(network.parameters())
    for inputs, labels in batches:
        for index, own in enumerate(models):
            network.load_state_dict(own.state_dict())
            optimizer.zero_grad()
            functional.cross_entropy(network(inputs), labels).backward()
            optimizer.step()
            models[index] = copy.deepcopy(network)
        models[1] = average(models, [1 - alpha, alpha])
    return *models, alpha


@pytest.mark.parametrize(
    ("model", "options", "visit"),
    [
        (mlp, {"adaptive": False}, visit),
        (normed, {}, visit),
        (mlp, {"variant": "overwrite", "shared_momentum": True}, overwriting_visit),
    ],
)
def test_matches_the_reference_for_members_and_newcomers(model, options, visit):
    run = Run("apfl", options, model=model, cohort=2, rounds=3, **NEWCOMER)
    adaptive, shared, own = options.get("adaptive", True), run.start(), {}
    for round, cohort in enumerate(run.cohorts, 1):
        trained = []
        for client in cohort:
            state = own.get(client, (run.start(), 0.75))
            y, *own[client] = visit(run, shared, *state, run.batches(round, client), adaptive)
            trained.append(y)
        shared = average(trained)
    assert_same(run.model, shared)
    own[3] = visit(run, shared, shared, 0.75, run.batches(3, 3, phase="evaluate"), adaptive)[1:]
    for client, (mine, alpha) in own.items():
        assert_same(run.personal(client), average([mine, shared], [alpha, 1 - alpha]))
    assert_differ(run.personal(0), shared)


@pytest.mark.parametrize("alpha", [0, 1])
def test_the_ends_of_alpha_are_fedavg_and_local(alpha):
    run = Run("apfl", {"alpha": alpha, "adaptive": False}, model=normed)
    fedavg = reference(run, lambda shared, own: shared, by_size=False)[0]
    local = reference(run, lambda shared, own: own)[1][0]
    assert_same(run.model, fedavg)
    assert_same(run.personal(0), local if alpha else fedavg)


def test_alpha_stops_at_its_bounds_and_unsampled_clients_get_the_global_model():
    run = Run("apfl", {"alpha": 1}, cohort=1, rounds=3, local={"lr": 1})
    alphas = [state["alpha"] for state in run.states.values() if state]
    assert max(alphas) == 1
    assert_same(run.personal(min({0, 1, 2, 3}.difference(*run.cohorts))), run.model)
