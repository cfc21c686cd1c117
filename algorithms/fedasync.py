"""FedAsync (Xie, Koyejo and Gupta, 2019, "Asynchronous Federated Optimization").

Whenever a client's trained model y arrives, on the simulated clock:

    w ← (1 − α s(τ)) w + α s(τ) y,  with  s(τ) = (1 + τ)^−a

The staleness τ is the number of rounds since that client downloaded. A round is one such step.
"""

from typing import ClassVar

from pydantic import Field, NonNegativeFloat

from fedrt import Device, Federation, Mean, Pull, Upload, Weights
from fedrt.algorithms.fedbuff import Asynchronous


class FedAsync(Asynchronous):
    """Each trained model is mixed into the global one as it arrives."""

    uploads_updates: ClassVar[bool] = False

    alpha: float = Field(0.6, gt=0, le=1)
    """α, the weight of a model that is not stale."""
    rho: NonNegativeFloat = 0.005
    """ρ, the strength of the client's proximal term."""

    def server(self, fed: Federation) -> None:
        for weight, upload in self.arrivals(fed, 1):
            fed.model += self.alpha * weight * (upload["model"] - fed.model)

    async def client(self, device: Device, model: Weights) -> Upload:
        return {"model": Mean((await device.train(model, Pull(model, self.rho))).weights)}
