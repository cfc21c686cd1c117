"""FedProx (Li et al., 2020, "Federated Optimization in Heterogeneous Networks").

FedAvg with μ(y − w) added to each gradient, where w is the model as downloaded.
"""

from typing import Literal

from pydantic import NonNegativeFloat

from fedrt import Device, FedAvg, Pull, Trained, Weights


class FedProx(FedAvg):
    """A proximal term keeps each client near the global model."""

    mu: NonNegativeFloat = 0.001
    """The strength of the proximal term."""
    ft_update: Literal["plain", "method"] = "plain"
    """`method` keeps the term during fine-tuning, as FedBench does."""

    async def train(self, device: Device, model: Weights) -> Trained[Pull]:
        return await device.train(model, Pull(model, self.mu))

    async def finetune(self, device: Device, model: Weights) -> Weights:
        if self.ft_update == "method":
            return (await self.train(device, model)).weights
        return await super().finetune(device, model)
