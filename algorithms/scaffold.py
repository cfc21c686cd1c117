"""SCAFFOLD (Karimireddy et al., 2020, "Stochastic Controlled Averaging for Federated Learning"),
option II.

    y_i = SGD(w) with c − c_i added to each gradient;  δ_i = −c − (y_i − w) / (η a_i)
    c_i ← c_i + δ_i;  w ← w + η_s Σ p_i (y_i − w);  c ← c + Σ δ_i / N

The paper has no momentum, and a_i is its step count. With momentum, a_i is the steps' total
weight, so that c_i stays an estimate of the client's gradient. Adam would rescale the correction,
so under Adam it is always applied outside the step.
"""

from typing import Literal

from pydantic import PositiveFloat

from fedrt import Batch, Device, FedAvg, Federation, Shift, Sum, Upload, Weights


class ShiftWithBuffers(Shift):
    def step(self, batch: Batch, model: Weights) -> None:
        super().step(batch, model)
        model.add_(self.offset.buffers, -batch.lr)


class Scaffold(FedAvg):
    """Control variates cancel each client's drift."""

    weights: Literal["samples", "uniform"] = "uniform"
    server_lr: PositiveFloat = 1.0
    """η_s, the server's step size."""
    term: Literal["inside", "outside"] = "inside"
    """`outside` applies the correction after the step, past momentum, as FedZoo-Bench does."""
    c_divisor: Literal["population", "sampled"] = "population"
    """`sampled` divides Σ δ_i by the cohort's size, as FedZoo-Bench does."""
    buffers: Literal["mean", "as_parameters"] = "mean"
    """`as_parameters` corrects BatchNorm statistics too, as FedZoo-Bench does."""

    def setup(self, fed: Federation) -> None:
        fed.state["control"] = (
            fed.model.parameters if self.buffers == "mean" else fed.model
        ).zeros()

    def server(self, fed: Federation) -> None:
        control = fed.state["control"]
        reply = fed.ask(self.client, fed.sample(), model=fed.model, control=control)
        fed.model += reply["update"] | self.server_lr * reply["update"].only(control)
        divisor = fed.population if self.c_divisor == "population" else len(reply.clients)
        fed.state["control"] = control + reply["drift"] / divisor

    async def client(self, device: Device, model: Weights, control: Weights) -> Upload:
        mine = device.state.get("control") or control.zeros()
        outside = self.term == "outside" or device.local.optimizer != "sgd"
        rule = ShiftWithBuffers if control.buffers.size else Shift
        trained = await device.train(model, rule(control - mine, outside))
        update = trained.update
        reach = device.local.lr * trained.steps if outside else trained.step_weight
        drift = -control - update / reach if reach else control.zeros()
        device.state["control"] = mine + drift
        return {"update": self.mean(update), "drift": Sum(drift)}
