"""Ditto (Li, Hu, Beirami and Smith, 2021, "Fair and Robust Federated Learning Through
Personalization").

FedAvg on w. In the same visit, the personal model v_i = SGD(v_i) with λ(v_i − w) added to each
gradient, where w is the model as downloaded. A client that was never sampled is served w, and a
newcomer runs the personal update once from w.
"""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from fedrt import Batch, Device, FedAvg, Pull, Upload, Weights


class PullWithBuffers(Pull):
    def step(self, batch: Batch, model: Weights) -> None:
        super().step(batch, model)
        model.add_(model.buffers - self.anchor, -batch.lr * self.strength)


class Ditto(FedAvg):
    """Each client also trains a model of its own, which is pulled toward the global one."""

    lam: NonNegativeFloat = 0.8
    """λ, the strength of the pull."""
    term: Literal["inside", "outside"] = "inside"
    """`outside` applies the pull after the step, past momentum, as both benchmarks do."""
    personal_epochs: NonNegativeInt | None = None
    """Epochs a visit for the personal model: by default `local.epochs`."""
    buffers: Literal["own", "as_parameters"] = "own"
    """`as_parameters` pulls BatchNorm statistics too, as FedZoo-Bench does."""

    async def client(self, device: Device, model: Weights) -> Upload:
        upload = await super().client(device, model)
        mine = device.state.get("personal") or device.initial
        device.state["personal"] = await self.personalize(device, mine, model)
        return upload

    async def personalize(self, device: Device, mine: Weights, model: Weights) -> Weights:
        rule = Pull if self.buffers == "own" else PullWithBuffers
        epochs = device.local.epochs if self.personal_epochs is None else self.personal_epochs
        pull = rule(model, self.lam, self.term == "outside")
        return (await device.train(mine, pull, epochs=epochs)).weights

    async def personal(self, device: Device, model: Weights) -> Weights:
        return device.state.get("personal") or model

    async def newcomer(self, device: Device, model: Weights) -> Weights:
        return await self.personalize(device, model, model)
