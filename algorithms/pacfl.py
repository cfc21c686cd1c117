"""PACFL (Vahidian et al., 2022, "Efficient Distribution Similarity Identification in Clustered
Federated Learning via Principal Angles Between Client Data Subspaces").

Before round 1, each client uploads U_i, the top q singular vectors of its inputs.

    A_ij = arccos σ_max(U_iᵀ U_j), the smallest principal angle

The two closest groups merge while their angle is at most a threshold, and a merged group's angles
are the mean of its two parts'. The clusters then stay fixed, and each runs FedAvg from the same
start. A newcomer joins the cluster at the least mean angle.
"""

from collections import Counter
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedrt import Device, Each, FedAvg, Federation, InputError, Upload, Weights

# The server holds the angle between every two clients.
MAX_CLIENTS = 10_000


class PACFL(FedAvg):
    """FedAvg within clusters of clients whose inputs span similar subspaces."""

    vectors: PositiveInt = 3
    """q, the number of singular vectors."""
    threshold: float = Field(10.0, ge=0, le=90)
    """The largest angle, in degrees, at which groups merge."""
    signature: Literal["whole", "per_class"] = "whole"
    """`per_class` is the authors' code: q vectors a class, and the angle of the closest two."""

    @property
    def needs(self) -> set[str]:
        return {"numbers", "labels"} if self.signature == "per_class" else {"numbers"}

    def setup(self, fed: Federation) -> None:
        from scipy.cluster.hierarchy import fcluster, linkage

        if fed.population > MAX_CLIENTS:
            raise InputError(f"PACFL compares at most {MAX_CLIENTS:,} clients. Lower clients.")
        signatures = fed.ask(self.sign, fed.everyone())["signature"]
        # Rows of zeros change no angle.
        padded = pad_sequence(list(signatures.values()), batch_first=True)
        angles = np.concatenate([self.angles(own, padded[i + 1 :]) for i, own in enumerate(padded)])
        labels = np.ones(1, int)
        if len(angles):
            labels = fcluster(linkage(angles, "weighted"), self.threshold, "distance")
        fed.state["cluster"] = dict(zip(signatures, map(str, labels), strict=True))
        fed.state["signatures"] = {str(j): padded[labels == j] for j in np.unique(labels)}
        fed.state["models"] = dict.fromkeys(fed.state["signatures"], fed.model)

    async def sign(self, device: Device) -> Upload:
        inputs, labels = device.examples()
        if not isinstance(inputs, Tensor):
            raise InputError("PACFL compares a single input, and these examples have several.")
        parts = [inputs]
        if self.signature == "per_class" and device.size:
            parts = [inputs[labels == label] for label in labels.unique()]
        bases = [torch.linalg.svd(part.flatten(1).T, full_matrices=False).U for part in parts]
        return {"signature": torch.cat([basis.T[: self.vectors] for basis in bases])}

    def angles(self, signature: Tensor, others: Tensor) -> NDArray[Any]:
        products = others @ signature.T
        if self.signature == "whole":
            products = torch.linalg.svdvals(products)
        cosines = products.flatten(1).abs().double().cpu().numpy().max(1, initial=0)
        return np.asarray(np.degrees(np.arccos(cosines.clip(max=1))))

    def home(self, fed: Federation, client: int) -> str:
        name: str | None = fed.state["cluster"].get(client)
        if name is not None:
            return name
        own = fed.ask(self.sign, [client])["signature"][client]
        clusters: dict[str, Tensor] = fed.state["signatures"]
        return min(clusters, key=lambda name: self.angles(own, clusters[name]).mean())

    def server(self, fed: Federation) -> None:
        models, homes = fed.state["models"], {i: self.home(fed, i) for i in fed.sample()}
        fed.state["cluster"] |= homes
        reply = fed.ask(self.visit, homes, home=Each(homes), model=Each(lambda i: models[homes[i]]))
        for name, update in reply.values.items():
            models[name] += update
        fed.record(cluster_sizes=list(Counter(fed.state["cluster"].values()).values()))

    async def visit(self, device: Device, home: str, model: Weights) -> Upload:
        return {home: self.mean((await self.train(device, model)).update)}

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        return {"model": Each({i: fed.state["models"][self.home(fed, i)] for i in clients})}
