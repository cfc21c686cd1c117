"""MTL (Smith et al., 2017, "Federated Multi-Task Learning").

    minimize Σ F_i(v_i) + λ₁ Σ Ω_ij ⟨v_i, v_j⟩ + λ₂ Σ ‖v_i‖²
    v_i ← SGD(v_i) with 2λ₁(Ω_ii v_i + s_i) + 2λ₂ v_i added to each gradient
    s_i = Σ_{j≠i} Ω_ij v_j

The paper's solver, MOCHA, needs linear models; this is SGD on the same objective. A fixed
Ω = I − 11ᵀ/N pulls each model toward the mean v̄, which is then all that the server keeps. A learned
Ω starts so, and becomes trace(R) R⁻¹ with R = (VVᵀ + εI)^½, where V has a row for each model.
v̄ is the global model, and serves never-sampled clients and newcomers.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedrt import Algorithm, Device, Each, Federation, Pull, Sum, Upload, Weights


class MTL(Algorithm):
    """Every client has its own model, and a penalty ties the models to one another."""

    omega: Literal["fixed", "learned"] = "fixed"
    """Whether the server learns the clients' relations Ω, for which it keeps every model."""
    lam1: NonNegativeFloat | None = None
    """λ₁, the strength of the ties: by default 0.1, or 1e-4 for the far larger learned Ω."""
    lam2: NonNegativeFloat = 0.0
    """λ₂, the penalty on each model's own norm."""
    omega_every: PositiveInt = 1
    """Rounds between updates of a learned Ω."""
    ridge: PositiveFloat = 1e-6
    """ε, which keeps a learned Ω finite while models are equal. Raise it if training diverges."""

    def setup(self, fed: Federation) -> None:
        everyone, count = fed.everyone(), fed.population
        fed.model += sum((fed.initial(client) - fed.model for client in everyone), 0.0) / count
        if self.omega == "learned":
            fed.state["models"] = torch.stack([fed.initial(c).parameters.flat for c in everyone])
            fed.state["omega"] = (torch.eye(count).double() - 1 / count).to(fed.model.flat)

    def server(self, fed: Federation) -> None:
        if self.omega == "learned":
            total = self.learned_round(fed)
        else:
            reply = fed.ask(self.client, fed.sample(), model=fed.model, count=fed.population)
            total = reply["update"]
        fed.model += total / fed.population

    async def client(self, device: Device, model: Weights, count: int) -> Upload:
        mine = device.state.get("personal") or device.initial
        upload = await self.tied(device, 1 - 1 / count, mine.parameters / count - model)
        return {"update": Sum(upload["update"])}

    async def tied(self, device: Device, own: float, others: Weights) -> Upload:
        """`own` is Ω_ii and `others` is s_i."""
        lam1 = {"fixed": 0.1, "learned": 1e-4}[self.omega] if self.lam1 is None else self.lam1
        strength = 2 * (lam1 * own + self.lam2)
        anchor = others * (-2 * lam1 / strength if strength else 0)
        rule = Pull(anchor, strength)
        trained = await device.train(device.state.get("personal") or device.initial, rule)
        device.state["personal"] = trained.weights
        return {"update": trained.update}

    def learned_round(self, fed: Federation) -> Weights:
        """Returns the sum of the updates."""
        models, omega, cohort = fed.state["models"], fed.state["omega"], fed.sample()
        row = {client: index for index, client in enumerate(fed.everyone())}
        ties = (omega - omega.diag().diag())[[row[client] for client in cohort]] @ models
        others = Each(dict(zip(cohort, map(fed.model.parameters.like, ties), strict=True)))
        own = Each(lambda client: omega[row[client], row[client]].item())
        updates = fed.ask(self.tied, cohort, own=own, others=others)["update"]
        for client, update in updates.items():
            models[row[client]] += update.parameters.flat
        if fed.round % self.omega_every == 0:
            fed.state["omega"] = self.relations(models.double()).to(models)
        return sum(updates.values(), fed.model.zeros())

    def relations(self, models: Tensor) -> Tensor:
        squares, directions = torch.linalg.eigh(models @ models.T)
        roots = (squares.clamp(min=0) + self.ridge).sqrt()
        omega: Tensor = roots.sum() * (directions / roots) @ directions.T
        return omega

    async def personal(self, device: Device, model: Weights) -> Weights:
        return device.state.get("personal") or model
