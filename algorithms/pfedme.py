"""pFedMe (Dinh, Tran and Nguyen, 2020, "Personalized Federated Learning with Moreau Envelopes").

From θ = y = w, on each batch:

    J times θ ← θ − η_p (g(θ) + λ(θ − y) + μθ);  then y ← y − ηλ(y − θ)

and w ← w + β Σ p_i (y_i − w). η is `local.lr`; μ replaces `local.weight_decay`, and there is no
momentum. BatchNorm statistics come from θ's passes. A client is scored with θ. The paper trains
every client in every round; it gives the same w to train the unsampled only when they are scored.
"""

from dataclasses import field
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedrt import Batch, Device, FedAvg, Federation, InputError, Pull, Upload, Weights


class Moreau(Pull):
    """θ is the model in training, and y the anchor."""

    inner_steps: int = field(kw_only=True)
    outer_step: Tensor = field(kw_only=True)
    """The outer learning rate times λ. As a tensor, it can fall without a new CUDA graph."""

    def step(self, batch: Batch, model: Weights) -> None:
        for _ in range(self.inner_steps):
            super().step(batch, model)
        self.anchor.flat.lerp_(model.parameters.flat, self.outer_step[:, None])


class PFedMe(FedAvg):
    """Each client solves a proximal problem on every batch, and the model follows the solutions."""

    weights: Literal["samples", "uniform"] = "uniform"
    lam: PositiveFloat = 15.0
    """λ, the strength of the pull between θ and y."""
    inner_steps: PositiveInt = 5
    """J, the steps on θ for each batch."""
    personal_lr: NonNegativeFloat | None = 0.01
    """η_p, the size of those steps. With `none` it is `local.lr`, as in FedBench."""
    mu: NonNegativeFloat = 0.001
    """μ, the weight decay on θ, from the authors' code."""
    beta: PositiveFloat = 1.0
    """β, the server's step size."""
    eval_model: Literal["personal", "local"] = "personal"
    """`local` scores y instead of θ, as FedBench and the authors' code do."""

    def check(self, model: Weights) -> None:
        if self.personal_lr and self.personal_lr * self.lam >= 2:
            raise InputError(
                "pFedMe's inner steps diverge unless algorithm.personal_lr times algorithm.lam is "
                f"below 2, and it is {self.personal_lr * self.lam:g}. Lower one of them."
            )

    def server(self, fed: Federation) -> None:
        update = fed.ask(self.client, fed.sample(), model=fed.model)["update"]
        fed.model += update | self.beta * update.parameters

    async def client(self, device: Device, model: Weights) -> Upload:
        lr = device.local.lr if self.personal_lr is None else self.personal_lr
        outer = model.flat.new_tensor(device.local.lr * self.lam)
        rule = Moreau(model.parameters, self.lam, inner_steps=self.inner_steps, outer_step=outer)
        trained = await device.train(model, rule, lr=lr, momentum=0, weight_decay=self.mu)
        local = trained.weights | trained.rule.anchor
        device.local_model = trained.weights if self.eval_model == "personal" else local
        device.state.update(personal=device.local_model, round=device.round)
        return {"update": self.mean(local - model)}

    async def personal(self, device: Device, model: Weights) -> Weights:
        if device.state.get("round") != device.round:
            await self.client(device, model)
        mine: Weights = device.state["personal"]
        return mine
