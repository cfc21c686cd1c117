"""The options and the steps that all models share."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, field_validator
from torch import nn

from fedrt.base.errors import InputError, unknown
from fedrt.base.options import Part
from fedrt.base.references import spell
from fedrt.data.dataset import Dataset
from fedrt.models.fit import check_fit, linear_layers

Scheme = Literal["default", "fedzoo", "fedbench"]
MAX_WIDTH = 16_384


class Model(Part):
    init: Scheme = "default"
    """How the first weights are drawn: the layers' own way, FedZoo-Bench's or FedBench's."""
    head: NonNegativeInt | tuple[str, ...] | None = None
    """A count of last linear layers, or module names. Unset, it is the model's usual head."""
    projection: int | None = Field(None, ge=1, le=MAX_WIDTH)
    """The width of a MOON projection head to put before the classifier."""

    usual_head: ClassVar[int] = 1
    sizes_itself: ClassVar[bool] = True
    """Whether it always gives as many outputs as the data asks for."""

    @field_validator("head", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, head: Any) -> Any:
        return (head,) if isinstance(head, str) and not head.isdecimal() else head

    def build(self, dataset: Dataset) -> nn.Module:
        """A new module that fits the data. Its weights come from torch's global generator."""
        if self.sizes_itself and dataset.lazy and not isinstance(dataset.lazy.sample, np.ndarray):
            raise InputError(
                f"The {self._label} takes one input, and the examples have several. Give a model "
                "of your own, or choose one input with data.features."
            )
        module = self._create(dataset)
        check_fit(module, dataset, self._label)
        if self.projection is not None:
            module = self._with_projection(module, self.projection)
            check_fit(module, dataset, self._label)
        self._initialise(module)
        self.head_modules(module)  # A wrong head is refused now, not in the first round.
        return module

    def forward(self) -> Any:
        """Something with the parameters of the module's `forward`, or None if they are unknown."""
        return lambda inputs, /: None

    def head_modules(self, module: nn.Module) -> list[str]:
        if isinstance(self.head, tuple):
            names = [name for name, _ in module.named_modules() if name]
            for name in self.head:
                if name not in names:
                    raise unknown("module in model.head", name, names)
            return list(dict.fromkeys(self.head))
        layers = linear_layers(module)
        if layers and self.head is not None and self.head > len(layers):
            raise InputError(
                f"model.head={self.head}, but {self._label} has only {len(layers)} linear "
                f"layers ({', '.join(layers)}). Lower the count, or list module names."
            )
        count = self.usual_head if self.head is None else self.head
        return layers[-count:] if count else []

    @abstractmethod
    def _create(self, dataset: Dataset) -> nn.Module:
        """The network, in which layers may still be lazy."""

    @property
    def _label(self) -> str:
        return f"model '{spell(self.name)}'"

    def _misfit(self, needs: str, dataset: Dataset, remedy: str) -> InputError:
        kind = "numbers" if dataset.vocabulary is None else "tokens"
        return InputError(
            f"The {self._label} takes {needs}, but each example holds {kind} "
            f"of shape {list(dataset.shape)}. {remedy}"
        )

    def _with_projection(self, module: nn.Module, width: int) -> nn.Module:
        layers = linear_layers(module)
        last = module.get_submodule(layers[-1]) if layers else None
        if not isinstance(last, nn.Linear):
            raise InputError(
                f"model.projection goes before the last linear layer, and {self._label} "
                "has none. Set model.projection=none."
            )
        projected = nn.Sequential(
            nn.Linear(last.in_features, last.in_features),
            nn.ReLU(),
            nn.Linear(last.in_features, width),
            nn.Linear(width, last.out_features),
        ).to(last.weight.dtype)
        if last is module:
            return projected
        module.set_submodule(layers[-1], projected)
        return module

    def _initialise(self, module: nn.Module) -> None:
        for layer in module.modules():
            # Frozen layers hold pretrained values.
            if not all(weight.requires_grad for weight in layer.parameters(recurse=False)):
                continue
            if self.init == "fedzoo":
                _draw_as_fedzoo(layer)
            elif self.init == "fedbench":
                self._draw_as_fedbench(layer)

    def _draw_as_fedbench(self, layer: nn.Module) -> None:
        """FedBench keeps PyTorch's draw in all but two of its models."""


def _draw_as_fedzoo(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        nn.init.xavier_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.normal_(layer.bias)
    elif isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
        nn.init.normal_(layer.weight, mean=1.0, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
