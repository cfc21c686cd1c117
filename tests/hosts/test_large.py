import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import fedrt
from fedrt.base.limits import memory_bytes
from fedrt.transport.guard import Guard
from fedrt.transport.link import announcement, expect, send_buffers
from fedrt.transport.meeting import use_interface_of
from fedrt.transport.packing import Message, pack, unpack
from fedrt.transport.tensors import TensorLink
from tests.hosts.jobs import ROOT

CPU = torch.device("cpu")


@pytest.mark.skipif(
    min(psutil.virtual_memory().available, memory_bytes()) < 6 * 2**30, reason="Needs 6 GiB."
)
def test_a_tensor_past_2_gib_arrives_whole(launch, tmp_path):
    count, piece = 2**28 + 2**20, 2**20
    announced = announcement(Message({}, [pack(torch.empty(count, dtype=torch.int64))]))

    def link(rank):
        use_interface_of("127.0.0.1")
        store = dist.FileStore(str(tmp_path / "store"), 2)
        return TensorLink(store, rank, 2, "gloo", CPU, Guard(rank, 30, print))

    def send():
        tensors = link(0)
        send_buffers(tensors, 1, Message({}, [pack(torch.arange(count))]))
        tensors.expect(1, [1])()

    def receive():
        tensors = link(1)
        arrived = unpack(expect(tensors, 0, announced)().packets[0], None, CPU)
        tensors.send(0, [torch.zeros(1, dtype=torch.uint8)])
        assert arrived.nbytes == 8 * count > 2**31
        for start in range(0, count, piece):
            assert arrived[start : start + piece].equal(torch.arange(start, start + piece))

    ends = [launch(send, tmp_path), launch(receive, tmp_path)]
    assert [end.wait() for end in ends] == [0, 0]


class Allocations(TorchDispatchMode):
    """Collects the large storages behind operators' results, views included."""

    def __init__(self, large):
        super().__init__()
        self.large, self.storages = large, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.untyped_storage().nbytes() >= self.large:
            # Kept, so that no address is used twice.
            self.storages[result.untyped_storage().data_ptr()] = result
        return result


def test_frozen_parameters_are_neither_sent_nor_stacked(tmp_path):
    frozen, watch = 2048 * 2048 * 4, Allocations(large=2048 * 2048 * 4)

    class Watched(fedrt.FedAvg):
        def server(self, fed):
            with watch:
                super().server(fed)

    result = fedrt.run(
        model=f"{ROOT / 'examples' / 'adapter.py'}:adapted",
        algorithm=Watched,
        cohort=3,
        rounds=1,
        local={"epochs": 1},
        engine={"name": "stacked", "stack": 3, "kernel": "torch"},
        device="cpu",
        workers=0,
        quiet=True,
        out=tmp_path / "run",
    )
    # Two adapters of rank 4, from 64 and from 2048 features, and a head of 10 classes.
    trained = 4 * (64 + 2048) + 4 * (2048 + 2048) + 2048 * 10 + 10
    (record,) = result.rounds
    assert record["bytes"]["payload_down"] == record["bytes"]["payload_up"] == 3 * 4 * trained
    assert [own.untyped_storage().nbytes() for own in watch.storages.values()] == [frozen]
    kept = (tmp_path / "run" / "checkpoints").rglob("*")
    assert 0 < sum(file.stat().st_size for file in kept) < frozen / 4
    saved = safetensors.torch.load_file(tmp_path / "run" / "model.safetensors")
    assert saved["3.layer.weight"].nbytes == frozen
    assert saved["3.up.weight"].any()
