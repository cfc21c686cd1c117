import pytest

from tests.methods.harness import Run, assert_differ, assert_same, distance, mlp, normed
from tests.methods.test_fedper import NEWCOMER, join, reference, train_part

HEAD, BODY = slice(-1, None), slice(-1)


def two_phases(run, head_epochs, body_epochs):
    def train(module, round, client):
        module = train_part(run, module, HEAD, run.batches(round, client, head_epochs, "head"))
        return train_part(run, module, BODY, run.batches(round, client, body_epochs))

    return reference(run, train=train, by_size=False)


@pytest.mark.parametrize("model", [mlp, normed])
def test_matches_the_reference_for_members_and_newcomers(model):
    run = Run("fedrep", model=model, cohort=2, local={"weight_decay": 0.1}, **NEWCOMER)
    body, own = two_phases(run, 2, 1)
    assert_same(run.model.body, body)
    for client in own:
        batches = run.batches(2, client, 10, phase="evaluate")
        assert_same(run.personal(client), train_part(run, join(body, own[client]), HEAD, batches))


def test_the_benchmarks_schedule():
    options = {"head_epochs": 3, "body_epochs": 2, "final_epochs": 0, "finetune_part": "body"}
    run = Run("fedrep", options, **{"finetune.epochs": 1})
    body, own = two_phases(run, 3, 2)
    batches = run.batches(2, 0, 1, phase="finetune")
    assert_same(run.personal(0), train_part(run, join(body, own[0]), BODY, batches))


@pytest.mark.parametrize(("frozen", "moving"), [("body", "head"), ("head", "body")])
def test_a_frozen_part_stays_bit_for_bit(frozen, moving):
    options = {f"{frozen}_epochs": 0, "final_epochs": 0}
    run = Run("fedrep", options, model=normed, local={"weight_decay": 0.1})
    personal = run.personal(0)
    assert distance(getattr(run.initial, frozen), personal) == 0
    assert_differ(getattr(run.initial, moving), personal)
