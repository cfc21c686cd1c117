"""Lossy codes for the `Weights` in a message. Buffers, tensors and numbers travel as they are."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.plugin.layout import Layout
from fedrt.plugin.weights import Weights

CODED = "<coded>"
LARGEST_BARE = 1024
Memory = dict[str, Weights]
"""What one end of a device's link remembers, by the place of the weights in the message."""


class Compression(Part):
    """Weights travel whole."""

    name: Any = "none"


class Code(Compression):
    direction: Literal["up", "down", "both"] = "up"
    error_feedback: bool = False
    """What a message lost is added to the device's next one. This is client state."""
    sparse: ClassVar[bool] = False
    """Whether it loses so much that it suits only changes, not models."""

    @model_validator(mode="after")
    def _models_need_feedback(self) -> Self:
        if self.sparse and self.direction != "up" and not self.error_feedback:
            raise ValueError(
                f"{self.name} would destroy a downloaded model. Set "
                "compression.error_feedback=true, which sends changes, or compression.direction=up"
            )
        return self

    def encode(self, weights: Weights, random: np.random.Generator) -> list[Tensor]:
        raise NotImplementedError

    def decode(self, parts: list[Tensor], layout: Layout) -> Tensor:
        raise NotImplementedError

    def upload(self, message: Any, residuals: Memory, random: np.random.Generator) -> Any:
        def code(place: str, weights: Weights) -> Any:
            if place in residuals and residuals[place].architecture == weights.architecture:
                weights = weights + residuals[place]
            coded = self._code(weights, random)
            if self.error_feedback:
                residuals[place] = weights.parameters - self._expand(coded, weights.layout)
            return coded

        return _map(code, message)

    def download(self, message: Any, copies: Memory, random: np.random.Generator) -> Any:
        """With error feedback: the change from the device's copy, and the first time all of it."""

        def code(place: str, weights: Weights) -> Any:
            if not self.error_feedback:
                return self._code(weights, random)
            if place not in copies or copies[place].layout is not weights.layout.parameters:
                return weights
            return self._code(weights - copies[place], random) | {"change": True}

        return _map(code, message)

    def receive(
        self, message: Any, layouts: Callable[[str], Layout], copies: Memory | None = None
    ) -> Any:
        """A device passes its `copies` of earlier downloads, which are brought up to date."""

        def expand(place: str, item: Any) -> Weights:
            weights: Weights = item
            if not isinstance(item, Weights):
                architecture, mask = item[CODED]
                weights = self._expand(item, layouts(architecture).masked(mask))
                if copies and "change" in item:
                    weights += copies[place]
            if copies is not None and self.error_feedback:
                copies[place] = weights.parameters.clone()
            return weights

        return _map(expand, message)

    def _code(self, weights: Weights, random: np.random.Generator) -> dict[str, Any]:
        parts = self.encode(weights.parameters, random)
        name = [weights.architecture, weights.layout.mask]
        return {CODED: name, "parts": parts, "buffers": weights.buffers}

    def _expand(self, coded: dict[str, Any], layout: Layout) -> Weights:
        buffers: Weights = coded["buffers"]
        flat = self.decode(coded["parts"], layout.parameters).to(buffers.flat)
        return Weights(layout, torch.cat([flat, buffers.flat]))


class Half(Code):
    """Each value as a 16-bit float."""

    def encode(self, weights: Weights, random: np.random.Generator) -> list[Tensor]:
        return [weights.flat.half()]

    def decode(self, parts: list[Tensor], layout: Layout) -> Tensor:
        return parts[0]


class Qsgd(Code):
    """QSGD (Alistarh et al., 2017): rounds at random to a few levels, without bias."""

    bits: Literal[2, 4, 8] = 4
    """Bits a value, its sign included."""
    bucket: int = Field(512, ge=1, le=2**24)
    """This many values share a float32 scale: their largest magnitude."""

    @property
    def levels(self) -> int:
        return (1 << self.bits - 1) - 1

    def encode(self, weights: Weights, random: np.random.Generator) -> list[Tensor]:
        buckets = _in_rows(weights.flat.float(), min(self.bucket, weights.size))
        scales = buckets.abs().amax(1, keepdim=True)
        exact = (buckets / scales).nan_to_num().flatten()[: weights.size] * self.levels
        dither = torch.from_numpy(random.random(weights.size, np.float32)).to(exact.device)
        codes = (exact + dither).floor().clamp(max=self.levels) + self.levels
        grouped = _in_rows(codes.to(torch.uint8), 8 // self.bits)
        return [(grouped << self._shifts(grouped)).sum(1, dtype=torch.uint8), scales]

    def decode(self, parts: list[Tensor], layout: Layout) -> Tensor:
        packed, scales = parts
        codes = (packed[:, None] >> self._shifts(packed)) & (2**self.bits - 1)
        buckets = _in_rows(codes.flatten()[: layout.size].float(), min(self.bucket, layout.size))
        return ((buckets - self.levels) * (scales / self.levels)).flatten()[: layout.size]

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=like.device)


class TopK(Code):
    """The values of largest magnitude, as float32, and their places, as int32."""

    ratio: float = Field(0.01, gt=0, le=1)
    """The share of the values that is sent."""
    error_feedback: bool = True
    sparse: ClassVar[bool] = True

    def encode(self, weights: Weights, random: np.random.Generator) -> list[Tensor]:
        count = max(math.ceil(round(self.ratio * weights.size, 6)), 1)
        places = weights.flat.abs().topk(count, sorted=False).indices
        return [weights.flat[places].float(), places if weights.size >= 2**31 else places.int()]

    def decode(self, parts: list[Tensor], layout: Layout) -> Tensor:
        values, places = parts
        return values.new_zeros(layout.size).index_put_((places,), values)


class Sign(Code):
    """A bit a value, and each tensor's mean magnitude (Karimireddy et al., 2019)."""

    error_feedback: bool = True
    sparse: ClassVar[bool] = True

    def encode(self, weights: Weights, random: np.random.Generator) -> list[Tensor]:
        scales = [tensor.abs().mean() for _, tensor in weights.items()]
        return [weights.flat >= 0, torch.stack(scales).float()]

    def decode(self, parts: list[Tensor], layout: Layout) -> Tensor:
        positive, scales = parts
        sizes = torch.tensor([entry.size for entry in layout.entries], device=scales.device)
        magnitudes = scales.repeat_interleave(sizes, output_size=layout.size)
        return magnitudes.where(positive, -magnitudes)


KINDS: dict[str, type[Part]] = {
    "none": Compression,
    "fp16": Half,
    "qsgd": Qsgd,
    "topk": TopK,
    "sign": Sign,
}


def is_bare(value: Any) -> bool:
    """Whether it looks like a model's values, outside `Weights`."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > LARGEST_BARE


def _in_rows(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _map(change: Callable[[str, Any], Any], value: Any, place: str = "") -> Any:
    """Applies `change` to all weights in a message, coded or not."""
    if isinstance(value, Weights):
        return change(place, value) if value.layout.parameters.size else value
    if isinstance(value, dict):
        if CODED in value:
            return change(place, value)
        return {key: _map(change, item, f"{place}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(change, item, f"{place}/{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if is_bare(value):
        raise InputError(
            f"compression codes Weights, but this method sends '{place[1:]}' as a bare tensor, "
            "which would travel whole. Choose another method, or compression=none."
        )
    return value
