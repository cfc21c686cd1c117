"""Base classes for settings. An option is declared, once, by the component that uses it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, field_serializer

from fedrt.base.references import spell


class Options(BaseModel):
    """Validated, frozen settings. The string under a field is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def __setstate__(self, state: dict[Any, Any]) -> None:
        # In a new process, older versions of pydantic would leave the class unbuilt.
        type(self).model_rebuild()
        super().__setstate__(state)


class Part(Options):
    """A component that `part=name` picks and `part.option=value` adjusts."""

    name: Any = None
    """A built-in name, a reference such as `file.py:Net`, or an object passed from Python."""

    @field_serializer("name")
    def _spell_name(self, name: Any) -> str:
        return spell(name)
