import pytest
import torch

from fedrt import InputError
from fedrt.base.streams import stream
from fedrt.runtime.server import POOLED
from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    half_square,
    make_data,
    normed,
    one_weight,
)


def test_local_matches_the_reference_and_sends_nothing():
    run = Run("local", model=normed, data=make_data([12, 7, 10, 18, 6, 14]), cohort=2, rounds=3)
    expected = dict.fromkeys(range(6), run.start())
    for round, cohort in enumerate(run.cohorts, 1):
        for client in cohort:
            expected[client] = run.sgd(expected[client], run.batches(round, client))
    for client, module in expected.items():
        assert_same(run.personal(client), module)
    assert run.summary["bytes"]["payload_down"] == run.summary["bytes"]["payload_up"] == 0
    assert run.summary["global_accuracy"] is None


def test_local_can_keep_one_optimizer():
    run = Run("local", {"keep_optimizer": True})
    batches = run.batches(1, 0) + run.batches(2, 0, 4)[6:]
    assert_same(run.personal(0), run.sgd(run.start(), batches))


def test_local_is_fedavg_only_for_a_lone_client():
    alone = {"data": make_data([12])}
    assert_same(Run("local", **alone).personal(0), Run("fedavg", **alone).model)
    assert_differ(Run("local").personal(0), Run("fedavg").model)


def test_centralized_matches_the_reference_and_sends_nothing():
    run = Run("centralized", local={"epochs": 1})
    inputs, labels = (torch.cat(parts) for parts in zip(*map(run.examples, range(4)), strict=True))
    batches = []
    for epoch in (0, 1):
        order = stream(0, epoch + 1, POOLED, "train", "batches", "", epoch).permutation(47)
        batches += [(inputs[at], labels[at]) for at in torch.tensor(order).split(4)]
    assert_same(run.model, run.sgd(run.start(), batches))
    assert_same(run.personal(2), run.model)
    assert run.summary["bytes"]["payload_down"] == run.summary["bytes"]["payload_up"] == 0


def test_centralized_is_one_round_of_fedavg_on_a_single_client():
    whole = {"batch_size": 100}
    pooled = Run("centralized", rounds=3, local=whole).model
    single = Run("fedavg", partition="iid", clients=1, rounds=1, local=whole | {"epochs": 6})
    assert_same(pooled, single.model)
    assert_differ(pooled, Run("fedavg", rounds=3, local=whole).model)


def test_centralized_stops_when_validation_stalls_and_keeps_the_last_model():
    """At this rate w goes 3, −3, 9, −15, ..., so the first round stays the best."""
    settings = one_weight([1], [10], half_square) | {"partition.validation": 0.2}
    local = {"epochs": 1, "batch_size": 8, "lr": 3, "momentum": 0}
    run = Run("centralized", {"patience": 2}, rounds=6, local=local, **settings)
    assert (run.model.flat.item(), run.summary["rounds"]) == (9, 3)
    assert [record["validation_loss"] for record in run.rounds] == [2, 8, 32]


def test_patience_needs_validation_data():
    with pytest.raises(InputError, match=r"partition\.validation"):
        Run("centralized", {"patience": 2})
