import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedrt import Weights
from fedrt.plugin.layout import Layout
from fedrt.plugin.local import Local
from fedrt.runtime.scheduling import make_stacks

MODULE = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
WHOLE = Weights.of(MODULE, Layout.of(MODULE, head=["2"]))
NAMES = list(WHOLE.layout.spans)


def part(names, seed):
    values = torch.randn(WHOLE.size, generator=torch.Generator().manual_seed(seed))
    return WHOLE.like(values).where(lambda entry: entry.name in names)


def table(weights):
    return {entry.name: tensor.tolist() for entry, tensor in weights.items()}


@given(st.sets(st.sampled_from(NAMES)), st.sets(st.sampled_from(NAMES)))
def test_parts_combine_as_dicts_of_tensors_do(left, right):
    a, b = part(left, 0), part(right, 1)
    assert table(a | b) == table(a) | table(b)
    assert table(a - b) == {n: (a[n] - b[n] if n in right else a[n]).tolist() for n in left}
    assert table(a.without(b)).keys() == left - right
    shared = left & right & dict(MODULE.named_parameters()).keys()
    expected = sum((a[name] * b[name]).sum().item() for name in shared)
    assert a.dot(b).item() == pytest.approx(expected, abs=1e-5)


def test_the_named_parts():
    assert list(table(WHOLE.head)) == ["2.weight", "2.bias"]
    assert (WHOLE.body.size, WHOLE.batch_norm.size, WHOLE.buffers.size) == (17, 9, 5)


def test_an_averaged_counter_is_rounded_back_to_its_type():
    counter = (WHOLE.zeros() + 2.6).state_dict()["1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, 3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1, 1]),
        ("step", [1, 0.1, 0.01]),
        ("exponential", [1, 0.99, 0.9801]),
        ("cosine", [1, 0.75, 0.25]),
    ],
)
def test_schedules_over_three_rounds(schedule, expected):
    local = Local(lr=1, schedule=schedule)
    assert [local.in_round(round, 3).lr for round in (1, 2, 3)] == pytest.approx(expected)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 8))
def test_stacks_cover_the_cohort_with_nearly_equal_work(sizes, most):
    stacks = make_stacks(range(len(sizes)), sizes.__getitem__, most)
    assert sorted(client for stack in stacks for client in stack) == list(range(len(sizes)))
    assert len(stacks) == -(-len(sizes) // most)
    assert max(map(len, stacks)) <= most
    loads = [sum(sizes[client] for client in stack) for stack in stacks]
    assert max(loads) - min(loads) <= max(sizes) or min(map(len, stacks)) < most == max(
        map(len, stacks)
    )
