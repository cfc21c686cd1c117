"""LG-FedAvg (Liang et al., 2020, "Think Locally, Act Globally: Federated Learning with Local and
Global Representations").

    FedAvg on the whole model for a warm-up, whose body becomes every client's b_i. Then
    (b_i, y_i) = SGD(b_i, w);  w ← w + Σ p_i (y_i − w)

w is the shared head, whose layers `model.head` names. A client downloads the warm-up's body once,
at its next visit. That body with the newest head serves never-sampled clients and newcomers.
"""

from typing import Any

from pydantic import NonNegativeInt

from fedrt import Device, Each, FedAvg, Federation, InputError, Mixture, Upload, Weights
from fedrt.algorithms.fedper import FedPer


class LGFedAvg(FedPer):
    """FedAvg on the head, while each client keeps a body of its own."""

    warmup_rounds: NonNegativeInt = 1
    """Rounds of plain FedAvg first. The paper starts from a well-trained model, so raise it to
    follow that. Both benchmarks have none."""
    newcomer_ensemble: bool = False
    """Newcomers mix all trained clients' models, as in the paper, but by probability, not logit."""

    def shared(self, model: Weights) -> Weights:
        return model.head

    def setup(self, fed: Federation) -> None:
        if self.warmup_rounds >= max(fed.rounds, 2):
            raise InputError(
                f"algorithm.warmup_rounds={self.warmup_rounds} makes every round plain FedAvg. "
                "Lower it, or raise rounds."
            )
        fed.state["have_body"] = {}

    def server(self, fed: Federation) -> None:
        if fed.round <= self.warmup_rounds:
            fed.model += fed.ask(self.warm_up, fed.sample(), model=fed.model)["update"]
        else:
            reply = fed.ask(self.client, fed.sample(), model=self.download(fed))
            fed.model += reply["update"]
            if self.warmup_rounds or self.newcomer_ensemble or not fed.private:
                fed.state["have_body"] |= dict.fromkeys(reply.clients)

    async def warm_up(self, device: Device, model: Weights) -> Upload:
        return await FedAvg.client(self, device, model)

    def download(self, fed: Federation) -> Weights | Each:
        head, have_body = fed.model.head, fed.state["have_body"]
        if not self.warmup_rounds:
            return head
        return Each(lambda client: head if client in have_body else fed.model)

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        owners = fed.state["have_body"] if self.newcomer_ensemble else []
        bodies = list(fed.ask(self.lend, owners)["body"].values()) if owners else []
        return super().serve(fed, clients) | {"model": self.download(fed), "bodies": bodies}

    async def lend(self, device: Device) -> Upload:
        return {"body": device.state["personal"]}

    async def newcomer(
        self, device: Device, model: Weights, start: Weights | None, **download: Any
    ) -> Weights | Mixture:
        if bodies := download["bodies"]:
            return Mixture([model | body for body in bodies], [1 / len(bodies)] * len(bodies))
        return model | start if start else self.join(device, model)
