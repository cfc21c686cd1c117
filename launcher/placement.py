"""Seats ranks on GPUs and cores, as a pure function of the hosts."""

import contextlib
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fedrt.base.errors import InputError
from fedrt.runtime.placement import Placement, Seat


@dataclass(frozen=True)
class Host:
    name: str
    cores: Sequence[int]
    """Those that this process may run on."""
    quota: int
    """How many of them it may keep busy."""
    gpus: int
    gpus_shareable: bool = False
    """Whether NCCL has been told to accept several ranks on one GPU."""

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
        quota = min(len(cores), cpu_quota(Path("/sys/fs/cgroup"), _own_cgroup()) or len(cores))
        shareable = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        return Host(socket.gethostname(), cores, quota, gpus, shareable)

    def default_workers(self, cohort: int) -> int:
        # With several GPUs the coordinator takes one, and trains on it too.
        return max(min(self.gpus, cohort) - 1, 1) if self.gpus else min(self.quota, cohort)


def place(hosts: Sequence[tuple[Host, int]]) -> Placement:
    """`hosts` has each host with its number of ranks, in the order of the ranks."""
    alone = sum(ranks for _, ranks in hosts) == 1
    gpu_each = all(
        host.gpus >= ranks or (host.gpus and host.gpus_shareable) for host, ranks in hosts
    )
    if len({bool(host.gpus) for host, _ in hosts}) > 1:
        raise InputError("Some hosts have GPUs and some have none. Set device=cpu, or drop hosts.")
    seats: list[Seat] = []
    shares = []
    for host, trainers in hosts:
        if not seats and not (alone or gpu_each):
            seats.append(Seat(host.name, "cpu", (), trains=False))
            trainers -= 1
        for index in range(trainers):
            share = len(host.cores) // trainers
            # Under a quota, other jobs use the same cores, and the kernel balances them better.
            pinned = not alone and host.quota == len(host.cores)
            cores = tuple(host.cores[index * share : (index + 1) * share]) if pinned else ()
            device = f"cuda:{index % host.gpus}" if host.gpus else "cpu"
            seats.append(Seat(host.name, device, cores, trains=True))
            shares.append(max(host.quota // trainers, 1))
    return Placement(tuple(seats), None if alone else "nccl" if gpu_each else "gloo", min(shares))


def cpu_quota(root: Path, group: str) -> int | None:
    """The tightest limit, in cores, of a control group and those above it."""
    limits = []
    folder = root / group.lstrip("/")
    files = [[own / "cpu.max"] for own in (folder, *folder.parents) if own.is_relative_to(root)]
    files.append([root / "cpu" / "cpu.cfs_quota_us", root / "cpu" / "cpu.cfs_period_us"])
    for paths in files:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits, default=None)


def _own_cgroup() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                return line.removeprefix("0::")
    return ""
