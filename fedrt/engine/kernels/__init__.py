"""C kernels for small models on a CPU, compiled on first use for the processor at hand."""

from fedrt.engine.kernels.chain import DEEPEST, Chain, follows
from fedrt.engine.kernels.compiler import obstacle
from fedrt.engine.kernels.layers import Convolution, Layer, Linear
from fedrt.engine.kernels.step import Source, cross_entropy, descend
from fedrt.engine.kernels.structs import stack_of

__all__ = [
    "DEEPEST",
    "Chain",
    "Convolution",
    "Layer",
    "Linear",
    "Source",
    "cross_entropy",
    "descend",
    "follows",
    "obstacle",
    "stack_of",
]
