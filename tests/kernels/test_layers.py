"""The C layers against PyTorch's operators, one client at a time and in double precision."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrt.engine.kernels import Convolution, Linear, Stack, obstacle, run_layers

# Each shape costs a compilation, so shapes are few and chosen to reach every edge of a tile.
CONVOLUTIONS = {
    "lenet": {"image": (3, 32, 32), "filters": 6, "kernel": (5, 5), "pool": 2},
    "planar": {"image": (6, 15, 13), "filters": 16, "kernel": (5, 5), "pool": 2, "planar": True},
    "padded": {
        "image": (9, 7, 29),
        "filters": 19,
        "kernel": (3, 2),
        "padding": (1, 2),
        "pool": 3,
        "relu": False,
    },
    "unpooled": {
        "image": (1, 5, 6),
        "filters": 33,
        "kernel": (3, 3),
        "padding": (1, 1),
        "bias_at": None,
    },
    "deep": {
        "image": (37, 2, 2),
        "filters": 1,
        "kernel": (1, 1),
        "pool": 2,
        "planar": True,
        "relu": False,
    },
}
LINEARS = {
    "whole": {"inputs": 64, "outputs": 40},
    "ragged": {"inputs": 91, "outputs": 23, "relu": False},
    "tiny": {"inputs": 3, "outputs": 1, "bias_at": None},
}


def placed(kind, at=1, **options):
    """A layer whose weight starts at an odd offset and is followed by its bias."""
    layer = kind(**{"weight_at": at, "bias_at": 0, "relu": True} | options)
    if layer.bias_at is None:
        return layer
    return dataclasses.replace(layer, bias_at=at + math.prod(layer.weight_shape))


LAYERS = {name: placed(Convolution, **options) for name, options in CONVOLUTIONS.items()} | {
    name: placed(Linear, **options) for name, options in LINEARS.items()
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
cases = given(clients=st.integers(1, 3), batch=st.integers(1, 23), seed=st.integers(0, 2**31))


@pytest.fixture(autouse=True)
def compiler():
    if reason := obstacle():
        pytest.skip(reason)


def end_of(layer):
    bias = 0 if layer.bias_at is None else layer.weight_shape[0]
    return layer.weight_at + math.prod(layer.weight_shape) + bias


def plainly(layer, own, inputs):
    weight = own[layer.weight_at :][: math.prod(layer.weight_shape)].view(layer.weight_shape)
    bias = None if layer.bias_at is None else own[layer.bias_at :][: len(weight)]
    if isinstance(layer, Linear):
        outputs = F.linear(inputs.flatten(1), weight, bias)
        return outputs.relu() if layer.relu else outputs
    outputs = F.conv2d(inputs, weight, bias, padding=layer.padding)
    return F.max_pool2d(outputs.relu() if layer.relu else outputs, layer.pool)


def reference(layers, weights, inputs, gradient):
    weights, inputs = weights.double().requires_grad_(), inputs.double().requires_grad_()
    outputs = []
    for own, share in zip(weights, inputs.chunk(len(weights)), strict=True):
        for layer in layers:
            share = plainly(layer, own, share)
        outputs.append(share)
    outputs = torch.cat(outputs)
    gradients = torch.autograd.grad(outputs, (weights, inputs), gradient.double())
    return [result.detach().float() for result in (outputs, *gradients)]


def in_c(layers, weights, inputs, gradient):
    weights, inputs = weights.clone().requires_grad_(), inputs.clone().requires_grad_()
    destination = torch.zeros_like(weights)
    outputs = run_layers(layers, Stack(weights, destination), inputs)
    return [outputs.detach(), destination, *torch.autograd.grad(outputs, inputs, gradient)]


def draw(layers, clients, batch, seed, whole=False):
    """Weights, inputs and the outputs' gradient. Small whole numbers sum exactly, and often tie."""
    first, last = layers[0], layers[-1]
    shapes = (
        (clients, end_of(last)),
        (clients * batch, *((first.inputs,) if isinstance(first, Linear) else first.image)),
        (clients * batch, *((last.outputs,) if isinstance(last, Linear) else last.output_shape)),
    )
    generator = torch.Generator().manual_seed(seed)
    if whole:
        return [torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@each_layer
@settings(max_examples=8)
@cases
def test_outputs_and_gradients_match_pytorch(layer, clients, batch, seed):
    case = draw([layer], clients, batch, seed)
    assert_near(in_c([layer], *case), reference([layer], *case))


@each_layer
@settings(max_examples=8)
@cases
def test_ties_and_zeros_fall_as_in_pytorch(layer, clients, batch, seed):
    case = draw([layer], clients, batch, seed, whole=True)
    torch.testing.assert_close(in_c([layer], *case), reference([layer], *case), rtol=0, atol=0)


@each_layer
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31))
def test_nan_reaches_the_same_outputs_and_no_other_client(layer, seed):
    weights, inputs, gradient = draw([layer], 3, 2, seed, whole=True)
    inputs[2].view(-1)[seed % inputs[2].numel()] = math.nan
    outputs, by_weights, by_inputs = in_c([layer], weights, inputs, gradient)
    expected = reference([layer], weights, inputs, gradient)
    torch.testing.assert_close(outputs, expected[0], equal_nan=True)
    torch.testing.assert_close(by_inputs, expected[2])
    # A dense pass also multiplies the NaN by the losers' zero gradient; nothing else may differ.
    finite = expected[1].isfinite()
    assert finite[[0, 2]].all()
    torch.testing.assert_close(by_weights[finite], expected[1][finite])


