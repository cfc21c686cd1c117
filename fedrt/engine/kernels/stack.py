"""The weights that kernels read, and what they do with the gradient."""

import ctypes

import torch
from torch import Tensor


class _Struct(ctypes.Structure):
    """`Stack` in stack.h."""

    _fields_ = (
        ("clients", ctypes.c_long),
        ("stride", ctypes.c_long),
        ("weights", ctypes.c_void_p),
        ("gradient", ctypes.c_void_p),
        ("velocity", ctypes.c_void_p),
        ("lr", ctypes.c_float),
        ("momentum", ctypes.c_float),
        ("weight_decay", ctypes.c_float),
    )


class Stack:
    """Flat float32 weights as [clients, size].

    A backward pass overwrites its layers' part of `gradient`. Without one, it spends the gradient
    at once on a step of SGD, which saves writing it out and reading it back.
    """

    def __init__(
        self,
        weights: Tensor,
        gradient: Tensor | None = None,
        *,
        velocity: Tensor | None = None,
        lr: float = 0.0,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        self.clients, self.size = weights.shape
        self.weights = weights
        self._arrays = (weights, gradient, velocity)  # C holds only their addresses
        for array in self._arrays:
            if array is not None:
                require(array, torch.float32, weights.shape)
        addresses = (None if array is None else array.data_ptr() for array in self._arrays)
        self._struct = _Struct(self.clients, self.size, *addresses, lr, momentum, weight_decay)
        self.address = ctypes.addressof(self._struct)


def require(array: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    """C trusts its pointers, so anything but the expected array stops here."""
    if not (array.dtype == dtype and array.shape == shape and array.is_cpu):
        raise ValueError(
            f"A kernel expected {dtype} {tuple(shape)} on the CPU, "
            f"not {array.dtype} {tuple(array.shape)} on {array.device}."
        )
    if not array.is_contiguous():
        raise ValueError("A kernel expected a contiguous array.")
