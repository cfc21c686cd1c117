import math

import pytest
import torch
from torch.nn import functional

from fedrt import InputError
from fedrt.base.streams import stream
from fedrt.runtime.server import UNLABELLED
from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    average,
    distance,
    half_square,
    make_data,
    normed,
    one_weight,
)

POOL = {"partition.unlabelled": 10, "data": make_data([16, 11, 14, 22])}


@pytest.mark.parametrize(("schedule", "weights"), [("cosine", "samples"), ("constant", "uniform")])
def test_matches_the_reference(schedule, weights):
    options = {"temperature": 3, "distil_epochs": 3, "distil_batch_size": 6, "distil_lr": 0.02}
    options |= {"distil_schedule": schedule, "weights": weights}
    local = {"weight_decay": 0.01, "batch_size": 50}
    run = Run("feddf", options, model=normed, local=local, **POOL)
    pool, model = torch.tensor(run.data.train.inputs[run.job.partition.unlabelled]), run.start()
    for round, cohort in enumerate(run.cohorts, 1):
        teachers = [run.sgd(model, run.batches(round, client)).eval() for client in cohort]
        targets = (sum(own(pool.double()) for own in teachers).detach() / 4 / 3).softmax(1)
        model = average(teachers, list(map(run.size, cohort)) if weights == "samples" else None)
        optimizer = torch.optim.Adam(model.train().parameters(), 0.02)
        for epoch in range(3):
            if schedule == "cosine":
                optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * epoch / 3))
            order = stream(0, round, UNLABELLED, "train", "batches", "", epoch).permutation(10)
            for at in torch.tensor(order).split(6):
                optimizer.zero_grad()
                student = (model(pool[at].double()) / 3).log_softmax(1)
                (9 * functional.kl_div(student, targets[at], reduction="batchmean")).backward()
                optimizer.step()
    # Adam magnifies the rounding in a bias that BatchNorm cancels.
    assert distance(run.model.where(lambda entry: entry.dtype.is_floating_point), model) < 1e-7


def test_is_fedavg_only_without_distillation_or_with_one_teacher():
    fedavg = Run("fedavg", **POOL).model
    assert_differ(Run("feddf", **POOL).model, fedavg)
    assert_same(Run("feddf", {"distil_epochs": 0}, **POOL).model, fedavg)
    # The loss starts at 0, so the first step is nothing but rounding.
    alone = Run("feddf", {"distil_epochs": 1}, cohort=1, **POOL)
    assert distance(alone.model, Run("fedavg", cohort=1, **POOL).model) < 1e-8


def test_a_regression_model_moves_toward_its_teachers():
    """The teachers are 0.75 and 3.75. Their weighted mean lies above 2.25, so Adam steps down."""
    settings = one_weight([1, 5], [3, 9], half_square) | {"partition.unlabelled": 1}
    local = {"lr": 0.5, "momentum": 0, "batch_size": 9}
    run = Run("feddf", {"distil_epochs": 1, "distil_lr": 0.1}, rounds=1, local=local, **settings)
    mean = (0.75 * run.size(0) + 3.75 * run.size(1)) / 11
    assert run.model.flat.item() == pytest.approx(mean - 0.1)


def test_refuses_a_run_without_a_pool():
    with pytest.raises(InputError, match=r"partition\.unlabelled"):
        Run("feddf", **{"partition.unlabelled": 0})
