"""Per-FedAvg (Fallah, Mokhtari and Ozdaglar, 2020, "Personalized Federated Learning with
Theoretical Guarantees: A Model-Agnostic Meta-Learning Approach").

FedAvg with a local step that takes two or three batches, where h = g(y − α g(y; b₁); b₂):

    first-order:   y ← y − β h
    Hessian-free:  y ← y − β (h − α (g(y + δh; b₃) − g(y − δh; b₃)) / 2δ)

β is `local.lr`, and there is no momentum. Only the pass over b₂ updates BatchNorm statistics.
A client's own model is w after one step of size α. That step always takes one batch, so
`local.accumulate` averages several h.
"""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from fedrt import Batch, Device, FedAvg, Federation, InputError, Rule, Trained, Weights


class FirstOrder(Rule):
    probe: Weights
    alpha: float

    @property
    def batches(self) -> int:
        return 2

    def gradient(self, batch: Batch, model: Weights) -> Weights:
        inner = self.direction(batch, self.probe.copy_(model))
        adapted = self.probe.add_(inner, -self.alpha).copy_(model.buffers)
        outer = self.direction(batch.following[0], adapted)
        model.copy_(adapted.buffers)
        return outer

    def direction(self, batch: Batch, model: Weights) -> Weights:
        return batch.forward(model).gradient()


class HessianFree(FirstOrder):
    delta: float

    @property
    def batches(self) -> int:
        return 3

    def gradient(self, batch: Batch, model: Weights) -> Weights:
        outer, third = super().gradient(batch, model), batch.following[1]
        ahead = self.direction(third, self.probe.copy_(model).add_(outer, self.delta))
        behind = self.direction(third, self.probe.add_(outer, -2 * self.delta))
        return outer.add_(ahead.add_(behind, -1), -self.alpha / (2 * self.delta))


class SharedMomentum(FirstOrder):
    velocity: Weights
    momentum: float

    def direction(self, batch: Batch, model: Weights) -> Weights:
        direction = super().direction(batch, model).add_(self.velocity, self.momentum)
        self.velocity.copy_(direction)
        return direction


class PerFedAvg(FedAvg):
    """Learns a model that one gradient step adapts to any client."""

    weights: Literal["samples", "uniform"] = "uniform"
    alpha: NonNegativeFloat = 0.01
    """α, the size of the adapting step."""
    variant: Literal["first_order", "hessian_free", "shared_momentum"] = "first_order"
    """`shared_momentum` is FedZoo-Bench's: first-order, with one momentum buffer for both steps."""
    delta: PositiveFloat = 0.001
    """δ, the width of the finite difference in `hessian_free`."""

    def setup(self, fed: Federation) -> None:
        if self.variant == "shared_momentum" and (fed.local.nesterov or fed.local.accumulate > 1):
            raise InputError(
                "algorithm.variant=shared_momentum applies plain momentum at every batch. "
                "Choose another variant, or leave out local.nesterov and local.accumulate."
            )

    async def train(self, device: Device, model: Weights) -> Trained[Any]:
        rule = FirstOrder(model, self.alpha)
        if self.variant == "hessian_free":
            rule = HessianFree(model, self.alpha, self.delta)
        elif self.variant == "shared_momentum":
            at_rest = model.parameters.zeros()
            rule = SharedMomentum(model, self.alpha, at_rest, device.local.momentum)
        return await device.train(model, rule, momentum=0)

    async def personal(self, device: Device, model: Weights) -> Weights:
        plain: dict[str, Any] = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "clip": None}
        adapted = await device.train(model, epochs=1, steps=1, accumulate=1, lr=self.alpha, **plain)
        return adapted.weights | model.buffers
