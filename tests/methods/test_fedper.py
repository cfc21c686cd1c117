"""The reference here serves FedRep and LG-FedAvg too."""

import copy

import pytest
from torch import nn
from torch.nn import functional

from fedrt import InputError
from fedrt.algorithms.fedper import FedPer
from tests.methods.harness import Run, assert_differ, assert_same, average, mlp, normed

NEWCOMER = {"eval.newcomers": 0.25, "eval.newcomer_epochs": 0}


def join(body, head):
    return copy.deepcopy(nn.Sequential(*body[:-1], head[-1]))


def train_part(run, module, part, batches):
    """Trains `module[part]`. The rest keeps its weights and statistics."""
    trained, result = copy.deepcopy(module).train(), copy.deepcopy(module)
    optimizer = run.optimizer(trained[part].parameters())
    for inputs, labels in batches:
        optimizer.zero_grad()
        functional.cross_entropy(trained(inputs), labels).backward()
        optimizer.step()
    result[part].load_state_dict(trained[part].state_dict())
    return result


def reference(run, combine=join, train=None, by_size=True, warmup=0):
    """The final shared model, and each client's last trained one."""
    train = train or (lambda module, round, client: run.sgd(module, run.batches(round, client)))
    shared = start = run.start()
    own = {}
    for round, cohort in enumerate(run.cohorts, 1):
        trained = {c: train(combine(shared, own.get(c, start)), round, c) for c in cohort}
        shared = average(list(trained.values()), [run.size(c) for c in cohort] if by_size else None)
        if round <= warmup:
            start = shared
        else:
            own |= trained
    return shared, {client: own.get(client, start) for client in range(4)}


@pytest.mark.parametrize("model", [mlp, normed])
def test_matches_the_reference(model):
    run = Run("fedper", model=model, cohort=3, rounds=3)
    body, own = reference(run)
    assert_same(run.model.body, body)
    for client in own:
        assert_same(run.personal(client), join(body, own[client]))
    assert_differ(run.personal(0), run.personal(1))
    assert run.summary["global_accuracy"] is None


def test_only_the_body_travels():
    sizes = Run("fedper", cohort=1).rounds[-1]["bytes"]
    assert sizes["payload_down"] == sizes["payload_up"] == 8 * (4 * 5 + 5)


def test_unsampled_clients_keep_the_first_head_and_newcomers_fit_one():
    run = Run("fedper", cohort=1, **NEWCOMER)
    fresh = join(reference(run)[0], run.start())
    unsampled = min({0, 1, 2}.difference(*run.cohorts))
    assert_same(run.personal(unsampled), fresh)
    batches = run.batches(2, 3, phase="evaluate")
    assert_same(run.personal(3), train_part(run, fresh, slice(-1, None), batches))


def test_newcomers_may_start_from_the_last_cohorts_mean_head():
    run = Run("fedper", {"newcomer_start": "mean_personal"}, cohort=2, **NEWCOMER)
    assert_same(run.personal(3), reference(run)[0])


class Unchecked(FedPer):
    def check(self, model):
        pass


def test_is_fedavg_without_a_head():
    run = Run(Unchecked, **{"model.head": 0})
    assert_same(run.personal(0), reference(run, lambda shared, own: shared)[0])


def test_is_local_without_a_body():
    run = Run(Unchecked, **{"model.head": 2})
    assert_same(run.personal(0), reference(run, lambda shared, own: own)[1][0])


@pytest.mark.parametrize("method", ["fedper", "fedrep", "lgfedavg"])
@pytest.mark.parametrize(("head", "reason"), [(0, "empty"), (2, "the whole model")])
def test_refuses_a_model_that_does_not_split(method, head, reason):
    with pytest.raises(InputError, match=f"the head is {reason}"):
        Run(method, **{"model.head": head})
