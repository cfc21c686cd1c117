import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedrt import Mixture, Weights
from fedrt.transport.packing import Packet, pack, unpack

MODEL = Weights.of(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.double,
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    values = torch.randint(3, shape, generator=torch.Generator().manual_seed(len(shape)))
    values = values.to(draw(st.sampled_from(DTYPES)))
    return values.transpose(0, -1) if shape and draw(st.booleans()) else values


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "weights", "é"])
    | tensors()
    | st.sampled_from([MODEL, MODEL.buffers, MODEL.head, np.arange(6).reshape(2, 3).T]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers(0, 9) | st.sampled_from("ab"), inner, max_size=3)
    ),
)


def travel(value, payload=True):
    packet = pack(value, payload)
    arrived = Packet(msgpack.unpackb(msgpack.packb(packet.header)), packet.buffer.clone())
    return unpack(arrived, lambda _: MODEL.layout, torch.device("cpu"))


def plain(value):
    match value:
        case Weights():
            return value.layout, value.flat.tolist()
        case torch.Tensor() | np.ndarray():
            return value.dtype, tuple(value.shape), value.tolist()
        case dict():
            return [(key, plain(item)) for key, item in value.items()]
        case list() | tuple():
            return type(value)(map(plain, value))
    return type(value), value


@given(VALUES, st.booleans())
def test_a_value_arrives_as_it_was_sent(value, payload):
    assert plain(travel(value, payload)) == plain(value)


def test_a_mixture_arrives():
    arrived = travel(Mixture([MODEL], [1.0]))
    assert (plain(arrived.members[0]), arrived.shares) == (plain(MODEL), [1.0])


def test_payload_is_the_values_and_nothing_else():
    # 12 parameters and 5 buffer values of 4 bytes, a number of 8, and 9 bits in 2.
    message = {"model": MODEL, "count": 3, "mask": torch.ones(9, dtype=torch.bool), "name": "free"}
    assert pack(message).size == 17 * 4 + 8 + 2


def test_a_cycle_and_a_foreign_object_are_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="32 deep"):
        pack(cycle)
    with pytest.raises(TypeError, match="A set cannot be sent"):
        pack({"ids": {1}})
