"""Float32 models on the kernels and on the operators, against the user's own module."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedrt import Pull, Rule, Shift, Weights
from fedrt.base.errors import InputError
from fedrt.data import Dataset, Examples
from fedrt.engine import kernels
from fedrt.engine.choice import choose
from fedrt.engine.stack import Stack
from tests.engine.zoo import STACKABLE, Functional, assert_same, dense, make_engine, trainings

SIZES = (9, 4, 0, 14, 1)

pytestmark = pytest.mark.usefixtures("compiler")


def pixels(**options):
    random = np.random.default_rng(0)
    examples = Examples(random.integers(0, 256, (60, 2, 8, 8), np.uint8), random.integers(0, 3, 60))
    return Dataset(examples, examples, 3, scale=(0.01, 0.02), shift=(-1.0, -2.0), **options)


def convolutional(*middle):
    """The same convolution everywhere, because each shape costs a compilation."""
    block = middle or (nn.ReLU(inplace=True), nn.MaxPool2d(2))
    head = nn.Flatten(), nn.LazyLinear(7), nn.ReLU(), nn.Linear(7, 3)
    module = nn.Sequential(nn.Conv2d(2, 4, 3), *block, *head)
    module(torch.zeros(2, 2, 8, 8))
    return module


class Twice(nn.Module):
    """Uses one layer twice, and adds in place to another's output."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.out = nn.Linear(128, 5), nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = self.first(x.view(x.size(0), -1))
        x += self.again(self.again(x.relu()).relu())
        return self.out(x)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.spare, self.used = nn.Linear(2, 2), dense(nn.ReLU())

    def forward(self, x):
        return self.used(x)


WHOLE = {
    "mlp": STACKABLE["mlp"],
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, 3, bias=False)),
    "relu, pool": convolutional,
    "pool, relu": lambda: convolutional(nn.MaxPool2d(2, 2), nn.ReLU(), nn.Dropout(0)),
}
IN_PART = {
    "dropout": Functional,
    "overlapping pool": lambda: convolutional(nn.ReLU(), nn.MaxPool2d(2, 1)),
    "rounded-up pool": lambda: convolutional(nn.ReLU(), nn.MaxPool2d(4, ceil_mode=True)),
    "padded pool": lambda: convolutional(nn.ReLU(), nn.MaxPool2d(2, padding=1)),
    "twice": Twice,
    "unused": Unused,
    **{name: STACKABLE[name] for name in ("batch norm 2d", "group norm", "adapter")},
}


def engine_for(factory, name="stacked", kernel="auto", dataset=None):
    return make_engine(factory, name, dataset or pixels(), double=False, kernel=kernel)


def assert_agrees(factory, rule=None, kernel="c", only=None, dataset=None, **local):
    engines = (
        engine_for(factory, "stacked", kernel, dataset),
        engine_for(factory, "sequential", "torch", dataset),
    )
    assert not engines[0].obstacles
    local = {"momentum": 0.5, "weight_decay": 0.1, "lr": 0.02} | local
    requests = [
        dataclasses.replace(t, only=only and t.model.where(only))
        for t in trainings(engines[0], SIZES, rule, **local)
    ]
    for size, fast, plain in zip(SIZES, *(e.train(requests) for e in engines), strict=True):
        assert_same(fast.weights, plain.weights, tolerance=2e-5)
        assert fast.loss == pytest.approx(plain.loss, rel=1e-4, nan_ok=True)
        assert bool(fast.update.norm() > 0) == (size > 0)
        if size:
            progress = fast.progress["memory"], plain.progress["memory"]
            torch.testing.assert_close(*progress, rtol=1e-3, atol=1e-4)
    ours, theirs = (e.predict(fast.weights, e.test_data, np.arange(47)) for e in engines)
    torch.testing.assert_close([ours.logits, ours.losses], [theirs.logits, theirs.losses])


@pytest.fixture
def no_python_steps(monkeypatch):
    step = Stack.step

    def refuse(stack, shape):
        assert not stack.engine.compiled, "the short cut was not taken"
        step(stack, shape)

    monkeypatch.setattr(Stack, "step", refuse)


@pytest.mark.usefixtures("no_python_steps")
@pytest.mark.parametrize("name", WHOLE)
def test_a_plain_model_trains_in_one_call(name):
    assert_agrees(WHOLE[name])


@pytest.mark.parametrize("name", IN_PART)
def test_kernels_mix_with_operators(name):
    assert not engine_for(IN_PART[name]).architecture("").chain(training=True)
    if name == "group norm" and torch.__version__ < "2.7":
        pytest.skip("vmap's rule for it refuses images with their channels last.")
    assert_agrees(IN_PART[name])


@pytest.mark.parametrize("name", ["relu, pool", "dropout", "batch norm 2d"])
def test_operators_alone_agree(name):
    assert_agrees((WHOLE | IN_PART)[name], kernel="torch")


