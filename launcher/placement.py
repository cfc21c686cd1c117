"""Seats ranks on GPUs and cores, as a pure function of the hosts."""

import math
import os
import socket
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from fedrt.base.errors import InputError
from fedrt.base.limits import cpu_quota
from fedrt.runtime.placement import Placement, Seat


@dataclass(frozen=True)
class Host:
    """A host as one rank sees it. A launcher may give each rank its own cores or GPUs."""

    name: str
    cores: Sequence[int]
    """Those that this process may run on."""
    quota: int
    """How many of them it may keep busy."""
    gpus: int
    gpus_shareable: bool = False
    """Whether NCCL has been told to accept several ranks on one GPU."""
    visible: str = ""
    """Which GPUs those are, as CUDA_VISIBLE_DEVICES names them."""
    node: str = ""
    """torchrun's number for the host, whose name need not be unique."""
    gpu_bytes: int = 0
    """The memory of its smallest GPU."""

    @staticmethod
    def here(device: str) -> "Host":
        """Counting GPUs does not start CUDA, and honours CUDA_VISIBLE_DEVICES."""
        gpus = 0 if device == "cpu" else torch.cuda.device_count()
        if device == "cuda" and not gpus:
            raise InputError(
                "device=cuda, but PyTorch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES, "
                "or set device=cpu."
            )
        affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
        cores = sorted(affinity(0))
        quota = min(len(cores), cpu_quota() or len(cores))
        shareable = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        visible, node = os.environ.get("CUDA_VISIBLE_DEVICES", ""), os.environ.get("GROUP_RANK", "")
        return Host(socket.gethostname(), cores, quota, gpus, shareable, visible, node)

    @property
    def pinnable(self) -> Sequence[int]:
        """Under a quota, other jobs use the same cores, and the kernel balances them better."""
        return self.cores if self.quota == len(self.cores) else ()

    def measured(self) -> "Host":
        """With `gpu_bytes`. This starts CUDA, but takes no memory on any GPU."""
        try:
            sizes = [torch.cuda.get_device_properties(n).total_memory for n in range(self.gpus)]
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            raise InputError(
                f"{self.name} has GPUs, but PyTorch cannot start CUDA. Install the build of "
                f"PyTorch that suits its driver, or set device=cpu. ({error})"
            ) from error
        return replace(self, gpu_bytes=int(min(sizes, default=0)))

    def default_workers(self, cohort: int) -> int:
        # The coordinator takes a GPU, so that it sums there, and trains on it too.
        return min(self.gpus, cohort) - 1 if self.gpus else min(self.quota, cohort)


def place(hosts: Sequence[tuple[Host, int]]) -> Placement:
    """`hosts` has each host with its number of ranks, in the order of the ranks."""
    ranks = [host for host, count in hosts for _ in range(count)]
    alone = len(ranks) == 1
    gpu_each = all(
        host.gpus >= count or (host.gpus and host.gpus_shareable)
        for host, (_, count) in zip(ranks, _turns(map(_gpus_of, ranks)), strict=True)
    )
    seats = [] if alone or gpu_each else [Seat(ranks[0].name, "cpu", (), trains=False)]
    trainers = ranks[len(seats) :]
    names = {bool(host.gpus): host.name for host in trainers}
    if len(names) > 1:
        raise InputError(
            f"{names[True]} has GPUs and {names[False]} has none. Set device=cpu, or drop a host."
        )
    shares, memories = [], []
    turns = _turns(map(_gpus_of, trainers)), _turns(map(_cores_of, trainers))
    for host, (gpu, sharers), (turn, count) in zip(trainers, *turns, strict=True):
        share = len(host.cores) // count
        cores = () if alone else tuple(host.pinnable[turn * share : (turn + 1) * share])
        device = f"cuda:{gpu % host.gpus}" if host.gpus else "cpu"
        seats.append(Seat(host.name, device, cores, trains=True))
        shares.append(max(host.quota // count, 1))
        memories += [host.gpu_bytes // math.ceil(sharers / host.gpus)] if host.gpus else []
    backend = None if alone else "nccl" if gpu_each else "gloo"
    return Placement(tuple(seats), backend, min(shares), min(memories, default=None))


def gpu_names(count: int) -> list[str]:
    """This process's first GPUs, as a child's CUDA_VISIBLE_DEVICES must name them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _gpus_of(host: Host) -> Hashable:
    return host.name, host.node, host.visible


def _cores_of(host: Host) -> Hashable:
    return host.name, host.node, tuple(host.cores)


def _turns(resources: Iterable[Hashable]) -> list[tuple[int, int]]:
    """For each rank, its place among those that share its resource, and their number."""
    counts: Counter[Hashable] = Counter()
    places = []
    for resource in resources:
        places.append((counts[resource], resource))
        counts[resource] += 1
    return [(place, counts[resource]) for place, resource in places]
