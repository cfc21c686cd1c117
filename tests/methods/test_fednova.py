import pytest
import torch

from fedrt import InputError
from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    average,
    make_data,
    normed,
    one_weight,
    slope,
)


def total_weight(steps, momentum):
    """What a unit gradient adds up to, by running the momentum recursion."""
    velocity = total = 0
    for _ in range(steps):
        velocity = momentum * velocity + 1
        total += velocity
    return total


@pytest.mark.parametrize("buffers", ["mean", "as_parameters"])
def test_matches_the_reference(buffers):
    run = Run("fednova", {"buffers": buffers}, model=normed, cohort=3)
    model = run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        trained = [run.sgd(model, run.batches(round, client)) for client in cohort]
        sizes = [run.size(client) for client in cohort]
        shares = torch.tensor(sizes).double() / sum(sizes)
        reach = torch.tensor([total_weight(len(run.batches(round, c)), 0.5) for c in cohort])
        before, model = model.state_dict(), average(trained, sizes)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (buffers == "as_parameters" or "running" not in name):
                updates = torch.stack(
                    [own.state_dict()[name] - before[name] for own in trained], -1
                )
                tensor.copy_(before[name] + (shares * reach).sum() * updates @ (shares / reach))
    assert_same(run.model.where(lambda entry: entry.dtype.is_floating_point), model)


@pytest.mark.parametrize(("momentum", "tau"), [(0, 2.5), (0.5, 3.4375)])
def test_more_steps_give_a_client_no_more_say(momentum, tau):
    """Clients of 1 and 3 steps, whose weights are 1 and 4.25 under momentum, count 1 to 3."""
    local = {"epochs": 1, "batch_size": 1, "momentum": momentum}
    run = Run("fednova", local=local, **one_weight([8, 4], [1, 3], slope))
    assert run.model.flat.item() == pytest.approx(2 * -0.1 * tau * (8 / 4 + 4 * 3 / 4))


def test_the_proximal_term_has_its_own_normaliser():
    """Three steps reach 1 + 0.5 + 0.25 times as far as one, but τ still counts them as three."""
    local = {"epochs": 1, "batch_size": 1, "momentum": 0}
    run = Run("fednova", {"mu": 5}, local=local, **one_weight([8, 4], [1, 3], slope))
    assert run.model.flat.item() == pytest.approx(2 * -0.1 * 2.5 * 5)


def test_is_fedavg_only_with_equal_steps():
    data = make_data([9, 10, 11, 12])
    assert_same(Run("fednova", data=data).model, Run("fedavg", data=data).model)
    assert_differ(Run("fednova").model, Run("fedavg").model)


@pytest.mark.parametrize("local", [{"epochs": 0}, {"lr": 0}])
def test_no_training_leaves_the_model(local):
    run = Run("fednova", local=local)
    assert_same(run.model, run.initial)


def test_refuses_a_proximal_term_with_momentum():
    with pytest.raises(InputError, match=r"local\.momentum=0"):
        Run("fednova", {"mu": 1})
