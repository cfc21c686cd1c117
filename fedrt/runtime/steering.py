"""An `on_round` of two arguments, for which the run waits: it sees the model and may stop."""

import inspect
from collections.abc import Callable
from typing import Any

import safetensors.torch
from torch import nn

from fedrt.base.errors import InputError, RunError
from fedrt.results.observers import Callback
from fedrt.runtime.building import build_model
from fedrt.runtime.job import Job

Steer = Callable[[dict[str, Any], bytes | None], bool]
"""From a round's record and its global model, as safetensors, to whether the run ends here."""


class Running:
    """The run as `on_round(record, run)` sees it, between two rounds."""

    def __init__(self, job: Job, model: bytes | None) -> None:
        self._job, self._model = job, model
        self._waits, self._stops = True, False

    def model(self) -> nn.Module:
        """A copy of this round's global model, on the CPU and in evaluation mode."""
        if self._model is None:
            raise InputError(
                "This method has no global model. After the run, use result.personal_model(client)."
            )
        module = build_model(self._job.config, self._job.scaled)
        module.load_state_dict(safetensors.torch.load(self._model))
        return module.eval()

    def stop(self) -> None:
        """Ends the run after this round, as a finished one that can be resumed."""
        if not self._waits:
            raise RunError("This round is past. Call run.stop() before on_round returns.")
        self._stops = True


def steering(function: Callable[..., object], job: Job) -> Steer:
    def steer(record: dict[str, Any], model: bytes | None) -> bool:
        run = Running(job, model)
        Callback(lambda own: function(own, run)).round(record)
        run._waits = False
        return run._stops

    return steer


def takes_run(function: Callable[..., object]) -> bool:
    """Whether it requires a second argument. A decorator may supply that itself."""
    try:
        inner, outer = (inspect.signature(function, follow_wrapped=own) for own in (True, False))
    except (TypeError, ValueError):
        return False  # Compiled functions have no signature.
    return _accepts(outer, 2) and not (_accepts(inner, 1) and _accepts(outer, 1))


def _accepts(signature: inspect.Signature, arguments: int) -> bool:
    try:
        signature.bind(*[None] * arguments)
    except TypeError:
        return False
    return True
