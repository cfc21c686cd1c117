"""A model's structure, ready to run with any weights."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedrt.base.inputs import Inputs, map_inputs
from fedrt.base.references import describe
from fedrt.base.streams import seeded
from fedrt.engine.context import Context, Network
from fedrt.engine.kernels import Chain
from fedrt.engine.sequential import Sequential
from fedrt.engine.stacked import Stacked
from fedrt.engine.tracing import Unstackable
from fedrt.plugin.layout import Layout
from fedrt.plugin.weights import Weights

PROBE_WIDTH = 4
# Far above rounding, and far below what a wrongly stacked operator does.
PROBE_TOLERANCE = 0.02
# Now and then rounding tips a ReLU or a maximum, and a gradient jumps. A fault shows in every draw.
PROBE_DRAWS = 3


class Bound(NamedTuple):
    """Stacked weights, and views of them of which the trainable ones are leaves for autograd."""

    flat: Tensor
    tensors: list[Tensor]


class Architecture:
    def __init__(self, module: nn.Module, name: str, head: Sequence[str]) -> None:
        self.module = module
        self.layout = Layout.of(module, name, head)
        self.reference = Sequential(module, self.layout)
        self.network: Network = self.reference
        self.integers = [
            (index, entry.dtype)
            for index, entry in enumerate(self.layout.entries)
            if not entry.dtype.is_floating_point
        ]

    @property
    def stacks(self) -> bool:
        return self.network is not self.reference

    @property
    def channels_last(self) -> bool:
        return isinstance(self.network, Stacked) and self.network.channels_last

    def chain(self, training: bool) -> Chain | None:
        return self.network.chains[training] if isinstance(self.network, Stacked) else None

    def stack(self, sample: Inputs, compiled: bool) -> None:
        """Switches to a stacked network that matches the module, or says why not.

        `sample` has `2 * PROBE_WIDTH` examples.
        """
        weights = Weights.of(self.module, self.layout)
        try:
            with seeded("probe"), torch.enable_grad():
                tensors = list(weights.state_dict().values())
                stacked = Stacked(self.reference, tensors, _rows(sample, 0), compiled)
                if not any(self._agrees(stacked, weights, sample) for _ in range(PROBE_DRAWS)):
                    raise Unstackable("gives other results when clients' batches are joined")
        except Unstackable:
            raise
        except Exception as error:
            reason = describe(error).splitlines()[0]
            raise Unstackable(f"uses an operator that fails on a stack ({reason})") from error
        self.network = stacked

    def bind(self, model: Weights, trainable: Layout | None) -> Bound:
        if model.layout is not self.layout:
            missing = [name for name in self.layout.spans if name not in model.layout.spans]
            raise ValueError(f"These weights lack {', '.join(missing)}. Join the parts with `|`.")
        # `.data` gives each view a version of its own, so updating a buffer spoils no gradient.
        tensors = [
            tensor.data.requires_grad_(trainable is not None and entry.name in trainable.spans)
            for entry, tensor in model.items()
        ]
        return Bound(model.flat, tensors)

    def run(
        self,
        bound: Bound,
        inputs: Inputs,
        context: Context,
        network: Network | None = None,
    ) -> tuple[Tensor, Tensor]:
        context.weights, tensors = bound
        typed = list(tensors)
        for index, dtype in self.integers:
            typed[index] = tensors[index].round().to(dtype)
        outputs = (network or self.network)(typed, inputs, context)
        if context.training:
            for index, _ in self.integers:
                tensors[index].copy_(typed[index])
        return outputs

    def instantiate(self, model: Weights) -> nn.Module:
        module = copy.deepcopy(self.module)
        # Frozen parameters, and second names of tied ones, are not among the weights.
        module.load_state_dict(model.state_dict(), strict=False)
        return module

    def _agrees(self, stacked: Stacked, weights: Weights, sample: Inputs) -> bool:
        """Two clients with different weights, the second with a short batch."""
        pair = weights.like(weights.flat.repeat(2, 1))
        moved = pair.parameters.flat
        moved += (moved.abs() + 0.01) * 0.1 * torch.randn_like(moved)
        sizes = [PROBE_WIDTH, PROBE_WIDTH - 1]
        real = (torch.arange(2 * PROBE_WIDTH, device=pair.flat.device) < sum(sizes)).view(2, -1)
        keys = torch.tensor([1, 2], dtype=torch.int32, device=pair.flat.device)

        def outcome(network: Network, flat: Tensor, rows: slice, context: Context) -> list[Tensor]:
            bound = self.bind(weights.like(flat.clone()), self.layout.parameters)
            logits = self.run(bound, _rows(sample, rows), context, network)[0]
            logits = logits[: sum(sizes)].reshape(min(len(logits), sum(sizes)), -1)
            leaves = [tensor for tensor in bound.tensors if tensor.requires_grad]
            parts = torch.autograd.grad(logits.sin().sum(), leaves, materialize_grads=True)
            return [logits, torch.cat([part.reshape(len(flat), -1) for part in parts], 1)]

        together = outcome(
            stacked, pair.flat, slice(None), Context(2, PROBE_WIDTH, True, real, keys)
        )
        alone = [
            outcome(
                self.reference,
                flat[None],
                slice(start, start + size),
                Context(1, size, True, None, key[None]),
            )
            for flat, start, size, key in zip(pair.flat, (0, PROBE_WIDTH), sizes, keys, strict=True)
        ]
        return all(
            (got - expected).norm() <= PROBE_TOLERANCE * expected.norm() + 1e-6
            for got, expected in zip(
                together, map(torch.cat, zip(*alone, strict=True)), strict=True
            )
        )


def _rows(inputs: Inputs, rows: int | slice) -> Inputs:
    found: Inputs = map_inputs(lambda own: own[rows].clone(), inputs)
    return found
