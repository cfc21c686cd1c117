"""CFL (Sattler, Müller and Samek, 2020, "Clustered Federated Learning: Model-Agnostic Distributed
Multi-Task Optimization under Privacy Constraints").

At first all clients form one cluster. Each trains its cluster's model and uploads its change Δ_i.

    split G in two by cos(Δ_i, Δ_j)  if ‖mean_G Δ_i‖ < ε₁, max_G ‖Δ_i‖ > ε₂ and |G| > 2
    w_G ← w_G + mean_G Δ_i

Both halves inherit the model. The clusters form a tree, down which a newcomer walks: it trains
the model of each split, and follows the half that holds the most similar Δ.

The norms depend on the model and on local training, so no ε suits every task. Choose them from
`mean_update_norms` and `max_update_norms` in the record.
"""

from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from fedrt import Algorithm, Device, Each, Federation, Upload, Weights

# The halves of the cluster "G" are "G0" and "G1".
ROOT = "G"


class CFL(Algorithm):
    """A cluster splits when its model has settled but its members still pull apart."""

    eps1: NonNegativeFloat = 0.4
    """ε₁: a cluster has settled when its mean update is shorter than this."""
    eps2: NonNegativeFloat = 1.6
    """ε₂: its members disagree when one's update is longer than this."""
    min_round: NonNegativeInt = 20
    """No cluster splits until after this round."""
    linkage: Literal["single", "complete"] = "single"
    """`single` minimises the largest cosine across halves. The authors' code has `complete`."""
    split_every: PositiveInt = 10
    """A split needs every client. With sampling, all train once in so many rounds."""

    def setup(self, fed: Federation) -> None:
        fed.state["cluster"] = dict.fromkeys(fed.everyone(), ROOT)
        fed.state["models"] = {ROOT: fed.model}
        fed.state["founders"] = {}

    def server(self, fed: Federation) -> None:
        cluster, models = fed.state["cluster"], fed.state["models"]
        plenary = fed.cohort == fed.population or fed.round % self.split_every == 0
        may_split = plenary and fed.round > self.min_round
        clients = fed.everyone() if may_split else fed.sample()
        updates = fed.ask(self.client, clients, model=Each(lambda i: models[cluster[i]]))["update"]

        settled, apart = {}, {}
        for name, own in by_cluster(updates, cluster).items():
            settled[name] = mean(own).norm().item()
            apart[name] = max(update.norm().item() for update in own.values())
            if may_split and len(own) > 2 and settled[name] < self.eps1 and apart[name] > self.eps2:
                self.split(fed, name, own)
        for name, own in by_cluster(updates, cluster).items():
            models[name] += mean(own)
        sizes = [len(members) for members in by_cluster(cluster, cluster).values()]
        fed.record(cluster_sizes=sizes, mean_update_norms=settled, max_update_norms=apart)

    async def client(self, device: Device, model: Weights) -> Upload:
        return {"update": (await device.train(model)).update}

    def split(self, fed: Federation, name: str, updates: dict[int, Weights]) -> None:
        from scipy.cluster.hierarchy import linkage, to_tree
        from scipy.spatial.distance import squareform

        members, unit = list(updates), torch.stack([direction(own) for own in updates.values()])
        distances = (1 - unit @ unit.T).clamp(min=0).cpu().numpy()
        tree = to_tree(linkage(squareform(distances, checks=False), self.linkage))
        cluster = fed.state["cluster"]
        # A member whose update was dropped goes with the first half.
        cluster |= {i: f"{name}0" for i in cluster if cluster[i] == name}
        for half, rows in enumerate([tree.left.pre_order(), tree.right.pre_order()]):
            cluster |= {members[row]: f"{name}{half}" for row in rows}
            fed.state["models"][f"{name}{half}"] = fed.state["models"][name]
            fed.state["founders"][f"{name}{half}"] = unit[rows]

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        cluster, models = fed.state["cluster"], fed.state["models"]
        return {"model": Each({i: models[cluster.get(i) or self.place(fed, i)] for i in clients})}

    def place(self, fed: Federation, client: int) -> str:
        name, founders = ROOT, fed.state["founders"]
        while f"{name}0" in founders:
            reply = fed.ask(self.client, [client], model=fed.state["models"][name])
            own = direction(reply["update"][client])
            name = max(f"{name}0", f"{name}1", key=lambda half: (founders[half] @ own).max().item())
        return name


def by_cluster(values: dict[int, Any], cluster: dict[int, str]) -> dict[str, dict[int, Any]]:
    groups: dict[str, dict[int, Any]] = {}
    for client, value in values.items():
        groups.setdefault(cluster[client], {})[client] = value
    return dict(sorted(groups.items()))


def mean(updates: dict[int, Weights]) -> Weights:
    first, *others = updates.values()
    return sum(others, first) / len(updates)


def direction(update: Weights) -> Tensor:
    return normalize(update.parameters.flat, dim=0)