@pytest.mark.usefixtures("no_python_steps")
@pytest.mark.parametrize(
    ("only", "outside"),
    [(None, False), (None, True), (lambda entry: entry.layer == "4", False)],
    ids=["inside", "outside", "frozen"],
)
@pytest.mark.parametrize(
    "rule",
    [
        lambda w, outside: Pull(w * 0.5, 0.7, outside),
        lambda w, outside: Shift(w.where(lambda entry: entry.layer != "0") * 0.3, outside),
    ],
    ids=["pull", "shift"],
)
def test_pull_shift_and_frozen_layers_train_in_one_call(rule, only, outside):
    assert_agrees(convolutional, lambda w: rule(w, outside), only=only)


class Contrast(Rule):
    """Reads features, and trains a second model beside the first."""

    peer: Weights

    def loss(self, batch, output):
        theirs = batch.predict(self.peer).features
        return output.loss + 0.1 * functional.mse_loss(
            output.features, theirs, reduction="none"
        ).sum(1)

    def step(self, batch, model):
        batch.descend(self.peer, batch.forward(self.peer).gradient())
        super().step(batch, model)


class Halved(Pull):
    def loss(self, batch, output):
        return output.loss / 2


@pytest.mark.parametrize(
    "options",
    [
        {"rule": lambda w: Contrast(w * 0.9)},
        {"rule": lambda w: Contrast(w * 0.9), "only": lambda entry: entry.layer != "0"},
        {"rule": lambda w: Halved(w * 0.5, 0.7)},
        {"only": lambda entry: entry.name.endswith("bias")},
        {"rule": lambda w: Pull(w * 0.5, 0.7, True), "only": lambda entry: entry.layer == "4"},
        {"clip": 0.3},
        {"optimizer": "adam", "lr": 1e-3},
        {"dataset": pixels(crop_padding=1, flip=True)},
    ],
    ids=["features", "frozen", "subclass", "outside", "biases", "clip", "adam", "augmented"],
)
def test_what_the_short_cut_cannot_do_takes_the_loop(options):
    assert_agrees(convolutional, **options)


@pytest.mark.parametrize("name", ["stacked", "sequential"])
def test_flipping_labels_equals_training_on_flipped_data(name):
    data = pixels()
    flipped = dataclasses.replace(data, train=Examples(data.train.inputs, 2 - data.train.labels))
    attacker, honest = (engine_for(WHOLE["mlp"], name, dataset=own) for own in (data, flipped))
    (request,) = trainings(honest, [9])
    (got,) = attacker.train([dataclasses.replace(request, flip_labels=True)])
    assert_same(got.weights, honest.train([request])[0].weights, tolerance=0)


class Spelt(Rule):
    def loss(self, batch, output):
        return output.loss


@pytest.mark.parametrize("threads", [1, 3])
def test_the_short_cut_and_the_loop_give_the_same_bits(threads):
    engine, before = engine_for(convolutional), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        rules = None, lambda _: Spelt()
        results = [engine.train(trainings(engine, SIZES, rule, momentum=0.9)) for rule in rules]
    finally:
        torch.set_num_threads(before)
    for direct, looped in zip(*results, strict=True):
        assert_same(direct.weights, looped.weights, tolerance=0)


@pytest.mark.parametrize("only", [None, lambda entry: entry.layer != "4"], ids=["all", "ends"])
def test_the_short_cut_resumes_with_its_momentum(only):
    engine = engine_for(convolutional)
    (request,) = trainings(engine, [9], momentum=0.9, epochs=1)
    request = dataclasses.replace(request, only=only and request.model.where(only))
    (first,) = engine.train([request])
    kept = first.progress["memory"]["the model"]["velocity"].clone()
    (second,) = engine.train(
        [dataclasses.replace(request, model=first.weights, resume=first.progress)]
    )
    (both,) = engine.train([dataclasses.replace(request, local=request.local.replace(epochs=2))])
    assert_same(second.weights, both.weights, tolerance=0)
    assert torch.equal(kept, first.progress["memory"]["the model"]["velocity"])


def test_without_a_compiler_the_run_says_so_and_a_pinned_kernel_is_refused(monkeypatch):
    assert choose(engine_for(WHOLE["mlp"], "auto"), "cpu", 4, 16, 2, 1)[0].kernel == "c"
    monkeypatch.setenv("CC", "no-such-cc")
    assert kernels.obstacle()
    options, (note,) = choose(engine_for(WHOLE["mlp"], "auto"), "cpu", 4, 16, 2, 1)
    assert (options.name, options.kernel) == ("stacked", "torch")
    assert "no C compiler 'no-such-cc'" in note
    with pytest.raises(InputError, match=r"no-such-cc.*engine\.kernel=torch"):
        engine_for(WHOLE["mlp"], kernel="c")
