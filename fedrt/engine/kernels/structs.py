"""The structs of layer.h and chain.c. They hold bare addresses: their arrays must outlive them."""

from ctypes import POINTER, Structure, c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class StackStruct(Structure):
    _fields_ = (
        *_fields(c_long, "clients stride width"),
        *_fields(c_void_p, "weights gradient velocity offset"),
        *_fields(c_float, "lr momentum weight_decay"),
    )


class LayerStruct(Structure):
    _fields_ = (
        *_fields(c_void_p, "forward backward"),
        *_fields(c_long, "work weight_at bias_at inputs outputs relu"),
    )


class ChainStruct(Structure):
    _fields_ = (("depth", c_long), ("layers", POINTER(LayerStruct)), ("frozen", c_long))


class TableStruct(Structure):
    _fields_ = (
        *_fields(c_void_p, "stored labels scale shift"),
        *_fields(c_long, "count channels pixels bytes channels_last"),
    )


def stack_of(
    weights: Tensor,
    *,
    gradient: Tensor | None = None,
    velocity: Tensor | None = None,
    offset: Tensor | None = None,
    width: int | None = None,
    lr: float = 0.0,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
) -> StackStruct:
    """Each array is [clients, size]. The rows of all but `weights` lie `width` floats apart."""
    clients, size = weights.shape
    width = width or size
    addresses = [
        None if array is None else rows_address(array, (clients, size), stride)
        for array, stride in zip(
            (weights, gradient, velocity, offset), (weights.stride(0), *[width] * 3), strict=True
        )
    ]
    return StackStruct(clients, weights.stride(0), width, *addresses, lr, momentum, weight_decay)


def rows_address(array: Tensor, shape: tuple[int, int], stride: int) -> int:
    _require(array, torch.float32, shape)
    if (shape[0] > 1 and array.stride(0) != stride) or (shape[1] > 1 and array.stride(1) != 1):
        raise ValueError(f"A kernel expected strides {stride, 1}, not {array.stride()}.")
    return array.data_ptr()


def address(array: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    _require(array, dtype, shape)
    if not array.is_contiguous():
        raise ValueError("A kernel expected a contiguous array.")
    return array.data_ptr()


def _require(array: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    """C trusts its pointers, so anything but the expected array stops here."""
    if not (array.dtype == dtype and array.shape == shape and array.is_cpu):
        raise ValueError(
            f"A kernel expected {dtype} {tuple(shape)} on the CPU, "
            f"not {array.dtype} {tuple(array.shape)} on {array.device}."
        )
