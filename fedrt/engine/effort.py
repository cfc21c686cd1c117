"""The passes that a method ran, whichever engine ran them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedrt.plugin.layout import Layout


class Pass(NamedTuple):
    architecture: str
    training: bool
    differentiates: Layout | None = None
    """None for a forward pass. A backward pass has the entries whose gradient it gives."""


@dataclass
class Effort:
    batches: Counter[tuple[Pass, int]] = field(default_factory=Counter)
    """How often each pass ran on so many real rows."""
    seconds: float = 0.0

    def add(self, kind: Pass, sizes: Iterable[int]) -> None:
        for rows, count in Counter(sizes).items():
            if rows:
                self.batches[kind, rows] += count

    @property
    def passes(self) -> float:
        """In plain steps, of which the forward pass is a third and the backward pass the rest."""
        counts = self.batches.items()
        return sum(n * (2 if kind.differentiates else 1) for (kind, _), n in counts) / 3

    def follow(self, module: nn.Module, layout: Layout) -> nn.Module:
        """Counts the calls of a module that a method runs by itself."""

        def count(module: nn.Module, _: Any, outputs: Tensor) -> None:
            kind, sizes = Pass(layout.architecture, module.training), [len(outputs)]
            self.add(kind, sizes)
            if outputs.requires_grad:
                moving = {name for name, own in module.named_parameters() if own.requires_grad}
                back = kind._replace(differentiates=layout.where(lambda e: e.name in moving))
                outputs.register_hook(lambda _: self.add(back, sizes))

        module.register_forward_hook(count)
        return module
