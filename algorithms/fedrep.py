"""FedRep (Collins et al., 2021, "Exploiting Shared Representations for Personalized Federated
Learning").

    h_i ← SGD(h_i) with the body w frozen;  y_i = SGD(w) with h_i frozen;  w ← w + Σ p_i (y_i − w)

A frozen part gets no weight decay, momentum or BatchNorm update. Before it is scored, every client
fits its head to the final body.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt

from fedrt import Device, Trained, Weights
from fedrt.algorithms.fedper import FedPer


class FedRep(FedPer):
    """Each client trains its own head first, and then the shared body under it."""

    weights: Literal["samples", "uniform"] = "uniform"
    head_epochs: NonNegativeInt | None = None
    """Epochs on the head in each visit: by default `local.epochs`."""
    body_epochs: NonNegativeInt = 1
    """Epochs on the body in each visit."""
    final_epochs: NonNegativeInt = 10
    """Epochs on the head before a client is scored. Both benchmarks have none."""
    finetune_part: Literal["all", "body"] = "all"
    """What fine-tuning trains. FedZoo-Bench's newcomers tune only the body."""

    async def train(self, device: Device, model: Weights) -> Trained[Any]:
        epochs = device.local.epochs if self.head_epochs is None else self.head_epochs
        head = await device.train(model, only=model.head, epochs=epochs, role="head")
        body = await device.train(head.weights, only=model.body, epochs=self.body_epochs)
        return replace(body, start=model)

    async def personal(self, device: Device, model: Weights, **_: Any) -> Weights:
        return await self.fit_head(device, self.join(device, model))

    async def fit_head(self, device: Device, model: Weights) -> Weights:
        return (await device.train(model, only=model.head, epochs=self.final_epochs)).weights

    async def finetune(self, device: Device, model: Weights) -> Weights:
        if self.finetune_part == "all":
            return await super().finetune(device, model)
        return (await device.train(model, only=model.body)).weights
