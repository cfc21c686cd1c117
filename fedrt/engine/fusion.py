"""Finds runs of plain layers in a stacked graph, and replaces each by one call.

A block is a linear layer or a convolution, with the max-pooling and ReLU after it. Consecutive
blocks run in C as one node of autograd, or else on operators that pool before the ReLU.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable

from fedrt.engine import kernels, operators
from fedrt.engine.context import Context
from fedrt.engine.dropout import dropout
from fedrt.engine.kernels import Chain, Convolution, Layer, Linear
from fedrt.engine.tracing import name_of
from fedrt.plugin.layout import Entry, Layout

RESHAPES = {"contiguous", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze"}
POOLING = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
# Beyond this many examples a client, BLAS repays the repacking that it begins with.
LARGEST_DENSE_BATCH = 128


@dataclass
class Block:
    layer: Layer
    nodes: list[fx.Node]
    tensors: list[fx.Node]
    in_c: bool

    @property
    def inputs(self) -> fx.Node:
        return self.nodes[0].all_input_nodes[1]


def fuse(graph: fx.Graph, layout: Layout, compiled: bool) -> Chain | None:
    """Rewrites the graph. If it is nothing but blocks that run in C, returns them as a chain."""
    context, inputs, *tensors = graph.find_nodes(op="placeholder")
    for node in graph.find_nodes(op="call_function", target=dropout):
        if not (given := _arguments(node))["training"] or given["p"] == 0:
            node.replace_all_uses_with(given["input"])
            graph.erase_node(node)
    entries = dict(zip(tensors, layout.entries, strict=True))
    blocks = [block for node in graph.nodes if (block := _match(node, entries, layout, compiled))]
    whole = _is_whole(graph, blocks, inputs, len(entries))

    runs: list[list[Block]] = []
    for block in blocks:
        if runs and len(runs[-1]) < kernels.DEEPEST and _continues(runs[-1][-1], block):
            runs[-1].append(block)
        else:
            runs.append([block])
    for run in runs:
        fused = _Fused([block.layer for block in run], run[0].in_c, layout.parameters.size)
        weights = [tensor for block in run for tensor in block.tensors]
        with graph.inserting_before(run[0].nodes[0]):
            node = graph.call_function(fused.run, (context, run[0].inputs, *weights))
        node.meta["convolves"] = isinstance(run[0].layer, Convolution)
        run[-1].nodes[-1].replace_all_uses_with(node)
        for block in reversed(run):
            for old in reversed(block.nodes if block is run[0] else _with_reshapes(block)):
                graph.erase_node(old)
    return Chain([block.layer for block in blocks]) if whole else None


def convolves(node: fx.Node) -> bool:
    return node.target is operators.conv2d or node.meta.get("convolves", False)


# Matching


def _match(
    node: fx.Node, entries: dict[fx.Node, Entry], layout: Layout, compiled: bool
) -> Block | None:
    if node.target not in (operators.linear, operators.conv2d):
        return None
    given = _arguments(node)
    tensors = [given[name] for name in ("weight", "bias") if given["bias"] or name == "weight"]
    # A kernel overwrites its weights' gradient, so no other layer may share them.
    if not all(t in entries and entries[t].trainable and len(t.users) == 1 for t in tensors):
        return None
    starts = [layout.spans[entries[tensor].name].start for tensor in tensors]
    place: dict[str, Any] = {"weight_at": starts[0], "bias_at": starts[1] if starts[1:] else None}
    shape, source = entries[tensors[0]].shape, given["input"].meta["shape"][1:]

    nodes, relu, pool = [node], False, 1
    while len(nodes[-1].users) == 1:
        (after,) = nodes[-1].users
        if name_of(after) in ("relu", "relu_"):
            relu = True
        elif len(source) == 3 and pool == 1 and _window(after) > 1:
            pool = _window(after)
        else:
            break
        nodes.append(after)

    layer: Layer
    if node.target is operators.linear:
        if len(source) != 1 or len(shape) != 2:
            return None
        layer = Linear(inputs=shape[1], outputs=shape[0], relu=relu, **place)
    else:
        padding = _padding(given["padding"], shape[2:])
        spacing = {*_pair(given["stride"]), *_pair(given["dilation"]), given["groups"]}
        if padding is None or spacing != {1} or len(source) != 3:
            return None
        layer = Convolution(
            image=source,
            filters=shape[0],
            kernel=(shape[2], shape[3]),
            padding=padding,
            pool=pool,
            relu=relu,
            planar=any(map(_reshapes, nodes[-1].users)),
            **place,
        )
    return Block(layer, nodes, tensors, compiled and _pays(layer))


def _pays(layer: Layer) -> bool:
    """Whether the kernel beats PyTorch's operators."""
    if not isinstance(layer, Convolution):
        return True
    channels = layer.image[0]
    return max(*layer.kernel, layer.pool) <= 11 and channels <= (64 if layer.pool > 1 else 4)


