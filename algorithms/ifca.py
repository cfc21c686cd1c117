"""IFCA (Ghosh, Chung, Yin and Ramchandran, 2020, "An Efficient Framework for Clustered Federated
Learning").

The server holds k models with independent random starts, and sends them all.

    j_i = argmin_j F_i(w_j);  y_i = SGD(w_{j_i});  w_j ← w_j + Σ_{i: j_i = j} p_i (y_i − w_j)

F_i is the loss on the client's training data, and p_i sums to 1 within a cluster. A model that
nobody picks never trains, and from an unlucky start all clients pick the same one. So watch
`cluster_sizes` in the record, and try other seeds.
"""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from fedrt import Device, FedAvg, Federation, Upload, Weights


class IFCA(FedAvg):
    """Each client trains whichever of k models fits its data best."""

    clusters: PositiveInt = 2
    """k, the number of models."""
    weights: Literal["samples", "uniform"] = "uniform"
    """Whether a client counts by its number of examples, or all count alike."""
    newcomer_start: Literal["cluster", "untrained"] = "cluster"
    """`untrained` gives newcomers the first random weights, as FedZoo-Bench does."""

    def setup(self, fed: Federation) -> None:
        others = [fed.new_model(f"cluster {j}") for j in range(1, self.clusters)]
        fed.state["models"] = [fed.model, *others]

    def server(self, fed: Federation) -> None:
        models = fed.state["models"]
        reply = fed.ask(self.visit, fed.sample(), models=models)
        picks = list(reply["cluster"].values())
        for j in set(picks):
            models[j] += reply[f"update {j}"]
        fed.record(cluster_sizes=[picks.count(j) for j in range(self.clusters)])

    async def visit(self, device: Device, models: list[Weights]) -> Upload:
        j = await self.pick(device, models)
        trained = await self.train(device, models[j])
        return {"cluster": j, f"update {j}": self.mean(trained.update)}

    async def pick(self, device: Device, models: list[Weights]) -> int:
        return int(np.argmin([(await device.predict(model)).loss for model in models]))

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        return {"models": fed.state["models"]}

    async def personal(self, device: Device, models: list[Weights]) -> Weights:
        return models[await self.pick(device, models)]

    async def newcomer(self, device: Device, models: list[Weights]) -> Weights:
        if self.newcomer_start == "untrained":
            return device.initial
        return await self.personal(device, models)
