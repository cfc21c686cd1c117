"""FedAdam (Reddi et al., 2021, "Adaptive Federated Optimization").

FedAdagrad with momentum, and with s ← β₂s + (1 − β₂)D².
"""

from pydantic import Field
from torch import Tensor

from fedrt.algorithms.fedadagrad import FedAdagrad


class FedAdam(FedAdagrad):
    """The server treats the mean update as a gradient for Adam, without bias correction."""

    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    """β₂, the decay of the mean square."""

    def accumulate(self, square: Tensor, new: Tensor) -> Tensor:
        return self.beta2 * square + (1 - self.beta2) * new
