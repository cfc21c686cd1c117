"""FedFomo (Zhang, Sapra, Fidler, Yeung and Alvarez, 2021, "Personalized Federated Learning with
First Order Model Optimization").

A client holds its model v_i and the base o_i from which it last trained. It downloads M other
clients' models, and weighs each, and v_i too, by the validation loss L_i.

    ω_j = (L_i(o_i) − L_i(v_j)) / ‖v_j − o_i‖;  o_i ← Σ ω_j⁺ v_j / Σ ω_j⁺;  v_i = SGD(o_i)

If no ω_j is positive, o_i stays. The server adds ω_j to the affinity A_ij, and fills each of the M
places with the remaining model of highest affinity or, with probability ε, a random one.
"""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from fedrt import Algorithm, Device, Each, Federation, Upload, Weights


class FedFomo(Algorithm):
    """Each client mixes the models of those peers that lower its validation loss."""

    defaults: ClassVar[dict[str, Any]] = {"partition.validation": 0.2}
    uploads_updates: ClassVar[bool] = False

    downloads: NonNegativeInt = 5
    """M, the number of other clients' models that a client receives."""
    epsilon: float = Field(0.3, ge=0, le=1)
    """ε in round 1."""
    epsilon_decay: NonNegativeFloat = 0.05
    """What ε loses each round."""
    distance: Literal["l2", "l1"] = "l2"
    """The norm in ω. The authors' code has `l1`."""
    affinity: Literal["raw", "normalized"] = "raw"
    """`normalized` divides ω by |Σ ω| before it is added to A, as the authors' code does."""

    @property
    def needs(self) -> set[str]:
        return {"validation"}

    def setup(self, fed: Federation) -> None:
        fed.state.update(models={}, affinity={})

    def server(self, fed: Federation) -> None:
        reply = fed.ask(self.client, fed.sample(), peers=Each(lambda i: self.peers(fed, i)))
        fed.state["models"] |= reply["model"]
        for i, gains in reply["gains"].items():
            row = fed.state["affinity"].setdefault(i, {})
            row |= {j: row.get(j, 0.0) + gain for j, gain in gains.items()}

    def peers(self, fed: Federation, client: int) -> dict[int, Weights]:
        models, row = fed.state["models"], fed.state["affinity"].get(client, {})
        random = fed.random(f"peers of {client}")
        epsilon = self.epsilon - self.epsilon_decay * (fed.round - 1)
        shuffled = random.permutation([j for j in models if j != client]).tolist()
        ranked = sorted(shuffled, key=lambda j: -row.get(j, 0.0))
        chosen = [
            ranked.pop(random.integers(len(ranked)) if random.random() < epsilon else 0)
            for _ in range(min(self.downloads, len(ranked)))
        ]
        return {j: models[j] for j in chosen}

    async def client(self, device: Device, peers: dict[int, Weights]) -> Upload:
        base = device.state.get("base") or device.initial
        candidates = peers | {device.id: device.state.get("personal") or base}
        before = await validation_loss(device, base)
        gains = {}
        for j, model in candidates.items():
            length = (model - base).parameters.flat.norm(1 if self.distance == "l1" else 2).item()
            gains[j] = (before - await validation_loss(device, model)) / length if length else 0.0
        if helpful := {j: gain for j, gain in gains.items() if gain > 0}:
            base = base.zeros()
            for j, gain in helpful.items():
                base.add_(candidates[j], gain / sum(helpful.values()))
        personal = (await device.train(base)).weights
        device.state.update(base=base, personal=personal)
        scale = abs(sum(gains.values())) if self.affinity == "normalized" else 1
        return {"model": personal, "gains": {j: gains[j] / (scale or 1) for j in peers}}

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        return {"peers": Each(lambda i: {} if i in fed.state["models"] else self.peers(fed, i))}

    async def personal(self, device: Device, peers: dict[int, Weights]) -> Weights:
        """A client that was never sampled makes one visit now, and uploads nothing."""
        if "personal" not in device.state:
            await self.client(device, peers)
        model: Weights = device.state["personal"]
        return model


async def validation_loss(device: Device, model: Weights) -> float:
    """A client without validation data goes by its training data."""
    held_out = await device.predict(model, "validation")
    return (held_out if len(held_out.labels) else await device.predict(model)).loss
