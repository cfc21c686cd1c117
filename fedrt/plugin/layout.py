"""Where each of a model's tensors lies in one flat vector."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fedrt.base.errors import InputError

# float32 holds every integer up to here.
LARGEST_INTEGER = 2**24


@dataclass(frozen=True, order=True)
class Entry:
    """One tensor of a model."""

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    layer: str
    """The name of the module that owns it."""
    in_head: bool
    in_batch_norm: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """Some or all of an architecture's entries, parameters first. Equal layouts are one object."""

    def __init__(self, architecture: str, entries: tuple[Entry, ...]) -> None:
        self.architecture = architecture
        self.entries = entries
        self.spans: dict[str, slice] = {}
        self._parts: dict[str, Layout] = {}
        self.size = 0
        for entry in entries:
            self.spans[entry.name] = slice(self.size, self.size + entry.size)
            self.size += entry.size

    @staticmethod
    def of(module: nn.Module, architecture: str = "", head: Sequence[str] = ()) -> "Layout":
        """Trainable parameters and saved buffers. Frozen parameters never change or travel."""
        saved = module.state_dict().keys()
        tensors = [(n, p.data, True) for n, p in module.named_parameters() if p.requires_grad]
        tensors += [(n, b, False) for n, b in module.named_buffers() if n in saved]
        entries = []
        for index, (name, tensor, trainable) in enumerate(tensors):
            if not tensor.is_floating_point() and (tensor.long().abs() > LARGEST_INTEGER).any():
                raise InputError(
                    f"The model's buffer '{name}' holds integers past {LARGEST_INTEGER:,}, which "
                    "cannot be averaged. Register it with persistent=False."
                )
            layer = name.rpartition(".")[0]
            in_head = any(f"{layer}.".startswith(f"{part}.") or not part for part in head)
            in_norm = isinstance(module.get_submodule(layer), nn.modules.batchnorm._BatchNorm)
            shape = tuple(tensor.shape)
            entries.append(
                Entry(index, name, shape, tensor.dtype, trainable, layer, in_head, in_norm)
            )
        return _intern(architecture, tuple(entries))

    def where(self, wanted: Callable[[Entry], bool]) -> "Layout":
        return _intern(self.architecture, tuple(filter(wanted, self.entries)))

    @functools.cached_property
    def mask(self) -> str:
        """Which of the architecture's entries these are, as the bits of a hexadecimal number."""
        return f"{sum(1 << entry.index for entry in self.entries):x}"

    def masked(self, mask: str) -> "Layout":
        if mask not in self._parts:
            self._parts[mask] = self.where(lambda entry: bool(int(mask, 16) >> entry.index & 1))
        return self._parts[mask]

    @functools.cached_property
    def parameters(self) -> "Layout":
        return self.where(lambda entry: entry.trainable)

    @functools.cached_property
    def buffers(self) -> "Layout":
        return self.where(lambda entry: not entry.trainable)


_intern = functools.cache(Layout)


@functools.cache
def union(first: Layout, second: Layout) -> Layout:
    _require_same_architecture(first, second)
    return _intern(first.architecture, tuple(sorted({*first.entries, *second.entries})))


@functools.cache
def intersection(first: Layout, second: Layout) -> Layout:
    _require_same_architecture(first, second)
    return first.where(lambda entry: entry.name in second.spans)


@functools.cache
def overlap(first: Layout, second: Layout) -> list[tuple[slice, slice]]:
    """The longest runs of shared entries, as their place in each layout."""
    runs: list[tuple[slice, slice]] = []
    for name in intersection(first, second).spans:
        here, there = first.spans[name], second.spans[name]
        if runs and (runs[-1][0].stop, runs[-1][1].stop) == (here.start, there.start):
            before = runs.pop()
            here, there = slice(before[0].start, here.stop), slice(before[1].start, there.stop)
        runs.append((here, there))
    return runs


def _require_same_architecture(first: Layout, second: Layout) -> None:
    if first.architecture != second.architecture:
        names = " and ".join(repr(side.architecture or "model") for side in (first, second))
        raise ValueError(f"Weights of different architectures cannot be combined: {names}.")
