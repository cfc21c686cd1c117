"""FedAdagrad (Reddi et al., 2021, "Adaptive Federated Optimization").

    D = Σ p_i (y_i − w);  u ← β₁u + (1 − β₁)D;  s ← s + D²;  w ← w + η_s u / (√s + τ)

u starts at 0 and s at τ², and there is no bias correction. Buffers take the plain mean.
"""

from pydantic import Field, PositiveFloat
from torch import Tensor

from fedrt import FedAvg, Federation


class FedAdagrad(FedAvg):
    """The server treats the mean update as a gradient for Adagrad."""

    server_lr: PositiveFloat = 0.01
    """η_s, the server's step size. The paper tunes it for each task."""
    beta1: float = Field(0.0, ge=0, lt=1)
    """β₁, the server's momentum."""
    tau: PositiveFloat = 1e-3
    """τ. Updates far smaller than this are not scaled up."""

    def setup(self, fed: Federation) -> None:
        zeros = fed.model.parameters.zeros()
        fed.state.update(mean=zeros, square=zeros.flat + self.tau**2)

    def server(self, fed: Federation) -> None:
        update, state = fed.ask(self.client, fed.sample(), model=fed.model)["update"], fed.state
        mean = state["mean"] = self.beta1 * state["mean"] + (1 - self.beta1) * update
        square = state["square"] = self.accumulate(state["square"], update.parameters.flat**2)
        fed.model += update | self.server_lr * mean / mean.like(square.sqrt() + self.tau)

    def accumulate(self, square: Tensor, new: Tensor) -> Tensor:
        return square + new
