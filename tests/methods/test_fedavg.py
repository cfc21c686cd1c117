import pytest

from tests.methods.harness import Run, assert_same, average, mlp, normed


@pytest.mark.parametrize("model", [mlp, normed])
@pytest.mark.parametrize("weights", ["samples", "uniform"])
def test_matches_the_reference(weights, model):
    run = Run("fedavg", {"weights": weights}, model=model, cohort=3, local={"batch_size": 5})
    expected = run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        trained = [run.sgd(expected, run.batches(round, client)) for client in cohort]
        expected = average(trained, [run.size(c) for c in cohort] if weights == "samples" else None)
    assert_same(run.model, expected)
