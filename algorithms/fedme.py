"""FedMe (Matsuda, Sasaki, Xiao and Onizuka, 2022, "FedMe: Federated Learning via Model Exchange").

There is no global model. Each client's v_i has its own random start, and in a round:

    1. k-means groups the sampled models by their logits on the server's unlabelled data.
    2. Client i downloads v_i and the model of a partner e(i), drawn from its group.
    3. It trains both by mutual learning, and chooses the one with the lower validation loss.
    4. Each model becomes the mean of all its trained copies.
    5. Client i downloads the new version of its choice as v_i.

Only copies of one model are averaged, so architectures may differ, and step 5 may change one.
k stays 1, which needs no unlabelled data, unless `cluster_rounds` raises it.
"""

import warnings
from collections import Counter
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import PositiveInt

from fedrt import Algorithm, Device, Each, Federation, InputError, Mean, Upload, Weights
from fedrt.algorithms.fedfomo import validation_loss
from fedrt.algorithms.fml import Mutual

KMEANS_STEPS = 30


class FedMe(Algorithm):
    """Clients swap models, let them teach each other, and keep the better one."""

    defaults: ClassVar[dict[str, Any]] = {
        "partition.validation": 0.2,
        "personal_init": "independent",
    }
    uploads_updates: ClassVar[bool] = False

    cluster_rounds: tuple[PositiveInt, ...] = ()
    """The rounds at which k rises by one, such as [50, 100, 150]."""
    architectures: tuple[str, ...] = ()
    """Names of the models that clients may start with. By default all have the run's model."""
    assignment: Literal["selected", "in_turn"] = "selected"
    """A client tries them all and selects by validation loss, or they are dealt in turn."""
    selection_epochs: PositiveInt | None = None
    """How long a client trains each to select one: by default `local.epochs`."""

    @property
    def needs(self) -> set[str]:
        return {"validation"} | ({"unlabelled"} if self.cluster_rounds else set())

    def setup(self, fed: Federation) -> None:
        if fed.cohort < 2:
            raise InputError("FedMe swaps models within a round. Raise cohort to at least 2.")
        for name in self.architectures:
            fed.new_model("refuse a wrong name now", name)
        fed.state.update(models={}, selected={})
        if len(self.architectures) > 1 and self.assignment == "selected":
            fed.state["selected"] = fed.ask(self.select, fed.everyone())["architecture"]

    async def select(self, device: Device) -> Upload:
        epochs = self.selection_epochs or device.local.epochs
        starts = map(device.new_model, self.architectures)
        trials = [(await device.train(start, epochs=epochs)).weights for start in starts]
        device.local_model = None
        return {"architecture": trials[await best(device, trials)].architecture}

    def server(self, fed: Federation) -> None:
        models = {i: fed.state["models"].get(i) or self.fresh(fed, i) for i in fed.sample()}
        if len(models) < 2:
            return
        group, random, pairs = self.group(fed, models), fed.random("partners"), {}
        for i in models:
            others = [j for j in models if j != i]
            partner = int(random.choice([j for j in others if group[j] == group[i]] or others))
            pairs[i] = {i: models[i], partner: models[partner]}
        reply = fed.ask(self.client, models, pair=Each(pairs))
        chosen = {i: reply[f"model {j}"] for i, j in reply["choice"].items()}
        fed.state["models"] |= chosen
        fed.ask(self.adopt, chosen, model=Each(chosen))
        fed.record(cluster_sizes=list(Counter(group.values()).values()))
        if self.architectures:
            fed.record(architectures=dict(Counter(own.architecture for own in chosen.values())))

    def fresh(self, fed: Federation, client: int) -> Weights:
        if not self.architectures:
            return fed.initial(client)
        dealt = self.architectures[client % len(self.architectures)]
        return fed.new_model(f"client {client}", fed.state["selected"].get(client, dealt))

    def group(self, fed: Federation, models: dict[int, Weights]) -> dict[int, int]:
        k = min(1 + sum(round <= fed.round for round in self.cluster_rounds), len(models))
        if k == 1:
            return dict.fromkeys(models, 0)
        from scipy.cluster.vq import kmeans2

        outputs = [fed.run(fed.unlabelled.predict(model)).logits for model in models.values()]
        points = torch.stack(outputs).flatten(1).double().cpu().numpy()
        centres = fed.random("centres").choice(points, k, replace=False)
        # Clients often hold the same model, which empties a cluster. It keeps its centre.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            labels = kmeans2(points, centres, KMEANS_STEPS, minit="matrix")[1]
        return dict(zip(models, labels.tolist(), strict=True))

    async def client(self, device: Device, pair: dict[int, Weights]) -> Upload:
        owners, (mine, theirs) = list(pair), pair.values()
        trained = await device.train(mine, Mutual(theirs))
        copies = [trained.weights, trained.rule.peer]
        upload = {f"model {j}": Mean(copy, 1) for j, copy in zip(owners, copies, strict=True)}
        return {**upload, "choice": owners[await best(device, copies)]}

    async def adopt(self, device: Device, model: Weights) -> None:
        """Step 5. The server's copy stands for the device's, so the simulation stores only one."""

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        models = fed.state["models"]
        others = Each(lambda i: [] if i in models else list(models.values()))
        return {"model": Each(models.get), "others": others}

    async def personal(
        self, device: Device, model: Weights | None, others: list[Weights]
    ) -> Weights:
        """A client that was never sampled tunes the stored model that suits it best."""
        if others:
            return (await device.train(others[await best(device, others)])).weights
        return model or device.initial


async def best(device: Device, models: list[Weights]) -> int:
    """The place of the lowest validation loss; the first in a tie."""
    return int(np.argmin([await validation_loss(device, model) for model in models]))
