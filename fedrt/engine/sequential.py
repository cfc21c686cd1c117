"""The reference network: the user's own module, called on one client's batch."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedrt.base.inputs import Inputs, call_model
from fedrt.engine import operators
from fedrt.engine.context import Context
from fedrt.engine.dropout import DROPOUTS
from fedrt.engine.steady import steady
from fedrt.plugin.layout import Layout


class Sequential:
    def __init__(self, module: nn.Module, layout: Layout) -> None:
        # The copy shares every tensor, so a large frozen model is held once.
        shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        self.module = copy.deepcopy(module, shared).train()
        self.layout = layout
        tensors = self.module.state_dict(keep_vars=True)
        indices = {id(tensors[entry.name]): index for index, entry in enumerate(layout.entries)}
        # Every place that holds an entry: tied weights have several.
        self.places: list[tuple[dict[str, Any], str, int]] = [
            (table, name, indices[id(tensor)])
            for layer in self.module.modules()
            for table in (layer._parameters, layer._buffers)
            for name, tensor in table.items()
            if id(tensor) in indices
        ]

    def __call__(
        self, tensors: Sequence[Tensor], inputs: Inputs, context: Context
    ) -> tuple[Tensor, Tensor]:
        own = [tensor.squeeze(0) for tensor in tensors]
        self.bind(own, context.training)
        with _SharedSemantics(context, tensors[0].is_cuda) as mode:
            logits = call_model(self.module, inputs)
        for index, replacement in self.replaced(own):
            own[index].copy_(replacement.detach())
        return logits, logits if mode.features is None else mode.features

    def bind(self, tensors: Sequence[Tensor], training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)
        for table, name, index in self.places:
            table[name] = tensors[index]

    def replaced(self, tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Buffers that the module assigned anew, instead of changing them in place."""
        return [(i, table[name]) for table, name, i in self.places if table[name] is not tensors[i]]


class _SharedSemantics(TorchFunctionMode):
    """Gives the module what a stack has: keyed dropout, lone examples in BatchNorm, features."""

    def __init__(self, context: Context, on_gpu: bool) -> None:
        super().__init__()
        self.context, self.on_gpu = context, on_gpu
        self.features: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and args:
            self.features = args[0]
        elif func in DROPOUTS:
            return DROPOUTS[func](self.context, *args, **kwargs)
        elif func is functional.batch_norm and args[0].numel() == args[0].shape[1]:
            return operators.batch_norm(self.context, *args, **kwargs)
        return steady(func, self.on_gpu)(*args, **kwargs)
