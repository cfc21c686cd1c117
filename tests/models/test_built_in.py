import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn

from fedrt import models
from fedrt.base.errors import InputError

MNIST, CIFAR, TINY, STL = (1, 28, 28), (3, 32, 32), (3, 64, 64), (3, 96, 96)


def trainable(module):
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("linear", MNIST, 10, 7_850),
        ("mlp", MNIST, 10, 199_210),
        ("mlp_bn", MNIST, 10, 199_210 + 2 * 2 * 200),
        ("lenet5", CIFAR, 10, 62_006),
        ("lenet5", CIFAR, 100, 69_656),
        ("lenet5", MNIST, 10, 44_426),
        ("lenet5", (28, 28), 10, 44_426),
        ("lenet5", MNIST, 62, 48_846),
        ("lenet5_wide", CIFAR, 100, 571_648),
        ("lenet5_wide", TINY, 200, 3_085_268),
        ("lenet5_small", MNIST, 10, 21_840),
        ("resnet9", CIFAR, 100, 6_621_540),
        ("resnet9", CIFAR, 10, 6_575_370),
        ("resnet9", TINY, 200, 6_980_040),
        ("resnet9", STL, 10, 6_616_330),
        # Global pooling makes a ResNet's count the same for any image size.
        ("resnet18", (3, 8, 8), 10, 11_173_962),
        ("resnet34", (3, 8, 8), 10, 21_282_122),
        ("resnet50", (3, 8, 8), 10, 23_520_842),
        ("resnet101", (3, 8, 8), 10, 42_512_970),
        ("resnet152", (3, 8, 8), 10, 58_156_618),
    ],
)
def test_parameter_counts(data, build, name, shape, classes, count):
    assert trainable(build(name, data(shape, classes))[0]) == count


@pytest.mark.parametrize(
    ("name", "plain", "normalised"),
    [
        ("vgg11", 9_750_922, 9_756_426),
        ("vgg13", 9_935_434, 9_941_322),
        ("vgg16", 15_245_130, 15_253_578),
        ("vgg19", 20_554_826, 20_565_834),
    ],
)
def test_vgg_counts(data, build, name, plain, normalised):
    assert trainable(build(name, data(CIFAR), init="default")[0]) == plain
    assert trainable(build(name, data(CIFAR), init="default", batch_norm=True)[0]) == normalised


@pytest.mark.parametrize(
    ("depth", "femnist", "mnist", "shakespeare"),
    [
        (1, 700_670, 693_962, 296_234),
        (2, 1_206_590, 1_199_882, 822_570),
        (3, 2_083_262, 2_076_554, 1_348_906),
        (4, 3_672_766, 3_666_058, 1_875_242),
    ],
)
def test_counts_by_depth(data, build, depth, femnist, mnist, shakespeare):
    assert trainable(build("cnn", data(MNIST, 62), depth=depth)[0]) == femnist
    assert trainable(build(f"cnn{depth}", data(MNIST))[0]) == mnist
    assert (
        trainable(build("char_lstm", data((80,), 80, vocabulary=81), depth=depth)[0]) == shakespeare
    )
    assert trainable(build(f"char_lstm{depth}", data((80,), 90, vocabulary=90))[0]) == shakespeare


def test_glove_is_frozen_and_a_missing_one_is_learned(data, build):
    glove = np.random.default_rng(0).normal(size=(50, 300)).astype(np.float32)
    module, _ = build("sent_lstm", data((25,), 2, vocabulary=50, embedding=glove), init="fedzoo")
    assert trainable(module) == 221_472
    assert np.array_equal(module.embedding1.weight, glove)
    learned, _ = build("sent_lstm", data((25,), 2, vocabulary=50), embedding_width=300)
    assert trainable(learned) == 221_472 + 50 * 300


@pytest.mark.parametrize(
    ("name", "shape", "facts", "head", "rest"),
    [
        ("lenet5", CIFAR, {}, 11_014, 50_992),
        ("resnet9", CIFAR, {"classes": 100}, 51_300, 6_570_240),
        ("cnn", MNIST, {"classes": 62}, 7_998, 1_198_592),
        ("cnn", MNIST, {}, 1_290, 1_198_592),
        ("char_lstm", (80,), {"classes": 90, "vocabulary": 90}, 23_130, 799_440),
        (
            "sent_lstm",
            (25,),
            {"classes": 2, "vocabulary": 9, "embedding": np.ones((9, 300))},
            22,
            221_450,
        ),
        ("vgg13", CIFAR, {}, 530_442, 9_404_992),
    ],
)
def test_usual_heads(data, build, name, shape, facts, head, rest):
    module, names = build(name, data(shape, **facts))
    assert sum(trainable(module.get_submodule(name)) for name in names) == head
    assert trainable(module) - head == rest


