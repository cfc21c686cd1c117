"""The stacked network: several clients' copies of a module, run as one on their joined batches.

An operator that touches no weights treats each example alone, so it runs unchanged on the larger
batch. Only those that touch weights are replaced: by hand where speed matters, otherwise by vmap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from fedrt.base.inputs import Inputs
from fedrt.engine import operators
from fedrt.engine.context import Context
from fedrt.engine.dropout import DROPOUTS
from fedrt.engine.fusion import convolves, fuse
from fedrt.engine.kernels import Chain
from fedrt.engine.sequential import Sequential
from fedrt.engine.steady import steady
from fedrt.engine.tracing import multiple, name_of, trace

# Operators that need the context even when they touch no weights.
CONTEXTUAL: dict[Any, Callable[..., Tensor]] = {
    **DROPOUTS,
    functional.batch_norm: operators.batch_norm,
}


class Stacked:
    def __init__(
        self, reference: Sequential, tensors: Sequence[Tensor], example: Inputs, compiled: bool
    ) -> None:
        self.programs: dict[bool, _Program] = {}
        self.chains: dict[bool, Chain | None] = {}
        """In training and out of it: the whole network as one chain of kernels, if it is one."""
        for training in (True, False):
            graph = _stack(trace(reference, tensors, example, training), tensors[0].is_cuda)
            self.chains[training] = fuse(graph, reference.layout, compiled)
            self.programs[training] = _Program(graph)
        inputs = graph.find_nodes(op="placeholder")[1]
        self.channels_last = tensors[0].is_cpu and all(map(convolves, inputs.users))
        """Whether images are best handed over with their channels last."""
        self.normalises = any(node.target is operators.batch_norm for node in graph.nodes)
        """Whether it must be told which rows are padding."""

    def __call__(
        self, tensors: Sequence[Tensor], inputs: Inputs, context: Context
    ) -> tuple[Tensor, Tensor]:
        logits, features = self.programs[context.training](context, inputs, *tensors)
        return logits, features


def _stack(graph: fx.Graph, on_gpu: bool) -> fx.Graph:
    """Rewrites a traced graph to take (context, inputs, *stacked tensors)."""
    inputs, *weights = graph.find_nodes(op="placeholder")
    with graph.inserting_before(inputs):
        context = graph.placeholder("context")
    per_client = set(weights)
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        sources, node.target = node.all_input_nodes, steady(node.target, on_gpu)
        if node.target is Tensor.view and not isinstance(node.args[-1], torch.dtype):
            # The module's author counted on contiguous images, and ours have their channels last.
            node.target = Tensor.reshape
        if node.target is multiple:
            _replace(node, _joined_size, context)
        elif node.target in CONTEXTUAL and node.meta["axis"] == 0:
            _replace(node, CONTEXTUAL[node.target], context)
        elif per_client.isdisjoint(sources):
            continue
        elif node.target in operators.LAYERS and _is_plain_layer(node, per_client):
            _replace(node, operators.LAYERS[node.target], context)
        else:
            if all(part.meta.get("axis") is None for part in node.meta.get("parts", [node])):
                per_client.add(node)
            if not _holds_for_a_stack(node):
                _replace(node, _by_client(node, per_client), context)
    return graph


def _replace(node: fx.Node, target: Callable[..., Any], context: fx.Node) -> None:
    node.target, node.args = target, (context, *node.args)


def _joined_size(context: Context, per_example: int) -> int:
    return context.clients * context.width * per_example


def _is_plain_layer(node: fx.Node, per_client: set[fx.Node]) -> bool:
    batch, *weights = node.all_input_nodes
    return batch.meta.get("axis") == 0 and per_client.issuperset(weights)


def _holds_for_a_stack(node: fx.Node) -> bool:
    """Picking from a tuple, and counting batches."""
    sources = node.all_input_nodes
    return len(sources) == 1 and ("parts" in sources[0].meta or name_of(node) == "add_")


def _by_client(node: fx.Node, per_client: set[fx.Node]) -> Callable[..., Any]:
    """Maps any operator over the clients, with the batch split into each one's rows."""
    operation: Any = node.target
    sources: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), sources.append)
    sizes = [isinstance(s, fx.Node) and s.target is _joined_size for s in sources]
    splits = [s.meta.get("axis") if isinstance(s, fx.Node) else None for s in sources]
    mapped = [
        0 if isinstance(source, fx.Node) and source in per_client else split
        for source, split in zip(sources, splits, strict=True)
    ]
    joins = [part.meta.get("axis") for part in node.meta.get("parts", [node])]
    present = ["shape" in part.meta for part in node.meta.get("parts", [node])]

    def run(context: Context, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        fx.node.map_aggregate((args, kwargs), leaves.append)
        for index, (is_size, split) in enumerate(zip(sizes, splits, strict=True)):
            if is_size:
                leaves[index] //= context.clients
            elif split is not None:
                leaves[index] = leaves[index].unflatten(split, (context.clients, -1))

        def for_one_client(*own: Any) -> list[Tensor]:
            remaining = iter(own)
            own_args, own_kwargs = fx.node.map_aggregate((args, kwargs), lambda _: next(remaining))
            result = operation(*own_args, **own_kwargs)
            parts = result if isinstance(result, tuple | list) else [result]
            return [part for part in parts if part is not None]

        outputs = iter(torch.vmap(for_one_client, tuple(mapped))(*leaves))
        parts = [
            _join(next(outputs), axis) if p else None
            for axis, p in zip(joins, present, strict=True)
        ]
        return parts if "parts" in node.meta else parts[0]

    return run


def _join(by_client: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return by_client
    return by_client.movedim(0, axis).flatten(axis, axis + 1).contiguous()


class _Program:
    """Runs a graph, and drops each value after its last use."""

    def __init__(self, graph: fx.Graph) -> None:
        self.arguments = graph.find_nodes(op="placeholder")
        (self.output,) = graph.find_nodes(op="output")
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        self.calls = [
            (node, [source for source in node.all_input_nodes if last_use[source] is node])
            for node in graph.nodes
            if node.op == "call_function"
        ]

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.arguments, arguments, strict=True))
        for node, finished in self.calls:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            for source in finished:
                del values[source]
        return fx.map_arg(self.output.args[0], values.__getitem__)
