"""`torch.cuda` for the pretend GPUs, with graphs that have the known faults of real ones."""

import contextlib
import functools
import os
from types import SimpleNamespace

import torch

from tests.pretend.tensors import tensors_in


@contextlib.contextmanager
def unwatched():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Graph:
    """A capture changes no tensor. A replay runs the same operators on the same memory."""

    machine = None

    def __init__(self):
        self.calls, self.before = [], []
        self.spoilt = self.has_workspace = False

    def capture_begin(self, pool, capture_error_mode):
        assert self.machine.stream, "A graph cannot be captured on the default stream."
        self.machine.capturing, self.stream = self, self.machine.stream
        self.machine.captures += 1

    def remember(self, written):
        self.before += [(tensor.data, tensor.data.clone()) for tensor in written]

    def capture_end(self):
        self.machine.capturing = None
        with unwatched():
            while self.before:
                torch.Tensor.copy_(*self.before.pop())
        if self.spoilt:
            self.machine.stuck |= {"generator", "allocator"}
            raise RuntimeError("operation failed due to a previous error during capture")
        self.machine.stuck.discard("generator")
        self.machine.graphs.add(self)
        self.has_workspace = True

    def replay(self):
        assert self.has_workspace, "An illegal memory access: the end of another graph freed it."
        self.machine.replays += 1
        with unwatched():
            for operator, args, kwargs, kept in self.calls:
                self.machine.replayed[operator.overloadpacket.__name__] += 1
                fresh = tensors_in(operator(*args, **kwargs))
                for old, new in zip(tensors_in(kept), fresh, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

    def __del__(self):
        for other in self.machine.graphs:
            other.has_workspace &= other.stream is not getattr(self, "stream", None)


class Stream:
    machine = None

    def synchronize(self):
        self.machine.wait("synchronize")

    def wait_stream(self, other):
        pass


def install(machine, patch):
    @contextlib.contextmanager
    def switched(name, value):
        before = getattr(machine, name)
        setattr(machine, name, value)
        try:
            yield
        finally:
            setattr(machine, name, before)

    def count():
        return len(list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))

    def empty_cache():
        assert "allocator" not in machine.stuck, "captures_underway.empty() INTERNAL ASSERT FAILED"

    stream = type("Stream", (Stream,), {"machine": machine})
    calls = {
        "device_count": count,
        "is_initialized": lambda: bool(count()),
        "current_device": lambda: machine.current,
        "device": lambda device: switched("current", torch.device(device).index or 0),
        "get_device_name": lambda device=None: "pretend",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=machine.memory),
        "current_stream": lambda device=None: stream(),
        "stream": functools.partial(switched, "stream"),
        "Stream": stream,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"machine": machine}),
        "graph_pool_handle": object,
        "empty_cache": empty_cache,
        "manual_seed": machine.generator.manual_seed,
        "get_rng_state": lambda device=None: machine.generator.get_state(),
        "set_rng_state": lambda state, device=None: machine.generator.set_state(state),
    }
    for name, call in calls.items():
        patch.setattr(torch.cuda, name, call)
    patch.setattr(torch.accelerator, "device_count", count)
    patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    patch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda *_: machine.stuck.discard("allocator"), False
    )
    # cuDNN's own layout for recurrent weights.
    patch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda module: None)
    autocast = torch.autocast
    patch.setattr(torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs))