def test_chosen_heads(data, build):
    dataset = data(MNIST)
    assert build("lenet5", dataset, head=3)[1] == ["fc1", "fc2", "fc3"]
    assert build("lenet5", dataset, head=0)[1] == []
    assert build("lenet5", dataset, head=["conv2", "fc3"])[1] == ["conv2", "fc3"]
    assert build("lenet5", dataset, head="fc1")[1] == ["fc1"]
    with pytest.raises(InputError, match="only 3 linear layers"):
        build("lenet5", dataset, head=4)
    with pytest.raises(InputError, match="Did you mean 'conv2'"):
        build("lenet5", dataset, head=["conv_2"])


def test_projection_goes_before_the_classifier(data, build):
    module, _ = build("lenet5", data(CIFAR), projection=256)
    assert [type(layer) for layer in module.fc3] == [nn.Linear, nn.ReLU, nn.Linear, nn.Linear]
    assert trainable(module) == 62_006 - 85 * 10 + 85 * 84 + 85 * 256 + 257 * 10
    assert build("mlp", data(MNIST), projection=8)[1] == ["fc3.3"]


def test_lenet5_is_the_plain_network(data, build):
    module, _ = build("lenet5", data(CIFAR))
    plain = nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), module.state_dict().values(), strict=True)))
    images = torch.randn(4, *CIFAR)
    assert torch.equal(module(images), plain(images))
    assert [type(layer) for layer in module] == [type(layer) for layer in plain]


def test_resnet9_keeps_its_skip_connections(data, build):
    module, _ = build("resnet9", data(CIFAR))
    assert sum(b.numel() for b in module.buffers() if b.is_floating_point()) == 4_480
    weights = iter(module.parameters())

    def unit(x):
        x = F.conv2d(x, next(weights), next(weights), padding=1)
        return F.batch_norm(x, None, None, next(weights), next(weights), training=True).relu()

    images = torch.randn(2, *CIFAR)
    x = F.max_pool2d(unit(unit(images)), 2)
    x = x + unit(unit(x))
    x = F.max_pool2d(unit(F.max_pool2d(unit(x), 2)), 2)
    x = x + unit(unit(x))
    expected = F.linear(F.max_pool2d(x, 4).flatten(1), next(weights), next(weights))
    torch.testing.assert_close(module(images), expected)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_are_torchvisions_with_a_small_stem(data, build, name):
    import torchvision

    module, _ = build(name, data((3, 16, 16)))
    plain = torchvision.models.get_model(name, num_classes=10)
    plain.conv1, plain.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    plain.load_state_dict(dict(zip(plain.state_dict(), module.state_dict().values(), strict=True)))
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(module(images), plain(images))


def test_cnn_has_no_activation_between_convolutions(data, build):
    module, _ = build("cnn", data(MNIST))
    assert [name.rstrip("12") for name, _ in module.named_children()] == [
        *("conv", "conv", "pool", "dropout", "flatten", "fc", "relu", "dropout", "fc")
    ]
    assert (module.dropout1.p, module.dropout2.p) == (0.25, 0.5)


@pytest.mark.parametrize("name", ["char_lstm", "sent_lstm"])
def test_lstms_read_each_example_alone_to_its_last_step(data, build, name):
    module = build(name, data((6,), 2, vocabulary=20))[0].eval()
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 7], [9, 9, 9, 9, 9, 9]])
    together = module(tokens)
    assert together.shape == (3, 2)
    torch.testing.assert_close(together, torch.cat([module(row[None]) for row in tokens]))
    assert not torch.equal(together[0], together[1])


def test_the_first_character_stays_at_zero(data, build):
    module, _ = build("char_lstm", data((3,), 90, vocabulary=90))
    module(torch.tensor([[0, 1, 0]])).sum().backward()
    table = module.embedding1.weight
    assert not table[0].any()
    assert table.grad.any(dim=1).nonzero().tolist() == [[1]]


