"""Models that are defined elsewhere: users' own and torchvision's."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import nn

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import describe, resolve
from fedrt.base.streams import seeded
from fedrt.data.dataset import Dataset, Examples
from fedrt.models.model import Model

TORCHVISION = "torchvision:"


class UserModel(Model):
    """A module, whose weights are kept, or a class or function that makes one."""

    sizes_itself: ClassVar[bool] = False

    def forward(self) -> Any:
        source = resolve(self.name)
        if isinstance(source, type) and issubclass(source, nn.Module):
            return functools.partial(source.forward, None)
        if isinstance(source, nn.Module):
            return source.forward
        # The data cannot be read without it, so a function is asked for a model of other data.
        rows = Examples(np.zeros((1, 3, 32, 32), np.uint8), np.zeros(1, np.int64))
        with contextlib.suppress(Exception), seeded("probe"):
            return self._call(source, Dataset(rows, rows, 2, vocabulary=2)).forward
        return None

    def _create(self, dataset: Dataset) -> nn.Module:
        source = resolve(self.name)
        if not callable(source):
            raise self._not_a_module(source)
        try:
            made = source if isinstance(source, nn.Module) else self._call(source, dataset)
            if not isinstance(made, nn.Module):
                raise self._not_a_module(made)
            # A factory too may hand out one module each time, which training must not change.
            return _copy(made).cpu()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot build the {self._label}: {describe(error)}") from error

    def _initialise(self, module: nn.Module) -> None:
        if not isinstance(resolve(self.name), nn.Module):
            super()._initialise(module)

    def _call(self, factory: Callable[..., Any], dataset: Dataset) -> Any:
        facts = _facts(dataset)
        bound = factory.keywords if isinstance(factory, functools.partial) else {}
        positional, named = [], {}
        for name, parameter in inspect.signature(factory).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            optional = parameter.default is not parameter.empty
            value = facts.get(name, parameter.default)
            if name in bound or (optional and name not in _OVERRIDE_DEFAULTS):
                value = parameter.default
            if value is parameter.empty:
                raise InputError(
                    f"The {self._label} needs the argument '{name}', which the data does not "
                    "tell. Give it a default, or name a function that makes the model. "
                    f"These arguments are filled in: {', '.join(facts)}."
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[name] = value
        return factory(*positional, **named)

    def _not_a_module(self, found: Any) -> InputError:
        return InputError(
            f"The {self._label} gives an object of type {type(found).__name__}. "
            "Name a torch.nn.Module, its class, or a function that returns one."
        )


def _copy(module: nn.Module) -> nn.Module:
    # Lazy buffers cannot be deep-copied, so the copy is handed new ones.
    fresh = {
        id(buffer): nn.UninitializedBuffer()
        for buffer in module.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(module, fresh)


# Other names, such as `channels=64`, may well mean a hidden size when they have a default.
_OVERRIDE_DEFAULTS = {"num_classes", "n_classes", "classes", "in_channels", "in_features"}


def _facts(dataset: Dataset) -> dict[str, Any]:
    """What a constructor can ask for, under each of the names in common use."""
    shape = dataset.shape
    facts = {
        "classes num_classes n_classes outputs out_features output_dim output_size": (
            dataset.outputs
        ),
        "shape input_shape": shape,
        "in_features num_features n_features input_dim input_size": math.prod(shape),
        "in_channels channels num_channels": shape[0] if len(shape) > 1 else None,
        "vocabulary vocab_size": dataset.vocabulary,
    }
    return {
        name: fact for names, fact in facts.items() if fact is not None for name in names.split()
    }


class Torchvision(Model):
    """One of torchvision's classifiers, untrained, with as many outputs as the data needs."""

    def _create(self, dataset: Dataset) -> nn.Module:
        from torchvision import models

        name = self.name.removeprefix(TORCHVISION).lower()
        if name not in (names := models.list_models(models)):
            raise unknown("torchvision model", name, names)
        if len(dataset.shape) != 3 or dataset.shape[0] != 3:
            needs = "images of shape [3, height, width]"
            raise self._misfit(needs, dataset, "Use a built-in model, which sizes itself.")
        # With their auxiliary classifiers these two return tuples in training.
        plain = {"aux_logits": False, "init_weights": True}
        options = plain if name in ("googlenet", "inception_v3") else {}
        module: nn.Module = models.get_model(name, num_classes=dataset.outputs, **options)
        return module
