"""Federated learning on torch.distributed. docs/configuration.md lists the public surface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedrt.algorithms.fedavg import FedAvg as FedAvg
    from fedrt.base.errors import InputError as InputError
    from fedrt.base.errors import RunError as RunError
    from fedrt.launcher.api import load as load
    from fedrt.launcher.api import resume as resume
    from fedrt.launcher.api import run as run
    from fedrt.launcher.result import Result as Result
    from fedrt.plugin.algorithm import Algorithm as Algorithm
    from fedrt.plugin.device import Device as Device
    from fedrt.plugin.device import Predictions as Predictions
    from fedrt.plugin.device import Trained as Trained
    from fedrt.plugin.federation import Federation as Federation
    from fedrt.plugin.messages import Each as Each
    from fedrt.plugin.messages import Mean as Mean
    from fedrt.plugin.messages import Mixture as Mixture
    from fedrt.plugin.messages import Reply as Reply
    from fedrt.plugin.messages import Sum as Sum
    from fedrt.plugin.messages import Upload as Upload
    from fedrt.plugin.rules import Batch as Batch
    from fedrt.plugin.rules import Output as Output
    from fedrt.plugin.rules import Pull as Pull
    from fedrt.plugin.rules import Rule as Rule
    from fedrt.plugin.rules import Shift as Shift
    from fedrt.plugin.weights import Weights as Weights
    from fedrt.runtime.steering import Running as Running
    from fedrt.studies.advice import advise as advise
    from fedrt.studies.reporting import Report as Report
    from fedrt.studies.reporting import report as report
    from fedrt.studies.running import sweep as sweep
    from fedrt.tasks.task import Task as Task

__version__ = "0.1.0"

# Imported at first use, so that `fedrt --help` does not wait for torch.
_EXPORTS = {
    "algorithms.fedavg": ["FedAvg"],
    "base.errors": ["InputError", "RunError"],
    "launcher.api": ["load", "resume", "run"],
    "launcher.result": ["Result"],
    "plugin.algorithm": ["Algorithm"],
    "plugin.device": ["Device", "Predictions", "Trained"],
    "plugin.federation": ["Federation"],
    "plugin.messages": ["Each", "Mean", "Mixture", "Reply", "Sum", "Upload"],
    "plugin.rules": ["Batch", "Output", "Pull", "Rule", "Shift"],
    "plugin.weights": ["Weights"],
    "runtime.steering": ["Running"],
    "studies.advice": ["advise"],
    "studies.reporting": ["Report", "report"],
    "studies.running": ["sweep"],
    "tasks.task": ["Task"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fedrt' has no attribute '{name}'")
        return getattr(importlib.import_module(f"fedrt.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
