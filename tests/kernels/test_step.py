import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fedrt.engine.kernels import Source, cross_entropy, descend

sizes = st.integers(1, 37)


@given(
    shape=st.tuples(st.integers(1, 5), sizes, sizes),
    count=sizes,
    last=st.booleans(),
    dtype=st.sampled_from([torch.uint8, torch.float32]),
)
def test_gather_normalises_the_chosen_rows(shape, count, last, dtype):
    torch.manual_seed(count)
    images, rows = torch.randint(256, (7, *shape)).to(dtype), torch.randint(7, (count,))
    scale, shift = torch.rand(shape[0]) / 99, torch.randn(shape[0])
    batch = Source(images, torch.arange(7), scale, shift).gather(rows, channels_last=last)
    torch.testing.assert_close(batch, images[rows] * scale.view(-1, 1, 1) + shift.view(-1, 1, 1))
    assert (batch.permute(0, 2, 3, 1) if last else batch).is_contiguous()


@pytest.mark.parametrize("index", [-1, 2])
def test_rows_and_labels_out_of_range_are_refused(index):
    images, one = torch.zeros(2, 1, 3, 3, dtype=torch.uint8), torch.ones(1)
    with pytest.raises(IndexError):
        Source(images, torch.arange(2), one, one).gather(torch.tensor([0, index]), False)
    with pytest.raises(IndexError):
        cross_entropy(torch.zeros(1, 2), torch.tensor([index]))


@given(count=sizes, classes=sizes, spread=st.sampled_from([0, 1, 300]), poisoned=st.booleans())
def test_cross_entropy_matches_pytorch(count, classes, spread, poisoned):
    torch.manual_seed(count)
    logits, labels = torch.randn(count, classes) * spread, torch.randint(classes, (count,))
    if poisoned:
        logits[0, count % classes] = math.nan
    logits.requires_grad_()
    gradient = torch.rand(count)
    ours, theirs = (
        (losses, *torch.autograd.grad(losses, logits, gradient))
        for losses in (
            cross_entropy(logits, labels),
            F.cross_entropy(logits, labels, reduction="none"),
        )
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@given(size=sizes, momentum=st.sampled_from([0, 0.9]), weight_decay=st.sampled_from([0, 0.1]))
def test_descend_is_sgd(size, momentum, weight_decay):
    torch.manual_seed(size)
    weights = torch.randn(3, size + 2)[:, :size]
    expected = weights.clone()
    options = {"lr": 0.1, "momentum": momentum, "weight_decay": weight_decay}
    optimizer = torch.optim.SGD([expected], **options)
    velocity = torch.zeros(3, size) if momentum else None
    for _ in range(3):
        expected.grad = torch.randn(3, size)
        descend(weights, expected.grad, velocity, **options)
        optimizer.step()
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize(
    "gradient", [torch.zeros(2, 4), torch.zeros(2, 3).double(), torch.zeros(3, 2).t()]
)
def test_descend_refuses_arrays_unlike_the_weights(gradient):
    with pytest.raises(ValueError, match="expected"):
        descend(torch.zeros(2, 3), gradient, None, lr=1)
