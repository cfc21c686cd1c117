"""Where each rank runs, and how a process takes its place."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fedrt.engine import arithmetic
from fedrt.runtime.config import Config

# glibc's mallopt parameters.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Seat:
    host: str
    device: str
    cores: tuple[int, ...]
    """Empty for a rank that is not pinned."""
    trains: bool


@dataclass(frozen=True)
class Placement:
    seats: tuple[Seat, ...]
    """By rank. Rank 0 is the coordinator."""
    backend: str | None
    """What carries the tensors; None in a single process."""
    threads: int
    """The fewest cores that a training rank has to itself."""
    gpu_bytes: int | None = None
    """The least memory that a training rank has to itself on its GPU."""

    @property
    def trainers(self) -> list[int]:
        return [rank for rank, seat in enumerate(self.seats) if seat.trains]

    @property
    def crew_backend(self) -> str:
        """What carries the collectives among the workers."""
        devices = [(seat.host, seat.device) for seat in self.seats[1:]]
        gpu_each = len(set(devices)) == len(devices) and "cpu" not in dict(devices).values()
        return "nccl" if gpu_each or self.backend == "nccl" else "gloo"

    @property
    def depth(self) -> int:
        """A worker's next task travels during its present one, unless the same cores do both."""
        first = self.seats[0]
        return 1 if all((s.host, s.device) == (first.host, "cpu") for s in self.seats) else 2

    def describe(self) -> list[str]:
        lines = []
        for rank, seat in enumerate(self.seats):
            role = "worker" if rank else "coordinator and worker" if seat.trains else "coordinator"
            cores = f", cores {','.join(map(str, seat.cores))}" if seat.cores else ""
            lines.append(f"rank {rank}: {role} on {seat.host}, {seat.device}{cores}")
        return lines


def pin(cores: tuple[int, ...], threads: int) -> None:
    """For a process of our own, before it starts any thread."""
    # Threads that outnumber their cores would spin against each other.
    if len(cores) >= threads and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    # A step frees and allocates the same megabytes again; returning them costs a fault a page.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**30)


def release_memory() -> None:
    """After trying out a model, which takes several copies of it that no round needs."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def release_threads() -> bool:
    """Ends OpenMP's idle threads, for which a fork would wait. An older torch's OpenMP cannot."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        return bool(ctypes.CDLL(None).omp_pause_resource_all(1) == 0)
    return False


def _flush_denormals(flush: bool) -> None:
    """torch sets the mode in this thread alone, so OpenMP's threads are made to copy it."""
    torch.set_flush_denormal(flush)
    with contextlib.suppress(AttributeError, OSError, TypeError):
        process, mode = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        process.fegetenv(mode)
        process.GOMP_parallel(process.fesetenv, mode, torch.get_num_threads(), 0)


@contextlib.contextmanager
def repeatable(device: torch.device, config: Config) -> Iterator[None]:
    """Fixes all that changes the bits of a result, and puts it back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(_flush_denormals, not bool(torch.tensor(1e-40) * 1))
        torch.set_num_threads(config.engine.threads or 1)
        # Denormal weights slow a CPU's convolutions many times over.
        _flush_denormals(True)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        undo.enter_context(arithmetic.pinned(device, config.precision == "tf32"))
        yield
