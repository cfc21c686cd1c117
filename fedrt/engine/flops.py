"""The arithmetic of a pass of the plain module, by the formulas of torch's `FlopCounterMode`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fedrt.base.inputs import Inputs
from fedrt.base.streams import seeded
from fedrt.engine.architecture import Architecture
from fedrt.engine.context import Context
from fedrt.engine.effort import Effort, Pass
from fedrt.engine.sequential import Sequential
from fedrt.plugin.weights import Weights


class Flops:
    def __init__(
        self, architecture: Callable[[str], Architecture], sample: Callable[[int], Inputs]
    ) -> None:
        """`sample` gives a batch of so many examples."""
        self._architecture, self._sample = architecture, sample
        self._measured = functools.cache(self._measure)

    def of(self, effort: Effort) -> int:
        return sum(count * self._of_pass(*batch) for batch, count in effort.batches.items())

    def of_step(self, rows: int) -> int:
        """A plain step of the run's model, near enough."""
        return 3 * self._of_pass(Pass("", True), rows)

    def bytes_an_example(self) -> int:
        """Of all that the run's model makes to score one, as though it freed nothing."""
        fewer, more = self._measured(Pass("", False), 2, 3)
        return max(more.bytes - fewer.bytes, 1)

    def _of_pass(self, kind: Pass, rows: int) -> int:
        """Where each row adds the same, three small batches stand for all larger ones."""
        two, three, four = (tally.flops for tally in self._measured(kind, 2, 3, 4))
        if three - two == four - three:
            return two + (rows - 2) * (three - two)
        return self._measured(kind, rows)[0].flops

    def _measure(self, kind: Pass, *sizes: int) -> list["_Tally"]:
        architecture = self._architecture(kind.architecture)
        module, layout = architecture.module, architecture.layout
        # A pass may change the module's buffers and attributes, so it runs on a copy.
        spare = copy.deepcopy(module, {id(own): own for own in module.parameters()})
        weights = Weights.of(module, layout)
        bound = architecture.bind(weights.like(weights.flat[None]), kind.differentiates)
        leaves = [tensor for tensor in bound.tensors if tensor.requires_grad]
        network, counts = Sequential(spare, layout), []
        with seeded("probe"), torch.enable_grad(), _unfused():
            for rows in sizes:
                inputs = self._sample(rows)
                with _Tally() as forward:
                    context = Context(1, rows, kind.training)
                    logits, _ = architecture.run(bound, inputs, context, network)
                with _Tally() as backward:
                    if leaves and logits.requires_grad:
                        torch.autograd.grad(logits.sum(), leaves, allow_unused=True)
                counts.append(backward if kind.differentiates else forward)
        return counts


class _Tally(TorchDispatchMode):
    """`FlopCounterMode` itself imports the compiler, which takes longer than a small run."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops: int = 0
        self.bytes: int = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(func, "overloadpacket", None)):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        if not getattr(func, "is_view", False):
            parts = result if isinstance(result, tuple | list) else [result]
            self.bytes += sum(
                own.numel() * own.itemsize for own in parts if isinstance(own, Tensor)
            )
        return result


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Fused recurrences and attention have no formula on some devices, and would count as free."""
    with contextlib.ExitStack() as undo:
        backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
        for backend in backends:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
