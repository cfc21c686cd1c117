"""FedDyn (Acar et al., 2021, "Federated Learning Based on Dynamic Regularization").

y_i = SGD(w) with α(y − w) − h_i added to each gradient;  h_i ← h_i − α(y_i − w)
h ← h − α Σ (y_i − w) / N;  w ← mean(y_i) − h / α
"""

from pydantic import PositiveFloat

from fedrt import Algorithm, Mean, Rule, Weights


class Regularized(Rule):
    anchor: Weights
    memory: Weights
    alpha: float

    def gradient(self, batch, model):
        return super().gradient(batch, model) + self.alpha * (model - self.anchor) - self.memory


class FedDyn(Algorithm):
    """Each client's regularizer moves until its optimum is the global one."""

    alpha: PositiveFloat = 0.01
    """The strength of the regularizer."""

    def setup(self, fed):
        fed.state["memory"] = fed.model.parameters.zeros()

    def server(self, fed):
        reply = fed.ask(self.client, fed.sample(), model=fed.model)
        share = len(reply.clients) / fed.population
        fed.state["memory"] -= self.alpha * share * reply["update"]
        fed.model += reply["update"] - fed.state["memory"] / self.alpha

    async def client(self, device, model):
        memory = device.state.get("memory") or model.parameters.zeros()
        trained = await device.train(model, Regularized(model, memory, self.alpha))
        device.state["memory"] = memory - self.alpha * trained.update
        return {"update": Mean(trained.update, weight=1)}
