"""Pretend GPUs, so that fedrt's CUDA branches run on any machine.

The arithmetic is the CPU's. They show where tensors lie, what a graph would replay, how NCCL is set
up and how much the host does. They say nothing of real kernels, of streams or of speed.
"""

import contextlib
import os
from pathlib import Path

import pytest

from tests.pretend import nccl, runtime
from tests.pretend.machine import Machine
from tests.pretend.tensors import Kernels, Placing


def visible(count):
    """Numbers that no real GPU has."""
    return ",".join(str(90 + index) for index in range(count))


def environment(count):
    """Gives the GPUs to a fresh Python process, and to all that it starts."""
    folders = Path(__file__).with_name("site"), Path(__file__).parents[2]
    return {
        "CUDA_VISIBLE_DEVICES": visible(count),
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }


@contextlib.contextmanager
def gpus(count=None):
    """Without a count, there are as many as CUDA_VISIBLE_DEVICES names."""
    machine = Machine()
    with pytest.MonkeyPatch.context() as patch, Placing(machine), Kernels(machine):
        if count is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible(count))
        runtime.install(machine, patch)
        nccl.install(patch)
        yield machine
