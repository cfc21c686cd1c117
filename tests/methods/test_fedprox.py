import pytest

from tests.methods.harness import Run, assert_differ, assert_same, half_square, one_weight


def proximal(anchor, mu):
    def term(module):
        pairs = zip(module.parameters(), anchor.parameters(), strict=True)
        return mu / 2 * sum((own - fixed.detach()).square().sum() for own, fixed in pairs)

    return term


@pytest.mark.parametrize(
    ("algorithm", "options", "expected"), [("fedprox", {"mu": 1}, 0.5), ("fedavg", {}, 0.75)]
)
def test_two_steps_by_hand(algorithm, options, expected):
    """On (w − 1)² / 2 the first step reaches 0.5, where μ = 1 cancels the gradient."""
    problem = one_weight([1], [1], half_square)
    run = Run(algorithm, options, rounds=1, local={"lr": 0.5, "momentum": 0}, **problem)
    assert run.model.flat.item() == expected


def test_matches_the_reference():
    run = Run("fedprox", {"mu": 0.7}, cohort=3)
    expected = run.start()
    for round in (1, 2):
        expected = run.fedavg(expected, round, proximal(expected, 0.7))
    assert_same(run.model, expected)


def test_is_fedavg_only_without_the_term_or_with_one_step():
    fedavg, once = Run("fedavg").model, {"steps": 1}
    assert_differ(Run("fedprox").model, fedavg)
    assert_same(Run("fedprox", {"mu": 0}).model, fedavg)
    assert_same(Run("fedprox", {"mu": 5}, local=once).model, Run("fedavg", local=once).model)


@pytest.mark.parametrize(("ft_update", "mu"), [("plain", 0), ("method", 0.7)])
def test_fine_tuning_keeps_the_term_when_asked(ft_update, mu):
    run = Run("fedprox", {"mu": 0.7, "ft_update": ft_update}, finetune={"epochs": 1})
    final, batches = run.start(run.model), run.batches(2, 0, 1, phase="finetune")
    assert_same(run.personal(0), run.sgd(final, batches, proximal(final, mu)))
