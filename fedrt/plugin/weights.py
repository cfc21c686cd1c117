"""A model's weights as a vector that can be added, scaled, split and sent."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fedrt.plugin.layout import Entry, Layout, intersection, overlap, union

Operand: TypeAlias = "Weights | Tensor | float"


class Weights:
    """Some or all of a model's parameters and buffers.

    Arithmetic returns new weights with the left operand's entries; an entry that the right one
    lacks stays as it is. `a | b` joins two parts, and `b` wins where both have an entry. Inside a
    `Rule`, weights have a leading client axis, and a tensor operand holds one number a client.
    """

    # Makes `numpy_number * weights` reach __rmul__.
    __array_ufunc__ = None

    def __init__(self, layout: Layout, flat: Tensor) -> None:
        self.layout = layout
        self.flat = flat

    @staticmethod
    def of(module: nn.Module, layout: Layout | None = None) -> "Weights":
        """A copy of a module's weights."""
        layout = layout or Layout.of(module)
        tensors = module.state_dict()
        dtype = layout.entries[0].dtype
        parts = [tensors[name].flatten().to(dtype) for name in layout.spans]
        return Weights(layout, torch.cat(parts))

    def state_dict(self) -> dict[str, Tensor]:
        """The entries in their own types. Integer buffers, averaged as floats, are rounded."""
        return {
            entry.name: (tensor if entry.dtype.is_floating_point else tensor.round()).to(
                entry.dtype
            )
            for entry, tensor in self.items()
        }

    # Parts

    @property
    def parameters(self) -> "Weights":
        return self._select(self.layout.parameters)

    @property
    def buffers(self) -> "Weights":
        return self._select(self.layout.buffers)

    @property
    def head(self) -> "Weights":
        """The layers that `model.head` names."""
        return self.where(lambda entry: entry.in_head)

    @property
    def body(self) -> "Weights":
        return self.where(lambda entry: not entry.in_head)

    @property
    def batch_norm(self) -> "Weights":
        return self.where(lambda entry: entry.in_batch_norm)

    def where(self, wanted: Callable[[Entry], bool]) -> "Weights":
        return self._select(self.layout.where(wanted))

    def only(self, part: "Weights") -> "Weights":
        """The entries that `part` has too."""
        return self._select(intersection(self.layout, part.layout))

    def without(self, part: "Weights") -> "Weights":
        return self.where(lambda entry: entry.name not in part.layout.spans)

    def __or__(self, other: "Weights") -> "Weights":
        layout = union(self.layout, other.layout)
        if layout is other.layout:
            return other
        joined = Weights(layout, self.flat.new_empty((*self.flat.shape[:-1], layout.size)))
        return joined.copy_(self).copy_(other)

    # Entries

    @property
    def architecture(self) -> str:
        """The name given to `new_model`; empty for the run's own model."""
        return self.layout.architecture

    @property
    def size(self) -> int:
        return self.layout.size

    def items(self) -> Iterator[tuple[Entry, Tensor]]:
        """Each entry with a view of its values."""
        clients = self.flat.shape[:-1]
        parts = self.flat.split([entry.size for entry in self.layout.entries], dim=-1)
        for entry, part in zip(self.layout.entries, parts, strict=True):
            yield entry, part.view((*clients, *entry.shape))

    def __getitem__(self, name: str) -> Tensor:
        return {entry.name: tensor for entry, tensor in self.items()}[name]

    def __repr__(self) -> str:
        return f"Weights({self.size:,} values in {', '.join(self.layout.spans)})"

    # Arithmetic

    def like(self, flat: Tensor) -> "Weights":
        """The same entries with other values, such as `w.like(w.flat.sqrt())`."""
        return Weights(self.layout, flat)

    def zeros(self) -> "Weights":
        return self.like(torch.zeros_like(self.flat))

    def clone(self) -> "Weights":
        return self.like(self.flat.clone())

    def dot(self, other: "Weights") -> Tensor:
        """The inner product over shared parameters. Buffers do not count."""
        mine = self.parameters.only(other)
        return (mine.flat * other.only(mine).flat).sum(-1)

    def norm(self) -> Tensor:
        """The Euclidean norm of the parameters."""
        length: Tensor = torch.linalg.vector_norm(self.parameters.flat, dim=-1)
        return length

    def __add__(self, other: Operand) -> "Weights":
        return self._combine(torch.add, other)

    def __sub__(self, other: Operand) -> "Weights":
        return self._combine(torch.sub, other)

    def __mul__(self, other: Operand) -> "Weights":
        return self._combine(torch.mul, other)

    def __truediv__(self, other: Operand) -> "Weights":
        return self._combine(torch.div, other)

    def __neg__(self) -> "Weights":
        return self.like(-self.flat)

    def __rsub__(self, other: Tensor | float) -> "Weights":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    # In place: how a `Rule` moves the models that it trains.

    def copy_(self, other: "Weights") -> "Weights":
        for mine, theirs in overlap(self.layout, other.layout):
            self.flat[..., mine] = other.flat[..., theirs]
        return self

    def add_(self, other: "Weights", scale: Tensor | float = 1.0) -> "Weights":
        for mine, theirs in overlap(self.layout, other.layout):
            if isinstance(scale, Tensor):
                self.flat[..., mine].addcmul_(other.flat[..., theirs], scale[..., None])
            else:
                self.flat[..., mine].add_(other.flat[..., theirs], alpha=scale)
        return self

    def _select(self, layout: Layout) -> "Weights":
        if layout is self.layout:
            return self
        parts = [self.flat[..., mine] for mine, _ in overlap(self.layout, layout)]
        if len(parts) == 1:
            return Weights(layout, parts[0])
        return Weights(layout, torch.cat([self.flat[..., :0], *parts], dim=-1))

    def _combine(self, operation: Callable[..., Tensor], other: Operand) -> "Weights":
        if isinstance(other, Tensor):
            return self.like(operation(self.flat, other.to(self.flat)[..., None]))
        if isinstance(other, dict):
            raise TypeError("This is a value for each client. To get one, upload Mean(value).")
        if not isinstance(other, Weights):
            return self.like(operation(self.flat, other))
        if other.layout is self.layout:
            return self.like(operation(self.flat, other.flat))
        flat = self.flat.clone()
        for mine, theirs in overlap(self.layout, other.layout):
            operation(self.flat[..., mine], other.flat[..., theirs], out=flat[..., mine])
        return self.like(flat)
