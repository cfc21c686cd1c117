"""Ditto (Li, Hu, Beirami and Smith, 2021, "Fair and Robust Federated Learning Through
Personalization").

FedAvg on w. In the same visit, the personal model v_i = SGD(v_i) with λ(v_i − w) added to each
gradient, where w is the model as downloaded.
"""

from typing import Literal

from pydantic import NonNegativeFloat

from fedrt import Device, FedAvg, Pull, Upload, Weights


class Ditto(FedAvg):
    """Each client also trains a model of its own, which is pulled toward the global one."""

    lam: NonNegativeFloat = 0.8
    """λ, the strength of the pull."""
    term: Literal["inside", "outside"] = "inside"
    """`outside` applies the pull after the step, past momentum, as both benchmarks do."""

    async def client(self, device: Device, model: Weights) -> Upload:
        upload = await super().client(device, model)
        mine = device.state.get("personal") or device.initial
        device.state["personal"] = await self.personalize(device, mine, model)
        return upload

    async def personalize(self, device: Device, mine: Weights, model: Weights) -> Weights:
        return (await device.train(mine, Pull(model, self.lam, self.term == "outside"))).weights

    async def personal(self, device: Device, model: Weights) -> Weights:
        return device.state.get("personal") or model

    async def newcomer(self, device: Device, model: Weights) -> Weights:
        return await self.personalize(device, model, model)
