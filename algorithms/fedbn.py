"""FedBN (Li et al., 2021, "Federated Learning on Non-IID Features via Local Batch Normalization").

FedAvg on all but the BatchNorm layers, whose scales, shifts and statistics stay on the client. A
client that never trained takes the mean of the others' scales and shifts, and measures the
statistics in one pass over its own training data. Under privacy it keeps the initial ones.
"""

import math
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.swa_utils import update_bn

from fedrt import Device, FedAvg, Federation, InputError, Mean, Upload, Weights

LARGEST_BATCH = 256


class FedBN(FedAvg):
    """Each client keeps its own BatchNorm layers."""

    defaults: ClassVar[dict[str, Any]] = {"model": "mlp_bn"}

    def check(self, model: Weights) -> None:
        if not model.batch_norm.size:
            raise InputError(
                "FedBN keeps BatchNorm layers on the clients, and this model has none, so it "
                "would only be FedAvg. Use a model with them, such as mlp_bn or resnet9."
            )

    def setup(self, fed: Federation) -> None:
        fed.model = fed.model.without(fed.model.batch_norm)
        fed.state["trained"] = {}

    def server(self, fed: Federation) -> None:
        reply = fed.ask(self.client, fed.sample(), model=fed.model)
        fed.model += reply["update"]
        if not fed.private:
            fed.state["trained"] |= dict.fromkeys(reply.clients)

    async def client(self, device: Device, model: Weights) -> Upload:
        mine = device.state.get("norms") or device.initial.batch_norm
        trained = await device.train(model | mine)
        device.state["norms"] = trained.weights.batch_norm
        return {"update": self.mean(trained.update.only(model))}

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        trained = fed.state["trained"]
        if trained and not fed.private and any(client not in trained for client in clients):
            return {"model": fed.model | fed.ask(self.lend, trained)["norms"]}
        return {"model": fed.model}

    async def lend(self, device: Device) -> Upload:
        return {"norms": Mean(device.state["norms"], 1)}

    async def personal(self, device: Device, model: Weights) -> Weights:
        mine: Weights | None = device.state.get("norms")
        if mine:
            return model | mine
        model = device.initial | model
        if device.size < 2:
            return model
        module, (inputs, _) = device.module(model), device.examples()
        count = math.ceil(device.size / LARGEST_BATCH)
        # Several inputs go in a list, since update_bn takes a batch's first entry for the input.
        update_bn(inputs.tensor_split(count) if isinstance(inputs, Tensor) else [[inputs]], module)
        return Weights.of(module, model.layout)