@each_layer
def test_a_nan_weight_poisons_its_own_client(layer):
    weights, inputs, gradient = draw([layer], 2, 3, seed=0)
    weights[0, layer.weight_at] = math.nan
    outputs, *_ = in_c([layer], weights, inputs, gradient)
    assert outputs[:3, 0].isnan().all()
    assert outputs[3:].isfinite().all()


@each_layer
def test_padding_without_gradient_leaves_a_short_batch_unchanged(layer):
    weights, inputs, gradient = draw([layer], 1, 7, seed=1)
    gradient[3:] = 0
    padded = in_c([layer], weights, inputs, gradient)
    assert torch.equal(padded[1], in_c([layer], weights, inputs[:3], gradient[:3])[1])


@each_layer
def test_a_client_gets_the_same_bits_in_any_stack(layer):
    weights, inputs, gradient = draw([layer], 3, 4, seed=2)
    outputs, by_weights, by_inputs = in_c([layer], weights, inputs, gradient)
    alone = in_c([layer], weights[1:2], inputs[4:8], gradient[4:8])
    torch.testing.assert_close(
        [outputs[4:8], by_weights[1:2], by_inputs[4:8]], alone, rtol=0, atol=0
    )
    assert torch.equal(run_layers([layer], Stack(weights), inputs), outputs)


@each_layer
@pytest.mark.parametrize(("momentum", "weight_decay"), [(0, 0), (0.9, 0.1)])
def test_the_fused_update_is_sgd(layer, momentum, weight_decay):
    weights, inputs, gradient = draw([layer], 2, 6, seed=3)
    expected = weights.clone()
    options = {"lr": 0.01, "momentum": momentum, "weight_decay": weight_decay}
    optimizer = torch.optim.SGD([expected], **options)
    velocity = torch.zeros_like(weights) if momentum else None
    stack = Stack(weights.requires_grad_(), velocity=velocity, **options)
    for _ in range(2):
        _, expected.grad, by_inputs = reference([layer], expected.clone(), inputs, gradient)
        optimizer.step()
        source = inputs.clone().requires_grad_()
        assert_near(
            torch.autograd.grad(run_layers([layer], stack, source), source, gradient), [by_inputs]
        )
    assert_near([weights.detach()[:, 1:]], [expected[:, 1:]])


def test_layers_chain_and_skip_the_gradient_that_nobody_needs():
    layers = [placed(Convolution, **CONVOLUTIONS["planar"])]
    layers.append(placed(Linear, end_of(layers[0]), inputs=16 * 5 * 4, outputs=10))
    weights, inputs, gradient = draw(layers, 2, 5, seed=4)
    expected = reference(layers, weights, inputs, gradient)
    assert_near(in_c(layers, weights, inputs, gradient), expected)

    destination = torch.zeros_like(weights)
    outputs = run_layers(layers, Stack(weights.requires_grad_(), destination), inputs)
    torch.autograd.grad(outputs, weights, gradient, allow_unused=True)
    assert_near([destination], [expected[1]])


@each_layer
def test_arrays_that_do_not_fit_are_refused(layer):
    weights, inputs, _ = draw([layer], 2, 2, seed=5)
    short = weights[:, :-1].contiguous()
    for own, batch in [(short, inputs), (weights, inputs[:3]), (weights, inputs.double())]:
        with pytest.raises(ValueError, match="cannot take"):
            run_layers([layer], Stack(own), batch)
