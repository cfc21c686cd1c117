"""Tensors that say they are on a GPU, and operators that hold them to it."""

import contextlib
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend.machine import gpu_of, put

FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their result, or its shape, goes back to the host.
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
NO_KERNEL = {"_unsafe_view", "_local_scalar_dense"}
# Some of those that the docstring of torch.use_deterministic_algorithms lists for CUDA.
NONDETERMINISTIC = {
    *(f"{kind}_pool{n}d_backward" for kind in ("_adaptive_avg", "adaptive_max") for n in (2, 3)),
    *(f"reflection_pad{n}d_backward" for n in (1, 2, 3)),
    "upsample_bicubic2d_backward",
}


class Wish(NamedTuple):
    gpu: int | None
    firm: bool
    """Otherwise it counts only for tensors that are made from nothing."""


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


@contextlib.contextmanager
def wishing(machine, gpu, firm=True):
    machine.making.append(Wish(gpu, firm))
    try:
        yield
    finally:
        machine.making.pop()


class Placing(TorchFunctionMode):
    """What Python sees. torch itself is only ever asked for the CPU."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name == "__get__":
            return self._attribute(function, first)
        if name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        gpu = None if first is None else gpu_of(first)
        if name in ("to", "cpu", "cuda", "type_as") and first is not None:
            return self._convert(name, *args, **kwargs)
        if gpu is not None and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy.")
        if gpu is not None and name == "tolist":
            self.machine.wait(name)
        if name == "__deepcopy__":
            with wishing(self.machine, None):
                return put(function(*args, **kwargs), gpu)
        kwargs.pop("pin_memory", None)
        if (device := kwargs.get("device")) is not None:
            gpu, kwargs["device"] = self._index(device), "cpu"
        if name in FROM_DATA and (device is not None or name == "new_tensor"):
            return self._move(function(*args, **kwargs), gpu)
        if device is None and gpu is None:
            # An operator made of others takes the place for its scratch from its arguments.
            gpu = next((g for g in map(gpu_of, tensors_in(args)) if g is not None), None)
        with wishing(self.machine, gpu, firm=device is not None):
            return function(*args, **kwargs)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and (gpu := gpu_of(tensor)) is not None:
            return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"
        return getter(tensor)

    def _index(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        index = self.machine.current if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def _convert(self, name, tensor, *args, copy=False, **kwargs):
        gpu = {"cpu": None, "cuda": self.machine.current}.get(name, gpu_of(tensor))
        dtype = tensor.dtype
        for given in (*args, *kwargs.values()):
            if isinstance(given, Tensor):
                gpu, dtype = gpu_of(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device):
                gpu = self._index(given)
        return self._move(tensor.to(dtype, copy=copy and gpu == gpu_of(tensor)), gpu)

    def _move(self, tensor, gpu):
        if gpu == gpu_of(tensor):
            return tensor
        self.machine.wait("a copy between devices")
        return Crossing.apply(tensor, self.machine, gpu)


class Crossing(torch.autograd.Function):
    @staticmethod
    def forward(node, tensor, machine, gpu):
        node.way_back = machine, gpu_of(tensor)
        with wishing(machine, gpu):
            return tensor.clone()

    @staticmethod
    def backward(node, gradient):
        return Crossing.apply(gradient, *node.way_back), None, None


class Kernels(TorchDispatchMode):
    """What a GPU would be asked to run, in backward passes and under vmap too."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, machine, name = kwargs or {}, self.machine, operator.overloadpacket.__name__
        if operator.is_view or operator.namespace == "c10d":
            return operator(*args, **kwargs)
        written = list(tensors_in(*_written(operator, args, kwargs)))
        gpu = self._place(name, args, list(tensors_in(args, *kwargs.values())), written)
        if gpu is None:
            return operator(*args, **kwargs)
        by_mask = name == "index" and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        if name in READ_BACK or by_mask:
            machine.wait(name)
        if name in NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            warnings.warn(f"{name} does not have a deterministic implementation", stacklevel=1)
        if machine.capturing:
            machine.capturing.remember(written)
        with (
            self._drawing(kwargs) if torch.Tag.nondeterministic_seeded in operator.tags else _AS_IS
        ):
            result = operator(*args, **kwargs)
        for tensor in () if written else tensors_in(result):
            put(tensor, gpu)
        if machine.capturing and name not in NO_KERNEL:
            machine.capturing.calls.append((operator, args, kwargs, result))
        elif name not in NO_KERNEL:
            machine.launched[name] += 1
        return result

    def _place(self, name, args, given, written):
        wish = self.machine.making[-1] if self.machine.making else Wish(None, False)
        if wish.firm or not given:
            return wish.gpu
        gpus = set(map(gpu_of, given)) - {None}
        on_host = [tensor for tensor in given if gpu_of(tensor) is None]
        if name == "copy_" and len(gpus) + bool(on_host) > 1:
            self.machine.wait("a copy between devices")
            return gpu_of(args[0])
        if len(gpus) == 1 and torch._C._current_graph_task_id() != -1:
            # The formulas of derivatives make their zeros where torch believes the tensors to be.
            for tensor in on_host:
                put(tensor, *gpus)
        elif gpus and name in TAKE_HOST_INDICES and gpu_of(args[0]) is not None:
            if any(tensor.dim() for tensor in on_host):
                self.machine.wait("indices from the host")
        elif gpus and (
            len(gpus) > 1
            or any(tensor.dim() and tensor.numel() for tensor in on_host)
            or any(gpu_of(tensor) is None for tensor in written)
            or (on_host and name == "stack")
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return min(gpus, default=None)

    @contextlib.contextmanager
    def _drawing(self, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if "generator" in self.machine.stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        host, own = torch.get_rng_state(), self.machine.generator
        torch.set_rng_state(own.get_state())
        yield
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


_AS_IS = contextlib.nullcontext()


def _written(operator, args, kwargs):
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[place] if place < len(args) else kwargs.get(argument.name)
