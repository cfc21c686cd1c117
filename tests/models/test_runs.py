"""Every built-in model takes a step in a real run, on the engine that the docs promise."""

import numpy as np
import pytest
from safetensors.torch import load_file

import fedrt
from fedrt import models
from fedrt.data import Source
from fedrt.models import images

# These only repeat the blocks of resnet18, resnet50 and vgg11, or have another name too.
REPEATS = {"resnet34", "resnet101", "resnet152", "vgg13", "vgg16", "vgg19", "cnn2", "char_lstm2"}


@pytest.fixture(autouse=True)
def two_stages(monkeypatch):
    """The later stages hold the same kinds of layer, and nearly all of the test's time."""
    monkeypatch.setitem(images.RESNET_BLOCKS, "resnet18", (1, 1))
    monkeypatch.setitem(images.RESNET_BLOCKS, "resnet50", (2, 1))
    monkeypatch.setitem(images.VGG_CONVOLUTIONS, "vgg11", (1, 2, 0, 0, 0))


@pytest.mark.parametrize("name", [name for name in models.NAMES if name not in REPEATS])
def test_a_step_moves_the_first_layer_and_the_last(tmp_path, name):
    rng, is_lstm = np.random.default_rng(0), "lstm" in name
    side = 16 if "lenet" in name else 10
    inputs = rng.integers(1, 9, (6, 5)) if is_lstm else rng.normal(size=(6, 3, side, side))
    labels = np.arange(6) % 2
    data = (inputs[:4], labels[:4]), (inputs[4:], labels[4:])
    first = models.choose(name)(name=name).build(Source(name=data).load(0, regression=False))
    settings = {"data": data, "model": first, "clients": 2, "rounds": 1, "local.steps": 1}
    settings |= {"checkpoint.every": 0, "eval.clients": 0}
    result = fedrt.run(**settings, engine={"stack": 2}, workers=0, quiet=True, out=tmp_path)

    assert result.summary["engine"]["name"] == ("sequential" if is_lstm else "stacked")
    assert any("sequential engine" in note for note in result.summary["notes"]) == is_lstm
    before, after = dict(first.named_parameters()), load_file(tmp_path / "model.safetensors")
    for layer in (next(iter(before)), next(reversed(before))):
        assert 0 < (after[layer] - before[layer]).norm() < float("inf")
