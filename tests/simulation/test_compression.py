import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedrt import FedAvg, InputError, Mean, Weights
from fedrt.simulation.compression import Half, Qsgd, Sign, TopK
from fedrt.transport.packing import pack
from tests.support import Vector, constant_clients, final


def weights(values):
    return Weights.of(Vector(len(values))).like(torch.as_tensor(values, dtype=torch.float32))


def through(code, original, seed=0):
    coded = code.upload(original, {}, np.random.default_rng(seed))
    return code.receive(coded, lambda _: original.layout).flat, pack(coded).size


@pytest.mark.parametrize(
    ("code", "expected", "size"),
    [
        (Half(), [1, -3, 0.0999755859375, 2], 4 * 2),
        (TopK(ratio=0.5), [0, -3, 0, 2], 2 * (4 + 4)),
        (Sign(), [1.525, -1.525, 1.525, 1.525], 1 + 4),
    ],
)
def test_values_and_sizes_by_hand(code, expected, size):
    values, found = through(code, weights([1, -3, 0.1, 2]))
    assert (values.tolist(), found) == (pytest.approx(expected), size)


@given(st.integers(1, 70), st.sampled_from([2, 4, 8]), st.integers(1, 40), st.sampled_from([0, 1]))
def test_qsgd_rounds_to_a_neighbouring_level(size, bits, bucket, scale):
    original = scale * torch.randn(size, generator=torch.Generator().manual_seed(size))
    values, found = through(Qsgd(bits=bits, bucket=bucket), weights(original))
    assert found == -(-size * bits // 8) + 4 * -(-size // bucket)
    for own, truth in zip(values.split(bucket), original.split(bucket), strict=True):
        assert (own - truth).abs().max() <= truth.abs().max() / (2 ** (bits - 1) - 1) * 1.0001


def test_qsgd_is_unbiased():
    original = torch.tensor([1, -0.3, 0.05, 0.5])
    draws = through(Qsgd(bits=2, bucket=4), weights(original.repeat(20_000)))[0].view(-1, 4)
    assert set(draws.unique().tolist()) == {-1, 0, 1}
    # The standard error is at most 0.5 / sqrt(20,000) = 0.0035.
    torch.testing.assert_close(draws.mean(0), original, atol=0.014, rtol=0)


def test_buffers_travel_whole():
    original = Weights.of(nn.BatchNorm1d(2)) + 0.1
    assert torch.equal(through(TopK(ratio=0.01), original)[0][4:], original.buffers.flat)


class Constant(FedAvg):
    async def client(self, device, model):
        return {"update": Mean(model.like(torch.tensor([3.0, 2.0])))}


@pytest.mark.parametrize(("feedback", "expected"), [(False, [9, 0]), (True, [9, 4])])
def test_error_feedback_sends_later_what_was_left_out(train, feedback, expected):
    # With it, the upload is chosen from (3, 2), then (3, 4), then (6, 2).
    code = {"name": "topk", "ratio": 0.5, "error_feedback": feedback}
    settings = constant_clients(1) | {"model": lambda: Vector(2), "rounds": 3}
    assert final(train(algorithm=Constant, compression=code, **settings)).tolist() == expected


def test_a_sparse_download_is_the_change_from_the_devices_copy(train):
    class Echo(FedAvg):
        def server(self, fed):
            fed.record(seen=fed.ask(self.client, fed.sample(), model=fed.model)["seen"][0])
            fed.model += fed.model.like(torch.tensor([3.0, 2.0, 0.0, 0.0]))

        async def client(self, device, model):
            return {"seen": model.flat[:2].tolist()}

    code = {"name": "topk", "ratio": 0.25, "direction": "down"}
    settings = constant_clients(1) | {"model": lambda: Vector(4, 1.0), "rounds": 4}
    records = train(algorithm=Echo, compression=code, workers=1, **settings).rounds
    assert [record["seen"] for record in records] == [[1, 1], [4, 1], [4, 5], [10, 5]]
    assert [record["bytes"]["payload_down"] for record in records] == [16, 8, 8, 8]


def test_topk_cuts_the_bytes_that_really_cross(train):
    settings = {"rounds": 1, "workers": 2, "local": {"steps": 1}}
    code = {"name": "topk", "ratio": 0.01, "error_feedback": False}
    whole, cut = (train(compression=own, **settings).rounds[0]["bytes"] for own in ("none", code))
    saved = whole["payload_up"] - cut["payload_up"]
    assert whole["payload_up"] > 40 * cut["payload_up"]
    assert whole["tensor"] - cut["tensor"] == saved
    if sys.platform == "linux":
        assert whole["kernel"] - cut["kernel"] > 0.99 * saved


@pytest.mark.parametrize("name", ["fp16", "qsgd", "topk", "sign"])
def test_each_code_learns_in_both_directions(train, name):
    code = {"name": name, "direction": "both"} | ({"ratio": 0.1} if name == "topk" else {})
    result = train(model="linear", rounds=8, compression=code)
    assert result.summary["final_accuracy"] > 85
    assert result.rounds[-1]["bytes"]["payload_down"] <= 10 * 650 * 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algorithm": "fedme", "compression": "topk"}, "upload models, not changes"),
        ({"algorithm": "subfedavg", "compression": "fp16"}, "bare tensor"),
        ({"transfer": "pooled", "compression": "fp16"}, "must see each upload"),
        (
            {"compression": {"name": "sign", "direction": "down", "error_feedback": False}},
            "destroy",
        ),
    ],
)
def test_what_cannot_be_compressed_is_refused(train, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        train(rounds=1, **settings)
