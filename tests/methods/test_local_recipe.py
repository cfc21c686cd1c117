"""Whole runs and methods under accumulation, Nesterov's momentum and the rest of the recipe."""

import numpy as np
import pytest
from torch import nn

import fedrt
from fedrt import InputError
from fedrt.data import Dataset, Examples
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import parse_words
from fedrt.plugin.local import Local
from tests.methods.harness import Run, assert_same, one_weight, slope
from tests.support import hashes

RECIPE = {"momentum": 0.5, "nesterov": True, "accumulate": 2, "drop_last": True, "warmup": 2}


@pytest.mark.parametrize("method", ["apfl", "fml", "pfedme"])
def test_a_step_of_its_own_accumulates_to_a_larger_batch(method):
    small, large = (
        Run(method, rounds=1, local={"nesterov": True, "batch_size": 6 // k, "accumulate": k})
        for k in (3, 1)
    )
    assert_same(small.model, large.model)
    assert_same(small.states[3]["personal"], large.states[3]["personal"])
    assert small.summary["client_flops"] == large.summary["client_flops"]


def test_accumulation_weighs_a_batch_by_its_counted_positions():
    random = np.random.default_rng(0)
    tokens, labels = random.integers(0, 3, (2, 20, 5))
    labels[random.random(labels.shape) < 0.6] = -100
    examples = Examples(tokens, labels, np.repeat([0, 1], [7, 13]))
    data = Dataset(
        examples, examples, None, target_shape=(5,), client_names=("a", "b"), vocabulary=3
    )
    small, large = (
        Run(
            "fedavg",
            data=data,
            model=lambda: nn.Embedding(3, 3).double(),
            task="positions",
            local={"batch_size": 6 // k, "accumulate": k},
        )
        for k in (3, 1)
    )
    assert_same(small.model, large.model)
    assert small.rounds[0]["train_loss"] == pytest.approx(large.rounds[0]["train_loss"])


def test_smoothing_is_for_training_with_a_cross_entropy():
    plain, smooth = (
        Run("fedavg", rounds=1, local={"lr": 0, "label_smoothing": own}).rounds[0]
        for own in (0, 0.5)
    )
    assert smooth["test_loss"] == plain["test_loss"]
    assert smooth["train_loss"] != plain["train_loss"]
    with pytest.raises(InputError, match=r"local\.label_smoothing"):
        Run("fedavg", loss="mse", local={"label_smoothing": 0.1})


def test_scaffold_s_control_equals_a_constant_gradient():
    run = Run("scaffold", local=RECIPE, **one_weight([3, -2], [3, 15], slope))
    assert [run.states[c]["control"].flat.item() for c in (0, 1)] == pytest.approx([3, -2])


def test_fednova_weighs_the_steps_that_were_taken():
    """Seven whole batches make 4 steps of 1.5, 1.75, 1.875 and 1.9375. Half a batch makes one."""
    local = RECIPE | {"epochs": 1, "batch_size": 2}
    run = Run("fednova", rounds=1, local=local, **one_weight([8, 4], [1, 15], slope))
    tau, gradient = (1.5 + 15 * 7.0625) / 16, (8 + 15 * 4) / 16
    assert run.model.flat.item() == pytest.approx(-0.05 * tau * gradient)


def test_per_fedavg_adapts_by_one_plain_step():
    run = Run("perfedavg", rounds=1, local=RECIPE | {"lr": 0}, **one_weight([3], [9], slope))
    assert run.personal(0).weight.item() == pytest.approx(-0.01 * 3)
    with pytest.raises(InputError, match=r"leave out local\.nesterov"):
        Run("perfedavg", {"variant": "shared_momentum"}, local=RECIPE)


def test_feddf_distils_by_its_own_recipe():
    """The clients take the same steps either way: one batch each, at a rate of 0.1."""
    usual = {"batch_size": 20, "epochs": 1}
    other = usual | {"lr": 0.4, "warmup": 4, "accumulate": 2, "drop_last": True}
    options, pool = {"distil_batch_size": 3}, {"partition.unlabelled": 8}
    runs = [Run("feddf", options, rounds=1, local=own, **pool) for own in (usual, other)]
    assert_same(runs[0].model, runs[1].model)


def test_a_deadline_counts_every_batch_of_a_step(tmp_path):
    """Seven seconds hold two steps of three batches."""
    (tmp_path / "devices.csv").write_text("step_seconds\n1", "utf-8")
    devices = {"name": str(tmp_path / "devices.csv"), "deadline_seconds": 7, "partial": True}
    local = {"batch_size": 1, "accumulate": 3, "momentum": 0}
    run = Run("fedavg", rounds=1, devices=devices, local=local, **one_weight([1], [12], slope))
    assert (run.model.flat.item(), run.rounds[0]["simulated_seconds"]) == pytest.approx((-0.2, 6))


def test_betas_survive_the_saved_configuration(train, tmp_path):
    first = train(rounds=1, local={"optimizer": "adam", "lr": 0.01, "betas": [0.5, 0.7]})
    assert first.config["local"]["betas"] == [0.5, 0.7]
    again = train(first.folder / "config.toml", rounds=2)
    assert hashes(fedrt.resume(first.folder, rounds=2)) == hashes(again)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("local.nesterov=true", "local.momentum above 0"),
        ("local.nesterov=true local.momentum=0.9 local.optimizer=adam", "local.optimizer=sgd"),
        ("local.betas=[0.9,0.99]", "SGD has no betas"),
        ("local.optimizer=adam local.betas=[0.9,1]", "less than 1"),
        ("local.optimizer=adam local.betas=0.9", "two numbers"),
    ],
)
def test_an_option_without_effect_is_refused(words, complaint):
    with pytest.raises(InputError, match=complaint):
        configure([parse_words(words.split())[1]])


def test_a_method_s_own_optimizer_takes_away_what_belonged_to_the_run_s():
    assert Local(momentum=0.9, nesterov=True).replace(momentum=0) == Local()
    assert Local(optimizer="adam", betas=(0.5, 0.5)).replace(optimizer="sgd") == Local()
    with pytest.raises(ValueError, match="nesterov"):
        Local().replace(nesterov=True)
