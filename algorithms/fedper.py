"""FedPer (Arivazhagan et al., 2019, "Federated Learning with Personalization Layers").

    (y_i, h_i) = SGD(w, h_i);  w ← w + Σ p_i (y_i − w)

w is the shared body. The head h_i, whose layers `model.head` names, never leaves its client.
A newcomer fits a fresh head to the frozen body.
"""

from typing import Any, Literal

from fedrt import Device, FedAvg, Federation, InputError, Mixture, Upload, Weights


class FedPer(FedAvg):
    """FedAvg on the body, while each client keeps a head of its own."""

    newcomer_start: Literal["initial", "mean_personal"] = "initial"
    """`mean_personal` gives newcomers the last cohort's mean personal part, as in FedZoo-Bench."""

    def shared(self, model: Weights) -> Weights:
        return model.body

    def check(self, model: Weights) -> None:
        if not (model.head.parameters.size and model.body.parameters.size):
            extent = "the whole model" if model.head.parameters.size else "empty"
            raise InputError(
                f"{type(self).__name__} splits the model into a body and a head, but the head is "
                f"{extent}. Use a model with several layers, and name its last ones in model.head."
            )

    def server(self, fed: Federation) -> None:
        fed.model += fed.ask(self.client, fed.sample(), model=self.shared(fed.model))["update"]

    async def client(self, device: Device, model: Weights) -> Upload:
        trained = await self.train(device, self.join(device, model))
        update = self.shared(trained.update)
        device.state["personal"] = trained.weights.without(update)
        return {"update": self.mean(update)}

    def join(self, device: Device, model: Weights) -> Weights:
        return (device.state.get("personal") or device.initial) | model

    def global_model(self, fed: Federation) -> None:
        return None

    def serve(self, fed: Federation, clients: list[int]) -> dict[str, Any]:
        start = None
        if self.newcomer_start == "mean_personal":
            start = fed.ask(self.disclose, fed.sample())["personal"]
        return {"model": self.shared(fed.model), "start": start}

    async def disclose(self, device: Device) -> Upload:
        mine = device.state.get("personal") or device.initial
        return {"personal": self.mean(mine.without(self.shared(mine)))}

    async def personal(self, device: Device, model: Weights, **_: Any) -> Weights:
        return self.join(device, model)

    async def newcomer(
        self, device: Device, model: Weights, start: Weights | None, **_: Any
    ) -> Weights | Mixture:
        return model | start if start else await self.fit_head(device, self.join(device, model))

    async def fit_head(self, device: Device, model: Weights) -> Weights:
        return (await device.train(model, only=model.head)).weights
