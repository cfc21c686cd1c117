"""Flat buffers between ranks, with only the calls that both NCCL and Gloo have.

There are no tags and no receives from any source: the control channel announces every buffer, and
both ends post theirs in the same order.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedrt.transport.guard import Guard

# The guard and the control channel notice a fault. This only has to outlast a busy coordinator.
PATIENCE = timedelta(days=7)
LEADER = 1
"""The worker that stands for the crew toward the coordinator."""
NCCL_DEFAULTS = {
    # A bound GPU would switch this on in torch 2.6 and 2.7.0, where it can hang.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",
    # That transfers run in the order of their posting is what we count on.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}


class TensorLink:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: int,
        backend: str,
        device: torch.device,
        guard: Guard,
    ) -> None:
        self.bytes = 0
        """Handed to torch.distributed or taken from it."""
        self.rank, self.ranks, self.guard = rank, ranks, guard
        self.device, self.carrier = device, _carrier(backend, device)
        self.others = [other for other in range(ranks) if other != rank]
        for name, value in NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        with guard.handshake(backend, self.others):
            dist.init_process_group(
                backend, None, PATIENCE, ranks, rank, store, device_id=_bound(self.carrier)
            )
        # NCCL connects each direction of a pair at its first use, which must not be a timed one.
        for peer in self.others if rank == 0 else [0]:
            with guard.handshake(backend, [peer]):
                byte = self._allocate(1).zero_()
                for post in (dist.isend, dist.irecv) if rank == 0 else (dist.irecv, dist.isend):
                    _finish([post(byte, peer)], self.carrier)

    def send(self, peer: int, buffers: Sequence[Tensor]) -> None:
        # A download that is shared by several clients is staged once.
        staged = {id(buffer): buffer for buffer in buffers}
        for key, buffer in staged.items():
            if buffer.device != self.carrier:
                staged[key] = self._allocate(buffer.numel()).copy_(buffer)
        size, step = sum(buffer.numel() for buffer in buffers), ("send tensors to", [peer])
        # A reply waits while the coordinator is busy. Its deadline is kept at that end.
        with self.guard.deadline(*step, size) if peer else self.guard.errors(*step):
            _finish([dist.isend(staged[id(b)], peer) for b in buffers if b.numel()], self.carrier)
        self.bytes += size

    def expect(self, peer: int, sizes: Sequence[int]) -> Callable[[], list[Tensor]]:
        """Starts to receive in the background. The function that it returns waits for the end."""
        buffers, step = [self._allocate(size) for size in sizes], ("receive tensors from", [peer])
        with self.guard.deadline(*step):
            transfers = [dist.irecv(buffer, peer) for buffer in buffers if buffer.numel()]

        def wait() -> list[Tensor]:
            with self.guard.deadline(*step, sum(sizes)):
                _finish(transfers, self.carrier)
            self.bytes += sum(sizes)
            return buffers

        return wait

    def close(self) -> None:
        with contextlib.closing(self.guard), self.guard.deadline("part from", self.others):
            dist.destroy_process_group()

    def _allocate(self, size: int) -> Tensor:
        pinned = self.carrier != self.device
        return torch.empty(size, dtype=torch.uint8, device=self.carrier, pin_memory=pinned)


class Crew:
    """The workers as a group for collectives.

    The coordinator is no member, but must make it too: NCCL splits a group off the whole.
    """

    def __init__(self, link: TensorLink, backend: str) -> None:
        self.carrier, self.guard = _carrier(backend, link.device), link.guard
        members = list(range(LEADER, link.ranks))
        self.others = [rank for rank in members if rank != link.rank]
        with self.guard.handshake(backend, link.others):
            self.group: Any = dist.new_group(
                members, PATIENCE, backend, device_id=_bound(self.carrier)
            )
        if link.rank in members:
            self.reduce(self.broadcast(torch.zeros(1)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's tensor. The others pass an empty one of its size."""
        return self._together(dist.broadcast, tensor, "share a download with")

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum on the leader, and scraps elsewhere. It may overwrite `tensor`."""
        return self._together(dist.reduce, tensor, "sum uploads with")

    def _together(self, collective: Callable[..., Any], tensor: Tensor, action: str) -> Tensor:
        tensor = tensor.to(self.carrier).contiguous()
        with self.guard.deadline(action, self.others, tensor.nbytes):
            _finish([collective(tensor, LEADER, group=self.group)], self.carrier)
        return tensor


def _finish(transfers: Sequence[dist.Work | None], carrier: torch.device) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()
    # NCCL holds back the stream but not the host, whose clock is read next.
    if carrier.type == "cuda":
        torch.cuda.current_stream().synchronize()


def _bound(carrier: torch.device) -> torch.device | None:
    """Left alone, NCCL takes the GPU of LOCAL_RANK, which is not always the rank's own."""
    return carrier if carrier.type == "cuda" else None


def _carrier(backend: str, device: torch.device) -> torch.device:
    """Gloo sends only CPU tensors, so a GPU's are staged."""
    return device if backend == "nccl" else torch.device("cpu")
