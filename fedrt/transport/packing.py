"""Turns a plugin's values into a msgpack header and one flat buffer, and back. No pickle."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrt.plugin.layout import Layout
from fedrt.plugin.messages import Mixture
from fedrt.plugin.weights import Weights

DEEPEST = 32
NOTHING = torch.empty(0, dtype=torch.uint8)
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


@dataclass(frozen=True)
class Packet:
    header: Any
    buffer: Tensor = NOTHING
    """Bytes, as uint8, which every backend carries."""

    @property
    def size(self) -> int:
        return self.buffer.numel()

    def copy(self, device: torch.device | str) -> "Packet":
        return Packet(self.header, self.buffer.to(device, copy=True))


@dataclass(frozen=True)
class Message:
    """A task or its reply. The body and the headers are control; the buffers are tensors."""

    body: dict[str, Any]
    packets: list[Packet] = field(default_factory=list)


class Packer:
    """Walks a value. In `payload`, numbers go in the buffer, where they are counted."""

    def __init__(self, value: Any, payload: bool = True) -> None:
        self.payload = payload
        self.tensors: list[Tensor] = []
        self._slots: dict[int, int] = {}
        self._tree = self._encode(value, 0)

    @property
    def size(self) -> int:
        return sum(_bytes(tensor.dtype, tensor.shape) for tensor in self.tensors)

    @property
    def finite(self) -> bool:
        # A sum is not finite if a term is not, and is far quicker than isfinite.
        floats = (tensor for tensor in self.tensors if tensor.is_floating_point())
        return all(math.isfinite(t.sum(dtype=_at_least_single(t.dtype))) for t in floats)

    def packet(self) -> Packet:
        slots = [[str(tensor.dtype), list(tensor.shape)] for tensor in self.tensors]
        parts = [_as_bytes(self.tensors[i]) for i in _widest_first([t.dtype for t in self.tensors])]
        if len(parts) > 1:
            device = next((part.device for part in parts if not part.is_cpu), "cpu")
            parts = [torch.cat([part.to(device) for part in parts])]
        return Packet([self._tree, slots], *parts)

    def _encode(self, value: Any, depth: int) -> Any:
        if depth > DEEPEST:
            raise ValueError(f"A message or a state may be nested {DEEPEST} deep at most.")
        if isinstance(value, np.generic):
            value = value.item()
        match value:
            case int() | float() if self.payload and not isinstance(value, bool):
                dtype = torch.int64 if isinstance(value, int) else torch.float64
                return ["number", self._slot(torch.tensor(value, dtype=dtype))]
            case None | str() | int() | float():
                return value
            case Tensor():
                return ["tensor", self._slot(value)]
            case np.ndarray():
                return ["array", self._slot(torch.tensor(np.ascontiguousarray(value)))]
            case Weights():
                return ["weights", self._slot(value.flat), value.architecture, value.layout.mask]
            case Mixture():
                return ["mixture", self._encode([value.members, value.shares], depth + 1)]
            case list() | tuple():
                kind = "list" if isinstance(value, list) else "tuple"
                return [kind, [self._encode(item, depth + 1) for item in value]]
            case Mapping() if all(isinstance(key, str | int | np.integer) for key in value):
                keys = [key if isinstance(key, str) else int(key) for key in value]
                return ["dict", keys, [self._encode(item, depth + 1) for item in value.values()]]
        raise TypeError(
            f"A {type(value).__name__} cannot be sent or kept. Use Weights, tensors, arrays, "
            "numbers, strings, None, lists, tuples, and dicts whose keys are strings or integers."
        )

    def _slot(self, tensor: Tensor) -> int:
        # A state keeps one copy of a model that it holds twice; payload counts what a method sends.
        if self.payload or id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._slots[id(tensor)]


def pack(value: Any, payload: bool = True) -> Packet:
    """The buffer may share memory with a tensor in `value`."""
    return Packer(value, payload).packet()


def unpack(packet: Packet, layouts: Callable[[str], Layout], device: torch.device) -> Any:
    """The tensors are views of the packet's buffer, if that is on `device`."""
    tree, slots = packet.header
    buffer, start = packet.buffer.to(device), 0
    tensors: dict[int, Tensor] = {}
    for index in _widest_first([DTYPES[name] for name, _ in slots]):
        dtype, shape = DTYPES[slots[index][0]], slots[index][1]
        stop = start + _bytes(dtype, shape)
        tensors[index], start = _from_bytes(buffer[start:stop], dtype, shape), stop

    def decode(node: Any) -> Any:
        match node:
            case ["weights", slot, architecture, mask]:
                return Weights(layouts(architecture).masked(mask), tensors[slot])
            case ["dict", keys, items]:
                return dict(zip(keys, map(decode, items), strict=True))
            case ["tensor", slot]:
                return tensors[slot]
            case ["array", slot]:
                return tensors[slot].cpu().numpy()
            case ["number", slot]:
                return tensors[slot].item()
            case ["mixture", fields]:
                return Mixture(*decode(fields))
            case ["list", items]:
                return list(map(decode, items))
            case ["tuple", items]:
                return tuple(map(decode, items))
        return node

    return decode(tree)


def _widest_first(dtypes: list[torch.dtype]) -> list[int]:
    """In this order every tensor is aligned without padding."""
    return sorted(range(len(dtypes)), key=lambda index: -dtypes[index].itemsize)


def _at_least_single(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize >= 4 else torch.float32


def _bytes(dtype: torch.dtype, shape: list[int] | torch.Size) -> int:
    count = math.prod(shape)
    return -(-count // 8) if dtype == torch.bool else count * dtype.itemsize


def _as_bytes(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool:
        return torch.from_numpy(np.packbits(tensor.cpu().numpy(), axis=None))
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8) if flat.numel() else NOTHING


def _from_bytes(data: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not data.numel():
        return data.new_empty(shape, dtype=dtype)
    if dtype == torch.bool:
        bits = np.unpackbits(data.cpu().numpy(), count=math.prod(shape))
        data = torch.from_numpy(bits).to(data.device)
    return data.view(dtype).view(shape)
