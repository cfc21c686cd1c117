"""The layers that can run in C."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fedrt.engine.kernels.compiler import Library
from fedrt.engine.kernels.structs import LayerStruct


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    weight_at: int
    """Where the weight starts in a client's flat weights."""
    bias_at: int | None
    relu: bool

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def output_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def weight_shape(self) -> tuple[int, ...]: ...

    @property
    def spans(self) -> list[slice]:
        """Where the weight lies, and then the bias if there is one."""
        places = (
            (self.weight_at, math.prod(self.weight_shape)),
            (self.bias_at, self.weight_shape[0]),
        )
        return [slice(at, at + size) for at, size in places if at is not None]

    def compile(self) -> LayerStruct:
        bias_at = -1 if self.bias_at is None else self.bias_at
        sizes = math.prod(self.input_shape), math.prod(self.output_shape)
        return LayerStruct(*self._code(), self.weight_at, bias_at, *sizes, self.relu)

    @abstractmethod
    def _code(self) -> tuple[int, int, int]:
        """The addresses of the forward and backward functions, and the bytes that they work in."""


@dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    """A linear layer and an optional ReLU."""

    inputs: int
    outputs: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.inputs,)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs

    def _code(self) -> tuple[int, int, int]:
        library = Library("linear")
        return library.address("linear_forward"), library.address("linear_backward"), 0


@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    """A convolution of stride 1, max-pooling without overlap, and an optional ReLU."""

    image: tuple[int, int, int]
    """Channels, height and width."""
    filters: int
    kernel: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    pool: int = 1
    planar: bool = False
    """Whether outputs are contiguous, ready to be flattened, rather than channels-last."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image

    @property
    def output_shape(self) -> tuple[int, ...]:
        sides = zip(self.image[1:], self.padding, self.kernel, strict=True)
        return self.filters, *((side + 2 * pad - k + 1) // self.pool for side, pad, k in sides)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.image[0], *self.kernel

    def _code(self) -> tuple[int, int, int]:
        library = Library(
            "convolution",
            **dict(zip(("channels", "height", "width"), self.image, strict=True)),
            **dict(zip(("rows", "columns"), self.kernel, strict=True)),
            **dict(zip(("pad_y", "pad_x"), self.padding, strict=True)),
            filters=self.filters,
            pool=self.pool,
            relu=self.relu,
            planar=self.planar,
        )
        forward, backward = (
            library.address(f"convolution_{way}") for way in ("forward", "backward")
        )
        return forward, backward, library.constant("convolution_work")
