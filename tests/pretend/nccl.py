"""A stand-in for torch's C++ class of NCCL alone. torch's own Python sets it up, as on a GPU."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.pretend.machine import gpu_of
from tests.pretend.runtime import unwatched


class Nccl(dist.ProcessGroupGloo):
    """Gloo carries the bytes. NCCL's rules are kept: a GPU each, and everyone in every split."""

    Options = SimpleNamespace
    supports_splitting = True
    # torch holds only the C++ half.
    alive = []  # noqa: RUF012

    def __init__(self, store, rank, size, options, device=None):
        super().__init__(dist.PrefixStore("gloo", store), rank, size)
        self.alive.append(self)
        self.meeting, self.parent, self.gpu = store, getattr(options, "split_from", None), None
        if device is not None:
            self.eager_connect_single_device(device)

    def eager_connect_single_device(self, device):
        if self.gpu is not None:
            return
        self.gpu = device.index
        if self.parent:
            self.parent.perform_nocolor_split(device)
        self.meeting.set(str(self.rank()), os.environ["CUDA_VISIBLE_DEVICES"].split(",")[self.gpu])
        taken = {self.meeting.get(str(rank)) for rank in range(self.size())}
        if len(taken) < self.size() and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise dist.DistBackendError("NCCL error\nncclInvalidUsage: Duplicate GPU detected")

    def split(self, store, ranks, options):
        device = torch.device("cuda", self.gpu)
        self.perform_nocolor_split(device)
        return Nccl(store, ranks.index(self.rank()), len(ranks), options, device)

    def perform_nocolor_split(self, device):
        """Returns once every rank of this group has come, whether it joins the new one or not."""
        self.splits = getattr(self, "splits", 0) + 1
        self.meeting.set(f"split {self.splits} {self.rank()}", "")
        self.meeting.wait([f"split {self.splits} {rank}" for rank in range(self.size())])

    def admit(self, tensor):
        if (gpu := gpu_of(tensor)) is None:
            raise RuntimeError("No backend type associated with device type cpu")
        self.eager_connect_single_device(torch.device("cuda", gpu))
        if gpu != self.gpu:
            raise RuntimeError(f"Expected tensor on cuda:{self.gpu} but found tensor on cuda:{gpu}")

    def _set_sequence_number_for_group(self):
        pass

    def _shutdown(self):
        pass


def install(patch):
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCL2"):
        patch.setattr(c10d, name, Nccl, raising=False)
    patch.setattr(c10d, "_NCCL_AVAILABLE", True)
    # To C++, the tensors are the CPU's.
    patch.setitem(dist.Backend.backend_capability, "nccl", ["cuda", "cpu"])
    for name in ("isend", "irecv", "broadcast", "reduce"):
        patch.setattr(dist, name, _checked(getattr(dist, name)))


def _checked(transfer):
    def call(tensor, peer, group=None):
        backend = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
        if isinstance(backend, Nccl):
            backend.admit(tensor)
        elif gpu_of(tensor) is not None:
            raise RuntimeError("Gloo was given a tensor on a GPU.")
        with unwatched():
            return transfer(tensor, peer, group=group)

    return call
