"""FedEM (Marfoq et al., 2021, "Federated Multi-Task Learning under a Mixture of Distributions").

The server has M components w_k, and each client its shares π_i of them. In a visit:

    E step:  q_ek = softmax over k of (log π_ik − ℓ(w_k; e)) for each example e;  π_ik ← mean_e q_ek
    M step:  y_ik = SGD(w_k) on the loss q_ek ℓ(y; e);  w_k ← w_k + Σ p_i (y_ik − w_k)

A client predicts with Σ π_ik softmax(w_k(x)). One that was never sampled takes an E step first.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from fedrt import Batch, Device, FedAvg, Federation, Mixture, Output, Rule, Upload, Weights


class Responsible(Rule):
    def loss(self, batch: Batch, output: Output) -> Tensor:
        return batch.extras * output.loss


class FedEM(FedAvg):
    """Clients share several models, and each learns in what proportions they explain its data."""

    components: int = Field(3, ge=1, le=1000)
    """M, the number of shared models."""

    def setup(self, fed: Federation) -> None:
        others = [fed.new_model(f"component {k}") for k in range(1, self.components)]
        fed.state["components"] = [fed.model, *others]

    def server(self, fed: Federation) -> None:
        models = fed.state["components"]
        reply = fed.ask(self.visit, fed.sample(), models=models)
        fed.state["components"] = [model + reply[f"update {k}"] for k, model in enumerate(models)]

    async def visit(self, device: Device, models: list[Weights]) -> Upload:
        responsibilities = await self.expect(device, models)
        trained = [
            await device.train(model, Responsible(), extras=own)
            for model, own in zip(models, responsibilities, strict=True)
        ]
        device.local_model = Mixture([own.weights for own in trained], device.state["shares"])
        return {f"update {k}": self.mean(own.update) for k, own in enumerate(trained)}

    async def expect(self, device: Device, models: list[Weights]) -> Tensor:
        """Updates π and returns q, with a row for each component."""
        shares = device.state.setdefault("shares", [1 / len(models)] * len(models))
        losses = torch.stack([(await device.predict(model)).losses for model in models])
        responsibilities = (losses.new_tensor(shares).log()[:, None] - losses).softmax(0)
        if device.size:
            device.state["shares"] = responsibilities.mean(1).tolist()
        return responsibilities

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        return {"models": fed.state["components"]}

    async def personal(self, device: Device, models: list[Weights]) -> Mixture:
        if "shares" not in device.state:
            await self.expect(device, models)
        return Mixture(models, device.state["shares"])
