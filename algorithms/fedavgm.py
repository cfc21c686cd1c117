"""FedAvgM (Hsu, Qi and Brown, 2019, "Measuring the Effects of Non-Identical Data Distribution for
Federated Visual Classification").

    D = Σ p_i (y_i − w);  u ← βu + D;  w ← w + η_s u

Buffers take the plain mean, since momentum could make a variance negative.
"""

from pydantic import Field, PositiveFloat

from fedrt import FedAvg, Federation


class FedAvgM(FedAvg):
    """FedAvg with momentum on the server."""

    beta: float = Field(0.9, ge=0, lt=1)
    """β, the server's momentum."""
    server_lr: PositiveFloat = 1.0
    """η_s, the server's step size."""
    nesterov: bool = False
    """Step along D + βu instead of u."""

    def setup(self, fed: Federation) -> None:
        fed.state["velocity"] = fed.model.parameters.zeros()

    def server(self, fed: Federation) -> None:
        update = fed.ask(self.client, fed.sample(), model=fed.model)["update"]
        velocity = fed.state["velocity"] = self.beta * fed.state["velocity"] + update
        step = self.beta * velocity + update if self.nesterov else velocity
        fed.model += update | self.server_lr * step
