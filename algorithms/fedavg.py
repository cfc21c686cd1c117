"""FedAvg (McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data").

    y_i = SGD(w);  w ← w + Σ p_i (y_i − w)
"""

from typing import Any, Literal

from fedrt import Algorithm, Device, Federation, Mean, Trained, Upload, Weights


class FedAvg(Algorithm):
    """The mean of the clients' updates."""

    weights: Literal["samples", "uniform"] = "samples"
    """Whether a client counts by its number of examples, or all count alike."""

    def server(self, fed: Federation) -> None:
        fed.model += fed.ask(self.client, fed.sample(), model=fed.model)["update"]

    async def client(self, device: Device, model: Weights, *args: Any, **kwargs: Any) -> Upload:
        trained = await self.train(device, model)
        return {"update": self.mean(trained.update)}

    async def train(self, device: Device, model: Weights) -> Trained[Any]:
        return await device.train(model)

    def mean(self, value: Any) -> Mean:
        return Mean(value, None if self.weights == "samples" else 1)
