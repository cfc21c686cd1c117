"""FML (Shen et al., 2020, "Federated Mutual Learning").

On every batch, the client's own model v_i and its copy y of the global model teach each other.
Each has its own optimizer, and takes the other's class probabilities π as a constant.

    v_i descends α ℓ + (1 − α) KL(π_y ‖ π_v);  y descends β ℓ + (1 − β) KL(π_v ‖ π_y)

The server averages y as in FedAvg. v_i never travels, so it may have any architecture.
"""

from typing import Literal

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedrt import Batch, Device, FedAvg, Federation, Output, Rule, Trained, Upload, Weights


class Mutual(Rule):
    """Trains `peer` beside the model. Each blend is the weights of ℓ and of KL."""

    peer: Weights
    blend: tuple[float, float] = (1, 1)
    peer_blend: tuple[float, float] = (1, 1)

    def step(self, batch: Batch, model: Weights) -> None:
        mine, theirs = batch.accumulate(lambda part: self.gradients(part, model))
        batch.descend(model, mine)
        batch.descend(self.peer, theirs)

    def gradients(self, batch: Batch, model: Weights) -> tuple[Weights, Weights]:
        mine, theirs = batch.forward(model), batch.forward(self.peer)
        return (
            mine.gradient(taught(mine, theirs, *self.blend)),
            theirs.gradient(taught(theirs, mine, *self.peer_blend)),
        )


def taught(student: Output, teacher: Output, by_labels: float, by_teacher: float) -> Tensor:
    return by_labels * student.loss + by_teacher * student.divergence(teacher.logits)


class FML(FedAvg):
    """A personal model of any architecture and the global one learn from each other."""

    alpha: float = Field(0.5, ge=0, le=1)
    """α, the weight of the labels for the personal model."""
    beta: float = Field(0.5, ge=0, le=1)
    """β, the weight of the labels for the global model."""
    personal_kl: NonNegativeFloat | None = None
    """Replaces 1 − α. FedBench sets all four weights to 1."""
    global_kl: NonNegativeFloat | None = None
    """Replaces 1 − β."""
    architectures: tuple[str, ...] = ()
    """Names of models, dealt to the clients in turn. By default all have the run's model."""
    weights: Literal["samples", "uniform"] = "uniform"
    """Whether a client counts by its number of examples, or all count alike."""
    final_update: bool = False
    """Train once more against the last global model before evaluation, as FedBench does."""

    def setup(self, fed: Federation) -> None:
        for name in self.architectures:
            fed.new_model("refuse a wrong name now", name)

    async def client(self, device: Device, model: Weights) -> Upload:
        trained = await self.teach(device, model)
        device.state["personal"] = trained.weights
        return {"update": self.mean(trained.rule.peer - model)}

    async def teach(self, device: Device, model: Weights) -> Trained[Mutual]:
        personal_kl = 1 - self.alpha if self.personal_kl is None else self.personal_kl
        global_kl = 1 - self.beta if self.global_kl is None else self.global_kl
        rule = Mutual(model, (self.alpha, personal_kl), (self.beta, global_kl))
        return await device.train(device.state.get("personal") or self.fresh(device), rule)

    def fresh(self, device: Device) -> Weights:
        if not self.architectures:
            return device.initial
        return device.new_model(self.architectures[device.id % len(self.architectures)])

    async def personal(self, device: Device, model: Weights) -> Weights:
        if self.final_update:
            return (await self.teach(device, model)).weights
        return device.state.get("personal") or model

    async def newcomer(self, device: Device, model: Weights) -> Weights:
        return (await self.teach(device, model)).weights
