"""Records the operators that a module calls, as a graph that holds for any batch size.

The module really runs, at two batch sizes, so shape checks, `len(x)` and hooks are no obstacle.
Whatever differs between the two runs must be a multiple of the batch size.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedrt.base.inputs import Inputs, call_model, map_inputs
from fedrt.engine.dropout import DROPOUTS
from fedrt.engine.sequential import Sequential

SMALL, LARGE = 2, 3
# Calls that tell Python about a tensor without reading its values.
# fmt: off
METADATA = {
    "__get__", "__len__", "dim", "get_device", "is_complex", "is_contiguous", "is_floating_point",
    "ndimension", "nelement", "numel", "size", "stride",
}
# fmt: on


class Unstackable(Exception):
    """The message completes the sentence "The model cannot be stacked, because it ..."."""


def multiple(per_example: int) -> int:
    """Marks a node whose value is the batch size times a constant."""
    raise NotImplementedError


def constant(tensor: "Held") -> Tensor:
    return tensor.value


@dataclass(frozen=True)
class Held:
    """A tensor that is the same for every client, such as a frozen parameter."""

    value: Tensor


def trace(
    reference: Sequential, tensors: Sequence[Tensor], example: Inputs, training: bool
) -> fx.Graph:
    """A graph from (inputs, *tensors) to (logits, features).

    A node that makes a tensor has `meta["shape"]`, at batch size `SMALL`, and `meta["axis"]`: the
    axis that runs over examples, or None.
    """
    graph, other = (_record(reference, tensors, example, size, training) for size in (SMALL, LARGE))
    if [node.target for node in graph.nodes] != [node.target for node in other.nodes]:
        raise Unstackable("calls other operators from one batch to the next")
    for node, twin in list(zip(graph.nodes, other.nodes, strict=True)):
        if node.target is constant:
            if not torch.equal(node.args[0].value, twin.args[0].value):
                raise Unstackable("uses a tensor that it makes outside PyTorch's operators")
        else:
            with graph.inserting_before(node):
                node.args = _generalise(graph, node.args, twin.args)
                node.kwargs = _generalise(graph, dict(node.kwargs), dict(twin.kwargs))
        if "shape" in node.meta:
            node.meta["axis"] = _batch_axis(node, twin)
    return graph


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _record(
    reference: Sequential, tensors: Sequence[Tensor], example: Inputs, size: int, training: bool
) -> fx.Graph:
    inputs = map_inputs(lambda own: own.expand(size, *own.shape).clone(), example)
    copies = [
        tensor.detach().clone().requires_grad_(entry.trainable)
        for entry, tensor in zip(reference.layout.entries, tensors, strict=True)
    ]
    reference.bind(copies, training)
    recorder = _Recorder([inputs, *copies])
    randomness = _random_state(tensors[0].device)
    with torch.enable_grad(), recorder:
        logits = call_model(reference.module, inputs)
    if not torch.equal(randomness, _random_state(tensors[0].device)):
        raise Unstackable("draws random numbers outside dropout layers")
    if reference.replaced(copies):
        raise Unstackable("assigns to its own buffers")
    output = recorder.node(logits)
    recorder.graph.output((output, recorder.features or output))
    return recorder.graph


def _random_state(device: torch.device) -> Tensor:
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *own])


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Inputs]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.features: fx.Node | None = None
        # The tensors are kept so that their ids are not used again.
        self.known: dict[int, tuple[Tensor, fx.Node]] = {}
        for index, tensor in enumerate(arguments):
            self.remember(tensor, self.graph.placeholder(f"argument_{index}"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            raise Unstackable(f"has a recurrent layer ({name})")
        result = args[0].clone() if func in DROPOUTS else func(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        if not any(isinstance(part, Tensor) for part in parts) and name != "__setitem__":
            if result is None or name in METADATA:
                return result
            raise Unstackable(f"reads a tensor's values in Python ({name})")
        if not torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in args):
            raise Unstackable("turns gradients off, or has its own backward pass")
        node_args, node_kwargs = self.node(tuple(args)), self.node(kwargs)
        if name == "__get__":
            func, node_args = getattr, (*node_args, func.__self__.__name__)
        node = self.graph.call_function(func, node_args, node_kwargs)
        if func is functional.linear and args:
            self.features = node_args[0]
        self.remember(result, node)
        return result

    def node(self, value: Any) -> Any:
        def lookup(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if id(leaf) not in self.known:
                self.remember(leaf, self.graph.call_function(constant, (Held(leaf),)))  # type: ignore[arg-type]
            return self.known[id(leaf)][1]

        return fx.node.map_aggregate(value, lookup)

    def remember(self, value: Any, node: fx.Node) -> None:
        if isinstance(value, Tensor):
            self.known[id(value)] = value, node
            node.meta["shape"] = tuple(value.shape)
        elif isinstance(value, tuple | list | dict):
            parts = value if isinstance(value, dict) else dict(enumerate(value))
            node.meta["parts"] = [
                self.graph.call_function(operator.getitem, (node, key)) for key in parts
            ]
            for part, child in zip(parts.values(), node.meta["parts"], strict=True):
                self.remember(part, child)


def _generalise(graph: fx.Graph, small: Any, large: Any) -> Any:
    if isinstance(small, fx.Node):
        return small
    if isinstance(small, dict):
        return {key: _generalise(graph, small[key], large[key]) for key in small}
    if isinstance(small, tuple | list) and len(small) == len(large):
        parts = [_generalise(graph, *pair) for pair in zip(small, large, strict=True)]
        return tuple(parts) if isinstance(small, tuple) else parts
    if small == large:
        return small
    if isinstance(small, int) and small * LARGE == large * SMALL:
        return graph.call_function(multiple, (small // SMALL,))
    raise Unstackable(f"passes an operator a value that varies by batch ({small}, then {large})")


def _batch_axis(node: fx.Node, twin: fx.Node) -> int | None:
    sizes = list(zip(node.meta["shape"], twin.meta["shape"], strict=False))
    axes = [axis for axis, (small, large) in enumerate(sizes) if small != large]
    reads_examples = any(source.meta.get("axis") is not None for source in node.all_input_nodes)
    if len(axes) == 1 and sizes[axes[0]][0] * LARGE == sizes[axes[0]][1] * SMALL:
        return axes[0]
    if axes or (reads_examples and not name_of(node).startswith(("new_", "to", "type_as"))):
        raise Unstackable(f"mixes the examples of a batch ({name_of(node)})")
    return None
