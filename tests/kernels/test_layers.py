"""The C layers against PyTorch's operators, one client at a time and in double precision."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrt.engine.kernels import Chain, Convolution, Linear, Source, stack_of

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


def in_c(layers, weights, inputs, gradient, propagate=True, frozen=0):
    chain, by_weights = Chain(layers), torch.zeros_like(weights)
    outputs, kept = chain.forward(weights, inputs, keep=True)
    by_inputs = chain.backward(weights, kept, gradient, by_weights, propagate, frozen)
    return [outputs, by_weights, by_inputs]


def draw(layers, clients, batch, seed, whole=False):
    """Weights, inputs and the outputs' gradient. Small whole numbers sum exactly, and often tie."""
    first, last = layers[0], layers[-1]
    shapes = (
        (clients, end_of(last)),
        (clients * batch, *first.input_shape),
        (clients * batch, *last.output_shape),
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
    # Which pixel wins a window that holds NaN is left open.
    others = [0, 1, 3, 4, 5]
    torch.testing.assert_close(by_inputs[others], expected[2][others])
    torch.testing.assert_close(by_weights[[0, 2]], expected[1][[0, 2]])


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
    assert torch.equal(Chain([layer]).forward(weights, inputs, keep=False)[0], outputs)


@settings(max_examples=40)
@given(
    inputs=st.integers(1, 150),
    outputs=st.integers(1, 45),
    relu=st.booleans(),
    batch=st.integers(1, 47),
)
def test_a_linear_layer_of_any_size_is_exact_on_whole_numbers(inputs, outputs, relu, batch):
    layer = placed(Linear, inputs=inputs, outputs=outputs, relu=relu)
    case = draw([layer], 2, batch, seed=inputs, whole=True)
    torch.testing.assert_close(in_c([layer], *case), reference([layer], *case), rtol=0, atol=0)


@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=3), momentum=st.sampled_from([0, 0.9])
)
def test_training_in_one_call_is_sgd_on_cross_entropy(sizes, momentum):
    layers = classifier()
    weights, images, _ = draw(layers, 1, 25, seed=3)
    weights /= 10
    labels, rows = torch.arange(25) % 10, torch.arange(7 * len(sizes)).flip(0).view(-1, 7)
    options = {"lr": 0.01, "momentum": momentum, "weight_decay": 0.1}

    expected = weights[0].double().requires_grad_()
    optimizer, losses = torch.optim.SGD([expected], **options), []

    def logits(own):
        return plainly(layers[1], expected, plainly(layers[0], expected, images[own].double()))

    for own, size in zip(rows, sizes, strict=True):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(logits(own[:size]), labels[own[:size]]))
        losses[-1].backward()
        optimizer.step()

    chain, source = Chain(layers), Source(images, labels, None, None)
    velocity = torch.zeros_like(weights) if momentum else None
    client = stack_of(weights, velocity=velocity, **options)
    ours = chain.train(client, None, source, rows.numpy(), np.array(sizes))
    everything = torch.arange(25)
    assert_near(
        [weights[0, 1:], ours, chain.predict(weights, source, everything)],
        [own.detach().float() for own in (expected[1:], torch.stack(losses), logits(everything))],
    )


def classifier():
    first = placed(Convolution, **CONVOLUTIONS["planar"])
    return [first, placed(Linear, end_of(first), inputs=16 * 5 * 4, outputs=10, relu=False)]


def test_layers_chain_and_skip_the_gradients_that_nobody_needs():
    layers = classifier()
    case = draw(layers, 2, 5, seed=4)
    expected = reference(layers, *case)
    assert_near(in_c(layers, *case), expected)

    _, by_weights, by_inputs = in_c(layers, *case, propagate=False, frozen=0b01)
    expected[1][:, : end_of(layers[0])] = 0
    assert_near([by_weights], [expected[1]])
    assert by_inputs is None


@each_layer
def test_arrays_that_do_not_fit_are_refused(layer):
    weights, inputs, _ = draw([layer], 2, 2, seed=5)
    short = weights[:, :-1].contiguous()
    for own, batch in [(short, inputs), (weights, inputs[:3]), (weights, inputs.double())]:
        with pytest.raises(ValueError, match="cannot take"):
            Chain([layer]).forward(own, batch, keep=False)


@pytest.mark.parametrize(
    ("row", "size", "label", "error"),
    [(1, 1, 0, IndexError), (0, 1, 10, IndexError), (0, 2, 0, ValueError), (0, 0, 0, ValueError)],
)
def test_a_plan_out_of_range_is_refused(row, size, label, error):
    layers = classifier()
    weights, images, _ = draw(layers, 1, 1, seed=6)
    source = Source(images, torch.tensor([label]), None, None)
    with pytest.raises(error):
        Chain(layers).train(stack_of(weights), None, source, np.array([[row]]), np.array([size]))
