"""Local training, the baseline without federation (FedZoo-Bench's "SOLO").

    v_i ← SGD(v_i) in each round in which client i is sampled

Nothing is sent. A client that was never sampled, or a newcomer, starts from its initial model.
"""

from typing import Any

from fedrt import Algorithm, Device, Federation, Weights


class Local(Algorithm):
    """Each client trains a model of its own, alone."""

    keep_optimizer: bool = False
    """Whether the optimizer lasts from round to round, as in FedBench, or starts afresh."""

    def server(self, fed: Federation) -> None:
        fed.ask(self.client, fed.sample())

    async def client(self, device: Device) -> None:
        mine = await self.personal(device)
        trained = await device.train(mine, resume=device.state.get("progress"))
        device.state["personal"] = trained.weights
        if self.keep_optimizer:
            device.state["progress"] = trained.progress

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        return {}

    async def personal(self, device: Device) -> Weights:
        return device.state.get("personal") or device.initial
