"""The state of the pretend GPUs, and a tally of what they were asked."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch._C import _functorch as functorch


@dataclass
class Machine:
    memory: int = 80 * 10**9
    current: int = 0
    stream: object = None
    """None for the default one."""
    capturing: object = None
    making: list = field(default_factory=list)
    """Where the calls under way have asked for their new tensors."""
    generator: torch.Generator = field(default_factory=torch.Generator)
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    stuck: set = field(default_factory=set)
    """What a failed capture has left in its midst, as torch before 2.13 does."""
    launched: Counter = field(default_factory=Counter)
    """Operators that the host launched one by one."""
    replayed: Counter = field(default_factory=Counter)
    captures: int = 0
    replays: int = 0
    waits: int = 0

    def wait(self, why):
        self.waits += 1
        if self.capturing:
            self.capturing.spoilt = True
            raise RuntimeError(f"operation not permitted when stream is capturing ({why})")


def gpu_of(tensor):
    """None on the host. The mark is on the storage, which views and `.data` share."""
    return getattr(_storage(tensor), "gpu", None)


def put(tensor, gpu):
    _storage(tensor).gpu = gpu
    return tensor


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while functorch.is_functorch_wrapped_tensor(tensor):
            tensor = functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()
