import copy

import pytest
import torch
from torch.nn import functional

import fedrt
from tests.methods.harness import Run, assert_differ, assert_same, average, mlp, normed

ARCHITECTURES = {"": mlp} | {f"tests.methods.harness:{f.__name__}": f for f in (normed, mlp)}
NAMED = list(ARCHITECTURES)[1:]
HALVES = (0.5, 0.5), (0.5, 0.5)


def plain(weights):
    module = ARCHITECTURES[weights.architecture]()
    module.load_state_dict(weights.state_dict())
    return module


def mutual(run, modules, batches, blends):
    """Trained copies of two modules. A blend is the weights of cross-entropy and of KL."""
    modules = [copy.deepcopy(module).train() for module in modules]
    optimizers = [run.optimizer(module.parameters()) for module in modules]
    for inputs, labels in batches:
        logits = [module(inputs) for module in modules]
        for own, other in (0, 1), (1, 0):
            guess, target = logits[own].softmax(1), logits[other].softmax(1).detach()
            divergence = (target * (target / guess).log()).sum(1).mean()
            loss = functional.cross_entropy(logits[own], labels)
            optimizers[own].zero_grad()
            (blends[own][0] * loss + blends[own][1] * divergence).backward()
            if run.local.clip:
                torch.nn.utils.clip_grad_norm_(modules[own].parameters(), run.local.clip)
            optimizers[own].step()
    return modules


def reference(run, blends, start):
    model, personal = run.start(), {}
    for round, cohort in enumerate(run.cohorts, 1):
        copies = []
        for c in cohort:
            pair = personal.get(c) or start(c), model
            personal[c], trained = mutual(run, pair, run.batches(round, c), blends)
            copies.append(trained)
        model = average(copies)
    return model, personal


@pytest.mark.parametrize(
    ("model", "options", "blends", "clip"),
    [
        (mlp, {}, HALVES, None),
        (normed, {"alpha": 0.7, "beta": 0.2}, ((0.7, 0.3), (0.2, 0.8)), 0.3),
        (mlp, {"alpha": 1, "beta": 1, "personal_kl": 2, "global_kl": 3}, ((1, 2), (1, 3)), None),
    ],
)
def test_matches_the_reference(model, options, blends, clip):
    local = {"batch_size": 5, "clip": clip}
    run = Run("fml", options, model=model, rounds=3, cohort=3, local=local)
    expected, personal = reference(run, blends, lambda client: run.start())
    assert_same(run.model, expected)
    for client in personal:
        assert_same(run.personal(client), personal[client])
        assert_differ(personal[client], expected)


def test_personal_architectures_may_differ():
    run = Run("fml", {"architectures": NAMED}, local={"batch_size": 5})
    expected, personal = reference(
        run, HALVES, lambda c: plain(run.engine.new_model(NAMED[c % 2], "client", c))
    )
    assert_same(run.model, expected)
    assert [len(run.personal(client)) for client in range(4)] == [4, 3, 4, 3]
    for client in range(4):
        assert_same(run.states[client]["personal"], personal[client])
    assert run.rounds[0]["bytes"]["payload_up"] == 4 * 8 * run.initial.size


def test_beta_of_one_makes_the_global_model_fedavgs():
    fedavg = Run("fedavg", {"weights": "uniform"})
    assert_same(Run("fml", {"beta": 1}).model, fedavg.model)
    assert_differ(Run("fml").model, fedavg.model)


def test_alpha_of_one_makes_the_personal_model_local():
    run = Run("fml", {"alpha": 1})
    expected = run.sgd(run.sgd(run.start(), run.batches(1, 0)), run.batches(2, 0))
    assert_same(run.personal(0), expected)


@pytest.mark.parametrize("final_update", [False, True])
def test_evaluation_of_members_absentees_and_newcomers(final_update):
    late = {"eval.newcomers": 0.25, "eval.newcomer_epochs": 0}
    run = Run("fml", {"final_update": final_update}, cohort=1, **late)
    model, personal = reference(run, HALVES, lambda client: run.start())
    for client in range(4):
        expected = personal.get(client, model)
        if final_update or client == 3:
            pair = personal.get(client, run.start()), model
            expected = mutual(run, pair, run.batches(2, client, phase="evaluate"), HALVES)[0]
        assert_same(run.personal(client), expected)


@pytest.mark.parametrize("method", ["fml", "fedme"])
def test_a_wrong_architecture_is_refused(method):
    with pytest.raises(fedrt.InputError, match="lenet6"):
        Run(method, {"architectures": ["lenet6"]})
