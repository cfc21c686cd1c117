"""What this process may use of its host, as control groups of either version limit it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def memory_bytes(root: Path = Path("/")) -> int:
    """The host's memory, or the tightest limit below that."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([host, *(limit for (limit,) in found)])


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest limit, in cores."""
    found = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((math.ceil(quota / period) for quota, period in found), default=None)


def _limits(root: Path, controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit: ours, and those above."""
    top, own = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, names = (top / controller, v1) if controllers else (top, v2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # No limit is written as "max", as -1, or not at all.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((mount / folder / name).read_text() for name in names)
                if min(numbers := list(map(int, text.split()))) > 0:
                    yield numbers
