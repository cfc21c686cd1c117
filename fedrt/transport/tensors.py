"""Flat buffers between ranks, with only the calls that both NCCL and Gloo have.

There are no tags and no receives from any source: the control channel announces every buffer, and
both ends post theirs in the same order.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedrt.base.errors import link_errors

# A lost peer is noticed by the control channel. This only has to outlast a busy one.
PATIENCE = timedelta(days=7)
LEADER = 1
"""The worker that stands for the crew toward the coordinator."""


class TensorLink:
    def __init__(
        self, store: dist.Store, rank: int, ranks: int, backend: str, device: torch.device
    ) -> None:
        self.bytes = 0
        """Handed to torch.distributed or taken from it."""
        self.device, self.carrier = device, _carrier(backend, device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
        # NCCL connects each direction of a pair at its first use, which must not be a timed one.
        if rank == 0:
            for peer in range(1, ranks):
                self.send(peer, [torch.zeros(1, dtype=torch.uint8)])
                self.expect(peer, [1])()
        else:
            self.send(0, self.expect(0, [1])())

    def send(self, peer: int, buffers: Sequence[Tensor]) -> None:
        # A download that is shared by several clients is staged once.
        staged = {id(buffer): buffer for buffer in buffers}
        for key, buffer in staged.items():
            if buffer.device != self.carrier:
                staged[key] = self._allocate(buffer.numel()).copy_(buffer)
        with link_errors(RuntimeError):
            transfers = [dist.isend(staged[id(b)], peer) for b in buffers if b.numel()]
        self._finish(transfers, buffers)

    def expect(self, peer: int, sizes: Sequence[int]) -> Callable[[], list[Tensor]]:
        """Starts to receive in the background. The function that it returns waits for the end."""
        buffers = [self._allocate(size) for size in sizes]
        with link_errors(RuntimeError):
            transfers = [dist.irecv(buffer, peer) for buffer in buffers if buffer.numel()]

        def wait() -> list[Tensor]:
            self._finish(transfers, buffers)
            return buffers

        return wait

    def close(self) -> None:
        dist.destroy_process_group()

    def _allocate(self, size: int) -> Tensor:
        pinned = self.carrier != self.device
        return torch.empty(size, dtype=torch.uint8, device=self.carrier, pin_memory=pinned)

    @link_errors(RuntimeError)
    def _finish(self, transfers: Sequence[dist.Work | None], buffers: Sequence[Tensor]) -> None:
        for transfer in filter(None, transfers):
            transfer.wait()
        # NCCL's wait holds back the stream but not the host, whose clock is read next.
        if self.carrier.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.bytes += sum(buffer.numel() for buffer in buffers)


class Crew:
    """The workers as a group for collectives. The coordinator, which may lack a GPU, stays out."""

    def __init__(self, ranks: int, backend: str, device: torch.device) -> None:
        self.carrier = _carrier(backend, device)
        self.group: Any = dist.new_group(
            list(range(LEADER, ranks)), PATIENCE, backend, use_local_synchronization=True
        )
        self.reduce(self.broadcast(torch.zeros(1)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's tensor. The others pass an empty one of its size."""
        tensor = tensor.to(self.carrier)
        with link_errors(RuntimeError):
            dist.broadcast(tensor, LEADER, self.group)
        return tensor

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum on the leader, and scraps elsewhere. It may overwrite `tensor`."""
        tensor = tensor.to(self.carrier).contiguous()
        with link_errors(RuntimeError):
            dist.reduce(tensor, LEADER, group=self.group)
        return tensor


def _carrier(backend: str, device: torch.device) -> torch.device:
    """Gloo sends only CPU tensors, so a GPU's are staged."""
    return device if backend == "nccl" else torch.device("cpu")
