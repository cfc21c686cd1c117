"""MOON (Li, He and Song, 2021, "Model-Contrastive Federated Learning").

FedAvg on the loss ℓ + μ log(1 + exp(s⁻ − s⁺)), where z is the input of the last linear layer and

    s⁺ = cos(z_y, z_w) / τ;  s⁻ = cos(z_y, z_q) / τ

w is the model as downloaded and q the client's model from its last visit. Both are frozen, in
evaluation mode. z comes from the projection head that `model.projection` adds; FedZoo-Bench has
`model.projection=none`.
"""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

from fedrt import Batch, Device, FedAvg, Output, Rule, Trained, Weights


class Contrast(Rule):
    toward: Weights
    away: Weights
    mu: float
    temperature: float

    def loss(self, batch: Batch, output: Output) -> Tensor:
        own = output.features.flatten(1)
        near, far = (
            functional.cosine_similarity(own, batch.predict(model).features.flatten(1))
            for model in (self.toward, self.away)
        )
        return output.loss + self.mu * functional.softplus((far - near) / self.temperature)


class Moon(FedAvg):
    """Representations are drawn toward the global model's and away from the client's last."""

    defaults: ClassVar[dict[str, Any]] = {"model.projection": 256}

    mu: NonNegativeFloat = 1.0
    """μ, the weight of the contrastive loss."""
    temperature: PositiveFloat = 0.5
    """τ, which divides the cosines."""
    first_visit: Literal["current", "initial"] = "current"
    """The model that stands for q at first: w, or the initial one as in FedZoo-Bench."""

    async def train(self, device: Device, model: Weights) -> Trained[Contrast]:
        previous = device.state.get("previous") or (
            model if self.first_visit == "current" else device.initial
        )
        trained = await device.train(model, Contrast(model, previous, self.mu, self.temperature))
        device.state["previous"] = trained.weights
        return trained
