import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedrt import Pull, Shift
from fedrt.engine.stacked import Stacked
from tests.engine.zoo import STACKABLE, assert_same, dense, images, make_engine, trainings


def assert_engines_agree(factory, sizes=(9, 4, 0, 14, 1), rule=None, local=None, **options):
    stacked, sequential = (make_engine(factory, n, **options) for n in ("stacked", "sequential"))
    assert not stacked.obstacles
    results = [e.train(trainings(e, sizes, rule, **local or {})) for e in (stacked, sequential)]
    for size, together, alone in zip(sizes, *results, strict=True):
        assert_same(together.weights, alone.weights)
        assert together.steps == alone.steps
        assert together.loss == pytest.approx(alone.loss, nan_ok=True)
        assert bool(together.update.norm() > 0) == (size > 0)
    rows = torch.arange(20).numpy()
    model = results[0][0].weights
    predictions = [e.predict(model, e.test_data, rows).logits for e in (stacked, sequential)]
    torch.testing.assert_close(*predictions)


@pytest.mark.parametrize("name", STACKABLE)
def test_unequal_clients_agree_with_the_sequential_engine(name):
    assert_engines_agree(STACKABLE[name], local={"momentum": 0.9})


@pytest.mark.parametrize(
    "local",
    [
        {"optimizer": "adam", "weight_decay": 0.1},
        {"optimizer": "adamw", "weight_decay": 0.1},
        {"clip": 0.3, "weight_decay": 0.1, "momentum": 0.5},
        {"steps": 3},
    ],
    ids=str,
)
def test_every_optimizer_agrees(local):
    assert_engines_agree(STACKABLE["functional"], local=local)


def test_clients_with_their_own_step_budgets_share_a_stack():
    engine = make_engine(STACKABLE["mlp"], "stacked")
    requests = [trainings(engine, [14, 9], steps=steps)[i] for i, steps in enumerate((2, 5))]
    assert requests[0].kind == requests[1].kind
    for request, together in zip(requests, engine.train(requests), strict=True):
        assert together.steps == request.local.steps
        assert_same(together.weights, engine.train([request])[0].weights)


def smoothed(outputs, labels):
    return functional.cross_entropy(outputs, labels, label_smoothing=0.2, reduction="none")


@pytest.mark.parametrize(
    "loss", ["mse", smoothed, nn.CrossEntropyLoss(torch.arange(1.0, 4).double())]
)
def test_every_loss_agrees(loss):
    assert_engines_agree(STACKABLE["mlp"], loss=loss)


@pytest.mark.parametrize(
    "rule",
    [lambda w: Pull(w * 0.5, 0.7), lambda w: Pull(w * 0.5, 0.7, True), lambda w: Shift(w * 0.1)],
)
def test_rules_agree(rule):
    assert_engines_agree(STACKABLE["batch norm 2d"], rule=rule, local={"momentum": 0.5})


def test_augmentation_agrees():
    assert_engines_agree(STACKABLE["mlp"], dataset=images(crop_padding=2, flip=True))


@settings(max_examples=12)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(1, 7))
def test_any_sizes_agree(sizes, batch_size):
    factory = lambda: dense(nn.BatchNorm1d(6), nn.Dropout(0.3))  # noqa: E731
    assert_engines_agree(factory, sizes, local={"batch_size": batch_size, "lr": 0.01})


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 6, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, None])[0][:, 0]


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Recurrent, "recurrent"),
        (lambda: Then(lambda x: x if x[0, 0] > 0 else -x), "mixes|reads"),
        (lambda: Then(lambda x: x - x.mean(0)), "mixes the examples"),
        (lambda: Then(lambda x: x.cumsum(0)), "other results"),
        (lambda: Then(lambda x: x / len(x) ** 0.5), "varies by batch"),
        (lambda: Then(lambda x: x + torch.randn_like(x)), "random numbers"),
        (lambda: Then(Reverse.apply), "own backward"),
    ],
)
def test_what_cannot_be_stacked_runs_sequentially_and_says_why(layer, reason):
    engines = [make_engine(lambda: dense(layer()), name) for name in ("stacked", "sequential")]
    assert any(part in engines[0].obstacles[""] for part in reason.split("|"))
    for fallback, alone in zip(*(e.train(trainings(e, [9, 4])) for e in engines), strict=True):
        assert_same(fallback.weights, alone.weights, tolerance=0)
        assert fallback.update.norm() > 0


@pytest.mark.parametrize(("jumps", "stacks"), [(1, True), (100, False)])
def test_a_gradient_that_jumps_by_chance_is_no_obstacle(monkeypatch, jumps, stacks):
    """Rounding that tips a ReLU leaves the outputs as they are, and changes the gradient."""
    calls, run = itertools.count(), Stacked.__call__

    def tipped(*arguments):
        logits, features = run(*arguments)
        return logits + (next(calls) < jumps) * (logits - logits.detach()), features

    monkeypatch.setattr(Stacked, "__call__", tipped)
    assert make_engine(lambda: dense(nn.ReLU()), "stacked").architecture("").stacks == stacks
