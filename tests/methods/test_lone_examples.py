"""Clients with one example, and so without validation data."""

import math

import pytest

from fedrt import InputError
from tests.methods.harness import Run, make_data

HELD_OUT = {"partition.validation": 0.5, "eval.convergence": True}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fedavg", {}),
        ("centralized", {"patience": 1}),
        ("fedem", {}),
        ("fedfomo", {}),
        ("fedme", {}),
        ("subfedavg", {}),
    ],
)
def test_they_train_and_are_in_no_validation_figure(method, options):
    run = Run(method, options, data=make_data([1, 8, 1]), rounds=3, **HELD_OUT)
    first, second, third = run.result.clients
    assert [own["train_size"] for own in (first, second, third)] == [1, 4, 1]
    assert first["validation_loss"] is third["validation_accuracy"] is None
    assert run.summary["validation_accuracy"] == second["validation_accuracy"]
    assert all(math.isfinite(own["loss"]) for own in run.result.clients)


def test_fedfomo_weighs_their_peers_by_the_training_loss():
    run = Run("fedfomo", data=make_data([1, 8]), rounds=2)
    gain = run.state["affinity"][0][1]
    assert math.isfinite(gain)
    assert gain != 0


def test_one_client_with_validation_data_is_enough_and_none_is_refused():
    assert len(Run("fedfomo", data=make_data([1] * 30 + [2]), cohort=1).rounds) == 2
    with pytest.raises(InputError, match="two examples or more"):
        Run("fedfomo", data=make_data([1, 1]))
