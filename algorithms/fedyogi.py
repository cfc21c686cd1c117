"""FedYogi (Reddi et al., 2021, "Adaptive Federated Optimization").

FedAdam with s ← s − (1 − β₂) D² sign(s − D²).
"""

from torch import Tensor

from fedrt.algorithms.fedadam import FedAdam


class FedYogi(FedAdam):
    """FedAdam whose mean square changes by small additions, so its steps grow only slowly."""

    def accumulate(self, square: Tensor, new: Tensor) -> Tensor:
        return square - (1 - self.beta2) * new * (square - new).sign()
