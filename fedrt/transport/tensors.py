"""Flat buffers between ranks, with only the calls that both NCCL and Gloo have.

There are no tags and no receives from any source: the control channel announces every buffer, and
both ends post theirs in the same order.
"""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

# A lost peer is noticed by the control channel. This only has to outlast a busy one.
PATIENCE = timedelta(days=7)


class TensorLink:
    def __init__(
        self, store: dist.Store, rank: int, ranks: int, backend: str, device: torch.device
    ) -> None:
        self.bytes = 0
        """Handed to torch.distributed or taken from it."""
        self.device = device
        # Gloo carries only CPU tensors, so a GPU's are staged through pinned memory.
        self.carrier = device if backend == "nccl" else torch.device("cpu")
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
        # NCCL connects a pair at its first transfer, which must not be a timed one.
        for peer in range(1, ranks) if rank == 0 else [0]:
            if rank == 0:
                self.send(peer, [torch.zeros(1, dtype=torch.uint8)])
            else:
                self.receive(peer, [1])

    def send(self, peer: int, buffers: Sequence[Tensor]) -> None:
        # A download that is shared by several clients is staged once.
        staged = {id(buffer): buffer for buffer in buffers}
        for key, buffer in staged.items():
            if buffer.device != self.carrier:
                staged[key] = self._allocate(buffer.numel()).copy_(buffer)
        self._finish([dist.isend(staged[id(b)], peer) for b in buffers if b.numel()], buffers)

    def receive(self, peer: int, sizes: Sequence[int]) -> list[Tensor]:
        buffers = [self._allocate(size) for size in sizes]
        self._finish([dist.irecv(buffer, peer) for buffer in buffers if buffer.numel()], buffers)
        return buffers

    def close(self) -> None:
        dist.destroy_process_group()

    def _allocate(self, size: int) -> Tensor:
        pinned = self.carrier != self.device
        return torch.empty(size, dtype=torch.uint8, device=self.carrier, pin_memory=pinned)

    def _finish(self, transfers: Sequence[dist.Work | None], buffers: Sequence[Tensor]) -> None:
        for transfer in filter(None, transfers):
            transfer.wait()
        # NCCL's wait holds back the stream but not the host, whose clock is read next.
        if self.carrier.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.bytes += sum(buffer.numel() for buffer in buffers)
