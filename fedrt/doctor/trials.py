"""The small run by which the checks compare one way of training with another."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import fedrt
from fedrt.base.streams import stream
from fedrt.doctor.stages import Brief

# Of the way that training has moved the weights. Rounding stays a hundred times below it.
TOLERANCE = 0.01
EXAMPLES_A_CLIENT = 30


class Unmet(Exception):
    """A check's expectation."""


def expect(met: object, otherwise: str) -> None:
    if not met:
        raise Unmet(otherwise)


class Trials:
    def __init__(self, brief: Brief) -> None:
        self.folder, self._numbers = Path(brief.folder), itertools.count()
        self.prefix = self.folder / brief.stage
        labels = np.arange(EXAMPLES_A_CLIENT * brief.clients) % 4
        images = stream("doctor").integers(0, 128, (len(labels), 3, 16, 16), np.uint8)
        images[np.arange(len(labels)), :, 4 * labels] += 127
        self.data = {"x_train": images, "y_train": labels}
        # Unequal clients with a state, so that every path of the engine and the links has work.
        self.settings: dict[str, Any] = {
            "data": self.data,
            "model": "lenet5",
            "algorithm": "scaffold",
            "partition": {"name": "dirichlet", "alpha": 10},
            "clients": brief.clients,
            "rounds": 2,
            "local": {"epochs": 1, "batch_size": 8, "lr": 0.01, "momentum": 0.5},
            "engine.stack": 2,
            "engine.threads": 1,
            "workers": 0,
            "device": brief.device,
            # A stuck link is then named well before the stage's own time is up.
            "faults": {"timeout": min(max(brief.seconds / 10, 1), 6000), "restarts": 0},
            "quiet": True,
        }

    def run(self, **changes: Any) -> fedrt.Result:
        return fedrt.run(out=f"{self.prefix}-{next(self._numbers)}", **self.settings | changes)

    def make_reference(self) -> None:
        plain = {"device": "cpu", "engine": "sequential"}
        runs = {"start": self.run(**plain, local={"lr": 0, "steps": 1}, algorithm="fedavg")}
        for name, result in (runs | {"end": self.run(**plain)}).items():
            (result.folder / "model.safetensors").rename(self.folder / name)

    def compare(self, result: fedrt.Result) -> str:
        """With the module itself, trained on the CPU one client at a time."""
        start, end = (_weights(self.folder / name) for name in ("start", "end"))
        error = (_weights(result.folder / "model.safetensors") - end).norm() / (end - start).norm()
        found = f"off the reference by {float(error):.0e} of the update"
        expect(error <= TOLERANCE, found)
        return found


def _weights(path: Path) -> Tensor:
    tensors = safetensors.torch.load_file(path)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
