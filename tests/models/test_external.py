import copy
import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

from fedrt import models
from fedrt.base.errors import InputError


class Lambda(nn.Module):
    def __init__(self, after, features=4, outputs=10):
        super().__init__()
        self.fc, self.after = nn.Linear(features, outputs), after

    def forward(self, x):
        return self.after(self.fc(x))


def test_a_class_from_a_file(data, build, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 10))\n"
    )
    module, head = build(f"{tmp_path}/net.py:Net", data((4,)))
    assert (type(module).__name__, head) == ("Net", ["2"])
    with pytest.raises(InputError, match=r"file\.py:Name"):
        build(f"{tmp_path}/net.py", data((4,)))


def test_arguments_are_filled_by_name(data, build):
    seen = []

    def factory(shape, /, in_channels, *, in_features, num_classes=1000, channels=64, **rest):
        seen.append((shape, in_channels, in_features, num_classes, channels, rest))
        return nn.Sequential(nn.Flatten(), nn.Linear(in_features, num_classes))

    build(factory, data((3, 2, 5), 7))
    assert seen == [((3, 2, 5), 3, 30, 7, 64, {})]
    module, head = build(nn.Linear, data((4,), 3))
    assert (module.weight.shape, head) == ((3, 4), [""])


def test_arguments_that_the_user_bound_are_kept(data, build):
    def factory(num_classes):
        return nn.Linear(4, num_classes)

    assert build(functools.partial(factory, num_classes=12), data((4,)))[0].out_features == 12


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda hidden: None, "needs the argument 'hidden'.*num_classes"),
        (lambda: [1], "type list"),
        (lambda: 1 / 0, "Cannot build.*ZeroDivisionError"),
        (3, "type int"),
        (nn.Linear(4, 10).requires_grad_(False), "no trainable parameters"),
        (Lambda(lambda x: (x, x)), "returns a tuple"),
        (nn.Sequential(nn.Linear(5, 10)), r"shape \[4\].*in_features=5.*\[3, 4\]"),
        (Lambda(lambda x: x.view(-1, 30)), r"into \[1, 30\]"),
        ("torchvision:resnet19", "Did you mean 'resnet18'"),
    ],
)
def test_refusals(data, build, source, message):
    with pytest.raises(InputError, match=message):
        build(source, data((4,)))


def test_an_instance_is_copied_with_its_weights_statistics_and_modes(data, build):
    original = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 10))
    original(torch.randn(8, 4))
    original[2].eval()
    before = copy.deepcopy(original.state_dict())
    module, _ = build(original, data((4,)), init="fedzoo")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in module] == [True, True, False, True]
    assert not any(layer._forward_pre_hooks for layer in module.modules())
    nn.init.zeros_(module[0].weight)
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)


def test_init_spares_frozen_layers(data, build):
    def factory():
        frozen = nn.Linear(4, 4).requires_grad_(False)
        nn.init.ones_(frozen.weight)
        return nn.Sequential(frozen, nn.Linear(4, 100))

    module, _ = build(factory, data((4,)), init="fedzoo")
    assert module[0].weight.eq(1).all()
    assert module[1].bias.abs().max() > 0.5  # PyTorch's own bound, for four inputs.


def test_lazy_layers_get_their_sizes(data, build):
    def factory():
        return nn.Sequential(
            nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10)
        )

    module, _ = build(factory, data((3, 5, 5)), init="fedzoo")
    assert (type(module[3]), module[3].weight.shape) == (nn.Linear, (10, 18))
    assert module[1].num_batches_tracked == 0
    assert module[1].running_var.tolist() == [1, 1]
    instance = factory()
    assert build(instance, data((3, 4, 4)))[0][3].in_features == 8
    assert build(instance, data((3, 6, 6)))[0][3].in_features == 32
    with pytest.raises(InputError, match="never runs the lazy layer"):
        build(unused_lazy_layer, data((4,)))


def unused_lazy_layer():
    module = Lambda(torch.relu)
    module.spare = nn.LazyLinear(3)
    return module


def test_an_embedding_must_hold_every_token(data, build):
    module = nn.Sequential(nn.Embedding(50, 5), nn.Flatten())
    assert build(module, data((2,), vocabulary=50))[1] == []
    with pytest.raises(InputError, match=r"tokens below 51.*Embedding\(50, 5\)"):
        build(module, data((2,), vocabulary=51))
    with pytest.raises(InputError, match="has none"):
        build(module, data((2,), vocabulary=50), projection=8)


def test_the_last_layer_is_the_one_that_runs_last(data, build):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.hidden, self.spare = nn.Linear(6, 10), nn.Linear(4, 6), nn.Linear(1, 1)

        def forward(self, x):
            return self.out(self.hidden(x))

    module, head = build(Backwards, data((4,)), head=2)
    assert head == ["hidden", "out"]
    assert models.choose(Backwards)(name=Backwards).head_modules(copy.deepcopy(module)) == ["out"]
    assert build(Backwards, data((4,)), projection=5)[0].out[3].in_features == 5


def test_a_projection_keeps_the_models_precision(data, build):
    module, _ = build(nn.Linear(4, 10).double(), data((4,)), projection=5)
    assert {weight.dtype for weight in module.parameters()} == {torch.float64}


def test_a_bare_linear_layer_takes_a_projection(data, build):
    module, head = build(nn.Linear(4, 10), data((4,)), projection=5)
    assert (module[2].weight.shape, head) == ((5, 4), ["3"])


@pytest.mark.parametrize("name", ["resnet18", "googlenet"])
def test_torchvision_models_train_on_the_data(data, build, name):
    module, head = build(f"torchvision:{name}", data((3, 32, 32), 7))
    assert module(torch.randn(2, 3, 32, 32)).shape == (2, 7)
    assert head == ["fc"]


def test_torchvision_is_imported_only_when_asked_for():
    code = "import sys, fedrt.models; sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
