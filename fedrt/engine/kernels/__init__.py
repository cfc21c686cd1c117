"""C kernels for stacks of small clients on a CPU, compiled on first use for the shapes at hand."""

from fedrt.engine.kernels.compiler import obstacle
from fedrt.engine.kernels.layers import Convolution, Layer, Linear, run_layers
from fedrt.engine.kernels.stack import Stack
from fedrt.engine.kernels.step import cross_entropy, descend, gather

__all__ = [
    "Convolution",
    "Layer",
    "Linear",
    "Stack",
    "cross_entropy",
    "descend",
    "gather",
    "obstacle",
    "run_layers",
]
