"""What the targets mean: their form, the loss, the predictions and the default metrics."""

import inspect
from typing import Any

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import is_reference, resolve, spell
from fedrt.tasks.categorical import Binary, Classes, Multilabel
from fedrt.tasks.positions import Positions
from fedrt.tasks.task import Task
from fedrt.tasks.values import Values

__all__ = ["NAMES", "Binary", "Classes", "Multilabel", "Positions", "Task", "Values", "choose"]

_BUILT_IN: dict[str, tuple[type[Task], str]] = {
    "auto": (Task, "Chosen from the targets, the model's outputs and the loss"),
    "classes": (Classes, "One class for each example"),
    "binary": (Binary, "Yes or no for each example, from one logit"),
    "multilabel": (Multilabel, "Yes or no for each of several labels"),
    "values": (Values, "Regression on one number or several"),
    "positions": (Positions, "A class for each token or pixel"),
    "own": (Task, "Targets and outputs of any shape, handed to the loss as they are"),
}

NAMES = {name: description for name, (_, description) in _BUILT_IN.items()}


def choose(name: Any) -> type[Task]:
    if not is_reference(name):
        if name not in _BUILT_IN:
            raise unknown("task", name, NAMES)
        return _BUILT_IN[name][0]
    found = resolve(name)
    if not (inspect.isclass(found) and issubclass(found, Task)):
        raise InputError(f"{spell(name)} is not a subclass of fedrt.Task.")
    return found
