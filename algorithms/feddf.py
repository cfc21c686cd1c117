"""FedDF (Lin, Kong, Stich and Jaggi, 2020, "Ensemble Distillation for Robust Model Fusion in
Federated Learning").

    y_i = SGD(w);  z(x) = the mean of the y_i's logits, for x in the server's unlabelled set
    w ← Adam(Σ p_i y_i) on τ² KL(softmax(z / τ) ‖ softmax(logits / τ))

The paper stops distilling by a labelled set on the server; here the number of epochs is fixed, and
the cosine schedule moves once an epoch. All clients share one architecture. Outputs that are no
logits learn z by squared error. FedZoo-Bench's clients train with `local.optimizer=adam`.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedrt import Batch, Device, FedAvg, Federation, Output, Rule, Upload, Weights


class Distil(Rule):
    temperature: float

    def loss(self, batch: Batch, output: Output) -> Tensor:
        return output.divergence(batch.extras, self.temperature)


class FedDF(FedAvg):
    """The server distils the ensemble of the clients' models into their mean."""

    defaults: ClassVar[dict[str, Any]] = {"partition.unlabelled": 200}

    temperature: PositiveFloat = 1.0
    """τ, which softens both sets of logits."""
    distil_epochs: NonNegativeInt = 5
    """Passes over the unlabelled set in each round."""
    distil_batch_size: PositiveInt = 128
    distil_lr: PositiveFloat = 1e-3
    """Adam's learning rate in the first of those passes."""
    distil_schedule: Literal["cosine", "constant"] = "cosine"

    @property
    def needs(self) -> set[str]:
        return {"unlabelled"}

    def server(self, fed: Federation) -> None:
        updates = fed.ask(self.client, fed.sample(), model=fed.model)["update"]
        sizes = {client: fed.size(client) if self.weights == "samples" else 1 for client in updates}
        mean = sum(sizes[client] * updates[client] for client in updates) / sum(sizes.values())
        teachers = [fed.model + update for update in updates.values()]
        fed.model = fed.run(self.distil(fed.unlabelled, fed.model + mean, teachers))

    async def client(self, device: Device, model: Weights) -> Upload:
        return {"update": (await self.train(device, model)).update}

    async def distil(self, pool: Device, student: Weights, teachers: list[Weights]) -> Weights:
        logits = torch.stack([(await pool.predict(model)).logits for model in teachers]).mean(0)
        # From the defaults, since the clients' recipe is not the server's.
        adam = type(pool.local)(
            optimizer="adam",
            epochs=1,
            batch_size=self.distil_batch_size,
            lr=self.distil_lr,
            schedule=self.distil_schedule,
        )
        rule, progress = Distil(self.temperature), None
        for epoch in range(1, self.distil_epochs + 1):
            pool.local = adam.in_round(epoch, self.distil_epochs)
            trained = await pool.train(student, rule, extras=logits, resume=progress)
            student, progress = trained.weights, trained.progress
        return student
