import pytest
import torch

from tests.methods.harness import Run, assert_same, average, half_square, mlp, normed, one_weight


@pytest.mark.parametrize("model", [mlp, normed])
@pytest.mark.parametrize("weights", ["samples", "uniform"])
def test_matches_the_reference(weights, model):
    run = Run("fedavg", {"weights": weights}, model=model, cohort=3, local={"batch_size": 5})
    expected = run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        trained = [run.sgd(expected, run.batches(round, client)) for client in cohort]
        expected = average(trained, [run.size(c) for c in cohort] if weights == "samples" else None)
    assert_same(run.model, expected)


def test_a_full_batch_round_is_a_gradient_step_on_the_pooled_data():
    run = Run("fedavg", local={"epochs": 1, "batch_size": 100})
    pooled = [torch.cat(parts) for parts in zip(*map(run.examples, range(4)), strict=True)]
    assert_same(run.model, run.sgd(run.sgd(run.start(), [pooled]), [pooled]))


def test_by_hand():
    """The clients go from 0 to 0.75 and to 3.75, and count 1 to 3."""
    local = {"lr": 0.5, "momentum": 0}
    run = Run("fedavg", rounds=1, local=local, **one_weight([1, 5], [1, 3], half_square))
    assert run.model.flat.item() == 3
