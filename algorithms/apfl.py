"""APFL (Deng, Kamani and Mahdavi, 2020, "Adaptive Personalized Federated Learning").

FedAvg on w. On each batch, with the mixture x = α_i v_i + (1 − α_i) y, and all at once:

    y ← y − η g(y);  v_i ← v_i − η α_i g(x);  α_i ← clamp(α_i − η ⟨v_i − y, g(x)⟩, 0, 1)

y and v_i have a momentum buffer each, and x trains v_i's BatchNorm statistics.
A client is scored with α_i v_i + (1 − α_i) w. A newcomer makes one visit from v = w.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedrt import Batch, Device, FedAvg, Rule, Trained, Upload, Weights


def gradient_at(batch: Batch, model: Weights) -> Weights:
    return batch.accumulate(lambda part: part.forward(model).gradient())


class Mix(Rule):
    mine: Weights
    alpha: Tensor
    scratch: Weights
    adaptive: bool
    shared_momentum: bool

    def step(self, batch: Batch, model: Weights) -> None:
        gradient = gradient_at(batch, model)
        torch.lerp(model.flat, self.mine.flat, self.alpha[:, None], out=self.scratch.flat)
        at_mixture = gradient_at(batch, self.scratch.copy_(self.mine.buffers))
        self.mine.copy_(self.scratch.buffers)
        slope = self.slope(model, at_mixture) if self.adaptive else 0
        at_mixture.flat.mul_(self.alpha[:, None])
        self.descend(batch, model, gradient)
        self.descend(batch, self.mine, at_mixture)
        self.alpha.sub_(batch.lr * slope).clamp_(0, 1)

    def slope(self, model: Weights, at_mixture: Weights) -> Tensor:
        """⟨v − y, g(x)⟩, worked out in the scratch space."""
        torch.sub(self.mine.flat, model.flat, out=self.scratch.flat)
        return self.scratch.parameters.flat.mul_(at_mixture.flat).sum(-1)

    def descend(self, batch: Batch, model: Weights, gradient: Weights) -> None:
        if self.shared_momentum:
            batch.descend(self.scratch.copy_(model), gradient)
            model.copy_(self.scratch)
        else:
            batch.descend(model, gradient)


class Overwrite(Mix):
    def step(self, batch: Batch, model: Weights) -> None:
        for own in (model, self.mine):
            self.descend(batch, own, gradient_at(batch, own))
        self.mine.flat.lerp_(model.flat, 1 - self.alpha[:, None])


class APFL(FedAvg):
    """Each client learns a model of its own, and how much of it to mix with the global one."""

    weights: Literal["samples", "uniform"] = "uniform"
    alpha: float = Field(0.75, ge=0, le=1)
    """α at the start: the personal model's share of the mixture."""
    adaptive: bool = True
    """Whether each client learns its α. FedZoo-Bench keeps it fixed."""
    variant: Literal["mixture", "overwrite"] = "mixture"
    """`overwrite` is FedZoo-Bench's: v steps along g(v), then becomes the mixture. α is fixed."""
    shared_momentum: bool = False
    """One momentum buffer serves both models, as in FedZoo-Bench."""

    async def client(self, device: Device, model: Weights) -> Upload:
        trained = await self.visit(device, model, device.state.get("personal") or device.initial)
        return {"update": self.mean(trained.update)}

    async def visit(self, device: Device, model: Weights, mine: Weights) -> Trained[Mix]:
        alpha = model.flat.new_tensor(device.state.get("alpha", self.alpha))
        kind = Mix if self.variant == "mixture" else Overwrite
        rule = kind(mine, alpha, model, self.adaptive, self.shared_momentum)
        trained = await device.train(model, rule)
        device.state.update(personal=trained.rule.mine, alpha=trained.rule.alpha.item())
        device.local_model = await self.personal(device, trained.weights)
        return trained

    async def personal(self, device: Device, model: Weights) -> Weights:
        if "personal" not in device.state:
            return model
        return model.like(model.flat.lerp(device.state["personal"].flat, device.state["alpha"]))

    async def newcomer(self, device: Device, model: Weights) -> Weights:
        await self.visit(device, model, model)
        return await self.personal(device, model)