def test_fedzoo_initialisation(data, build):
    module, _ = build("resnet9", data(CIFAR, 100), init="fedzoo")
    assert module.conv4.weight.std().item() == pytest.approx((2 / (9 * 768)) ** 0.5, rel=0.01)
    assert module.fc1.weight.std().item() == pytest.approx((2 / 612) ** 0.5, rel=0.02)
    assert module.fc1.weight.abs().max() > (6 / 612) ** 0.5  # Past the uniform scheme's bound.
    assert module.conv4.bias.std().item() == pytest.approx(1, rel=0.15)
    assert module.fc1.bias.std().item() == pytest.approx(1, rel=0.3)
    assert module.bn4.weight.mean().item() == pytest.approx(1, abs=0.005)
    assert module.bn4.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert not module.bn4.bias.any()


def test_fedbench_initialisation(data, build):
    vgg, _ = build("vgg11", data(CIFAR), init="fedbench")
    assert vgg.conv3.weight.std().item() == pytest.approx((2 / (9 * 256)) ** 0.5, rel=0.01)
    assert not vgg.conv3.bias.any()
    assert vgg.fc1.weight.abs().max().item() == pytest.approx(512**-0.5, rel=0.001)
    lstm, _ = build("sent_lstm", data((5,), 2, vocabulary=9), init="fedbench")
    assert 0.099 < lstm.fc1.weight.abs().max() <= 0.1
    assert not lstm.fc2.bias.any()
    ours, default = (build("cnn", data(MNIST), init=init)[0] for init in ("fedbench", "default"))
    torch.testing.assert_close(ours.state_dict(), default.state_dict(), rtol=0, atol=0)


def test_the_seed_alone_decides_the_weights(data, build):
    first, again, other = (build("lenet5", data(MNIST), seed)[0] for seed in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.fc1.weight, other.fc1.weight)


@given(
    name=st.sampled_from(["linear", "mlp", "lenet5", "lenet5_small", "cnn1", "cnn3"]),
    shape=st.tuples(st.integers(1, 4), st.integers(16, 35), st.integers(16, 35)),
    classes=st.none() | st.integers(2, 30),
    targets=st.integers(1, 3),
)
def test_models_size_themselves(data, build, name, shape, classes, targets):
    module, _ = build(name, data(shape, classes, targets))
    assert module.training
    assert module(torch.ones(5, *shape)).shape == (5, classes or targets)


@pytest.mark.parametrize("name", ["resnet9", "vgg11", "cnn3"])
@pytest.mark.parametrize("shape", [(1, 8, 8), MNIST])
def test_deep_models_take_small_images(data, build, name, shape):
    assert build(name, data(shape))[0](torch.ones(2, *shape)).shape == (2, 10)


@pytest.mark.parametrize(
    ("name", "shape", "facts", "needs"),
    [
        ("lenet5", (64,), {}, "[channels, height, width]"),
        ("lenet5", (1, 15, 40), {}, "at least 16"),
        ("cnn4", (1, 9, 9), {}, "at least 10"),
        ("mlp", (80,), {"vocabulary": 90}, "takes numbers"),
        ("char_lstm", MNIST, {}, "tokens of shape [steps]"),
        ("torchvision:resnet18", MNIST, {}, "[3, height, width]"),
    ],
)
def test_a_misfit_gives_both_shapes(data, build, name, shape, facts, needs):
    with pytest.raises(InputError, match=f"{re.escape(needs)}.*{re.escape(str(list(shape)))}"):
        build(name, data(shape, **facts))


def test_each_name_has_only_its_own_options():
    def own(name):
        return set(models.choose(name).model_fields) - {"name", "init", "head", "projection"}

    assert {name: own(name) for name in models.NAMES if own(name)} == {
        **{f"vgg{depth}": {"batch_norm"} for depth in (11, 13, 16, 19)},
        "cnn": {"depth"},
        "char_lstm": {"depth"},
        "sent_lstm": {"embedding_width"},
    }
    with pytest.raises(ValidationError):
        models.choose("cnn")(name="cnn", depth=5)
    with pytest.raises(InputError, match="Did you mean 'lenet5'"):
        models.choose("LeNet-5")


def test_default_names(data):
    assert models.default_name(data(CIFAR)) == "mlp"
    assert models.default_name(data((80,), 90, vocabulary=90)) == "char_lstm"
    assert models.default_name(data((25,), 2, vocabulary=5000)) == "sent_lstm"