def _arguments(node: fx.Node) -> dict[str, Any]:
    target: Any = node.target
    given = inspect.signature(target).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    return given.arguments


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _padding(value: Any, kernel: tuple[int, ...]) -> tuple[int, int] | None:
    if value == "same":
        return (kernel[0] // 2, kernel[1] // 2) if kernel[0] % 2 and kernel[1] % 2 else None
    return (0, 0) if value == "valid" else _pair(value)


def _window(node: fx.Node) -> int:
    """The side of a square max-pool whose windows tile the image; 1 for any other node."""
    if name_of(node) != "max_pool2d" or "shape" not in node.meta:
        return 1
    given: dict[str, Any] = dict(zip(POOLING, node.args, strict=False)) | node.kwargs
    sides = {*_pair(given["kernel_size"]), *_pair(given.get("stride") or given["kernel_size"])}
    plain = _pair(given.get("padding", 0)) == (0, 0) and _pair(given.get("dilation", 1)) == (1, 1)
    return sides.pop() if len(sides) == 1 and plain and not given.get("ceil_mode") else 1


def _reshapes(node: fx.Node) -> bool:
    """Whether the node only gives each example another shape."""
    if node.op != "call_function" or name_of(node) not in RESHAPES or node.meta.get("axis") != 0:
        return False
    before = node.all_input_nodes[0].meta
    return before.get("axis") == 0 and before["shape"][0] == node.meta["shape"][0]


def _lead_up(node: fx.Node) -> list[fx.Node]:
    """The node that made these values, and then the reshapes that end in `node`."""
    return [*_lead_up(node.all_input_nodes[0]), node] if _reshapes(node) else [node]


def _with_reshapes(block: Block) -> list[fx.Node]:
    return _lead_up(block.inputs)[1:] + block.nodes


def _feeds(before: Block, after: Block) -> bool:
    joined = _lead_up(after.inputs)[0] is before.nodes[-1] and before.in_c == after.in_c
    return joined and kernels.follows(before.layer, after.layer)


def _continues(before: Block, after: Block) -> bool:
    """Nothing else may read what passes between them, as a rule may read the features."""
    return _feeds(before, after) and all(len(node.users) == 1 for node in _lead_up(after.inputs))


def _is_whole(graph: fx.Graph, blocks: Sequence[Block], inputs: fx.Node, tensors: int) -> bool:
    if not 0 < len(blocks) <= kernels.DEEPEST:
        return False
    (output,) = graph.find_nodes(op="output")
    covered = {node for block in blocks for node in _with_reshapes(block)}
    others = (node for node in graph.nodes if node.op == "call_function" and node not in covered)
    return (
        all(name_of(node) == "_joined_size" for node in others)
        and sum(len(block.tensors) for block in blocks) == tensors
        and _lead_up(blocks[0].inputs)[0] is inputs
        and all(_feeds(*pair) for pair in itertools.pairwise(blocks))
        and output.all_input_nodes[0] is blocks[-1].nodes[-1]
        and isinstance(blocks[-1].layer, Linear)
        and blocks[-1].in_c
    )


# Running


class _Fused:
    def __init__(self, layers: Sequence[Layer], in_c: bool, parameters: int) -> None:
        self.layers, self.parameters = layers, parameters
        self.chain = Chain(layers) if in_c else None
        dense = all(isinstance(layer, Linear) for layer in layers)
        self.largest_batch = LARGEST_DENSE_BATCH if dense else math.inf

    def run(self, context: Context, inputs: Tensor, *tensors: Tensor) -> Tensor:
        if self.chain is None or context.weights is None or context.width > self.largest_batch:
            return self._operate(context, inputs, list(tensors))
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, inputs)):
            outputs: Tensor = _Differentiable.apply(self, context, inputs, *tensors)
            return outputs
        return self.chain.forward(context.weights, inputs, keep=False)[0]

    def _operate(self, context: Context, values: Tensor, tensors: list[Tensor]) -> Tensor:
        values = operators.part(context, values)
        for layer in self.layers:
            weight, bias = tensors.pop(0), None if layer.bias_at is None else tensors.pop(0)
            if isinstance(layer, Convolution):
                values = operators.conv2d_by_client(
                    values, weight, bias, padding=layer.padding, pool=layer.pool
                )
            else:
                values = operators.linear_by_client(values.flatten(2), weight, bias)
            values = values.relu() if layer.relu else values
        return operators.join(values)

    @functools.cached_property
    def places(self) -> list[tuple[int, slice, tuple[int, ...]]]:
        """Each tensor's layer, span and shape."""
        return [
            (index, span, shape)
            for index, layer in enumerate(self.layers)
            for span, shape in zip(
                layer.spans, (layer.weight_shape, layer.weight_shape[:1]), strict=False
            )
        ]


class _Differentiable(torch.autograd.Function):
    """The tensors' gradients are views of `context.gradient`, so joining them copies nothing."""

    @staticmethod
    def forward(node: Any, fused: Any, context: Context, inputs: Tensor, *tensors: Tensor) -> Any:
        outputs, kept = fused.chain.forward(context.weights, inputs, keep=True)
        # The tensors are saved so that autograd notices if they change before the backward pass.
        node.save_for_backward(*kept, *tensors)
        node.fused, node.context = fused, context
        return outputs

    @staticmethod
    @once_differentiable
    def backward(node: Any, by_outputs: Tensor) -> tuple[Tensor | None, ...]:
        fused, context = node.fused, node.context
        propagate, *needed = node.needs_input_grad[2:]
        if context.gradient is None:
            context.gradient = by_outputs.new_empty(context.clients, fused.parameters)
        wanted = list(zip(fused.places, needed, strict=True))
        frozen = ~sum({1 << layer for (layer, _, _), need in wanted if need})
        by_inputs = fused.chain.backward(
            context.weights, node.saved_tensors[:2], by_outputs, context.gradient, propagate, frozen
        )
        parts = (
            context.gradient[:, span].view(-1, *shape) if need else None
            for (_, span, shape), need in wanted
        )
        return None, None, by_inputs, *parts
