"""FedNova (Wang et al., 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous
Federated Optimization").

    y_i = SGD(w);  w ← w + τ Σ p_i (y_i − w) / a_i,  with τ = Σ p_i a_i

a_i is the total weight of the client's K_i gradients: K_i itself without momentum, and under Adam,
whose steps keep their length. With a proximal term, a_i = (1 − (1 − ημ)^K_i) / (ημ) and
τ = Σ p_i K_i.
"""

from typing import Literal

from pydantic import NonNegativeFloat

from fedrt import Device, FedAvg, Federation, InputError, Pull, Upload, Weights


class FedNova(FedAvg):
    """Updates are normalised, so that a client's number of steps gives it no extra say."""

    mu: NonNegativeFloat = 0.0
    """The strength of a proximal term, as in FedProx. It cannot be joined with momentum."""
    buffers: Literal["mean", "as_parameters"] = "mean"
    """`as_parameters` rescales BatchNorm statistics too, as FedZoo-Bench does."""

    def setup(self, fed: Federation) -> None:
        if self.mu and (fed.local.momentum or fed.local.optimizer != "sgd"):
            raise InputError(
                "FedNova can normalise a proximal term only under plain SGD. "
                "Set algorithm.mu=0, or else local.optimizer=sgd and local.momentum=0."
            )

    def server(self, fed: Federation) -> None:
        reply = fed.ask(self.client, fed.sample(), model=fed.model)
        fed.model += self.scale(reply["update"], reply["steps"])

    async def client(self, device: Device, model: Weights) -> Upload:
        trained = await device.train(model, Pull(model, self.mu) if self.mu else None)
        reach = steps = device.local.replace(lr=1).step_weight(trained.steps)
        if shrink := device.local.lr * self.mu:
            reach = (1 - (1 - shrink) ** trained.steps) / shrink
        direction = self.scale(trained.update, 1 / reach if reach else 0)
        return {"update": self.mean(direction), "steps": self.mean(steps)}

    def scale(self, update: Weights, factor: float) -> Weights:
        return update | factor * (update.parameters if self.buffers == "mean" else update)
