"""The switches that decide a GPU's bits, and operators that have no fixed order."""

import operator
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fedrt
from fedrt.engine.steady import steady
from tests.engine.zoo import CLASSES, dense, images, make_engine

BACKENDS = torch.backends
HAS_TREE = hasattr(BACKENDS, "fp32_precision")
LEAVES = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
SMALL = {"data": images(), "clients": 2, "rounds": 2, "local.steps": 1}


def tree():
    return [operator.attrgetter(f"{leaf}.fp32_precision")(BACKENDS) for leaf in LEAVES * HAS_TREE]


def meddle(interface):
    BACKENDS.cudnn.benchmark = True
    BACKENDS.cuda.enable_mem_efficient_sdp(True)
    if interface == "old":
        torch.set_float32_matmul_precision("medium")
    elif interface == "new":
        BACKENDS.fp32_precision = "tf32"
    else:
        BACKENDS.cuda.matmul.fp32_precision = "tf32"
        BACKENDS.cudnn.conv.fp32_precision = "ieee"


@pytest.fixture
def defaults_afterwards():
    yield
    BACKENDS.cudnn.benchmark = False
    if HAS_TREE:
        BACKENDS.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cudnn.allow_tf32 = True


@pytest.mark.parametrize("interface", ["old", "new", "leaves"] if HAS_TREE else ["old"])
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_the_run_s_precision_beats_the_script_s_and_the_model_s(
    gpu, train, defaults_afterwards, interface, precision
):
    seen = set()

    def model():
        meddle(interface)
        return nn.Sequential(nn.Flatten(), nn.Linear(128, CLASSES))

    def look(record):
        old = BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32
        rounded = tuple(own in ("tf32", "bf16") for own in tree())
        fills = torch.utils.deterministic.fill_uninitialized_memory
        attention = BACKENDS.cuda.mem_efficient_sdp_enabled()
        seen.add((old, rounded, BACKENDS.cudnn.benchmark or fills or attention))

    meddle(interface)
    before = tree()
    train(device="cuda", precision=precision, model=model, on_round=look, **SMALL)
    tf32 = precision == "tf32"
    assert seen == {((tf32, tf32), (tf32, tf32, tf32, False, False) * HAS_TREE, False)}
    assert (tree(), BACKENDS.cudnn.benchmark) == (before, True)
    assert not torch.are_deterministic_algorithms_enabled()
    if interface == "old":
        assert torch.get_float32_matmul_precision() == "medium"


def assert_same_with_gradient(function, values, *arguments):
    outcomes = []
    for form in (function, steady(function, on_gpu=True)):
        output = form(values.requires_grad_(), *arguments)
        weights = torch.arange(output.numel()).view(output.shape)
        outcomes.append((output, *torch.autograd.grad((output * weights).sum(), values)))
    torch.testing.assert_close(*outcomes)


@given(
    st.sampled_from(["avg", "max"]),
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 8)), min_size=1, max_size=3),
)
def test_adaptive_pooling_is_torch_s_even_with_ties(kind, axes):
    given_sizes, wanted = zip(*axes, strict=True)
    values = torch.randint(3, (2, 2, *given_sizes)).double()
    function = getattr(functional, f"adaptive_{kind}_pool{len(axes)}d")
    assert_same_with_gradient(function, values, wanted)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3))
def test_reflection_is_torch_s(sides):
    values = torch.randn(2, 2, *[4] * len(sides), dtype=torch.float64)
    assert_same_with_gradient(functional.pad, values, sum(sides, ()), "reflect")


def around(*layers):
    def model():
        return nn.Sequential(nn.Conv2d(2, 2, 1), *layers, nn.Flatten(), nn.LazyLinear(CLASSES))

    return model


@pytest.mark.parametrize("engine", ["stacked", "sequential"])
def test_a_deterministic_form_is_used_where_there_is_one(gpu, train, engine):
    layers = nn.ReflectionPad2d(1), nn.AdaptiveAvgPool2d((None, 7)), nn.AdaptiveMaxPool2d(3)
    cpu, cuda = (
        train(device=device, engine=engine, model=around(*layers), **SMALL).summary
        for device in ("cpu", "cuda")
    )
    assert (cuda["repeatable"], cuda["nondeterministic_operators"]) == (True, [])
    assert cuda["final_loss"] == pytest.approx(cpu["final_loss"], rel=1e-4)
    assert cuda["engine"]["name"] == engine


class UnpoolsMaxima(nn.Module):
    def forward(self, values):
        pooled, places = functional.adaptive_max_pool2d(values, 4, return_indices=True)
        return functional.max_unpool2d(pooled, places, 2)


@pytest.mark.parametrize("engine", ["auto", "sequential"])
def test_a_pool_that_gives_its_indices_keeps_them(gpu, train, engine):
    cpu, cuda = (
        train(device=device, engine=engine, model=around(UnpoolsMaxima()), **SMALL).summary
        for device in ("cpu", "cuda")
    )
    assert cuda["final_loss"] == pytest.approx(cpu["final_loss"], rel=1e-4)


def test_any_other_marks_the_run_and_its_report_for_good(gpu, train, capsys):
    model = around(nn.Upsample(scale_factor=2, mode="bicubic"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = train(device="cuda", model=model, quiet=False, **SMALL)
    (name,) = result.summary["nondeterministic_operators"]
    assert "upsample_bicubic2d_backward" in name
    assert f"not repeatable: PyTorch has no deterministic form of {name}" in capsys.readouterr().out
    assert any(name in warning for warning in fedrt.report(result.folder).warnings)
    objects = {"model": model, "data": SMALL["data"]}
    resumed = fedrt.resume(result.folder, rounds=3, device="cpu", quiet=True, **objects)
    assert resumed.summary["repeatable"] is False


class Scatters(fedrt.FedAvg):
    async def client(self, device, model):
        if device.id == 1:
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
            # torch's words for a GPU, where a model has asked for this kernel itself.
            warnings.warn(
                "Flash Attention defaults to a non-deterministic algorithm.", stacklevel=1
            )
        return await super().client(device, model)


def test_a_worker_tells_the_coordinator_of_torch_s_own_alert(train):
    result = train(algorithm=Scatters, device="cpu", workers=2, **SMALL)
    assert result.summary["nondeterministic_operators"] == ["Flash Attention", "put_"]
    assert train(device="cpu", **SMALL).summary["repeatable"]


class Noisy(nn.Module):
    def forward(self, values):
        return values + torch.randn_like(values)


def test_a_draw_on_the_gpu_keeps_a_model_off_the_stack(gpu):
    with pytest.warns(UserWarning, match="draws random numbers"):
        make_engine(lambda: dense(Noisy()), "auto", device="cuda")
