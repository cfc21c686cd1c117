"""The simulated devices and their links. A device's traits follow from its id alone."""

import bisect
import itertools
import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from fedrt.base.errors import InputError
from fedrt.base.options import Part
from fedrt.base.streams import derive
from fedrt.simulation import profiles
from fedrt.simulation.profiles import Traits


class Devices(Part):
    """Devices take no simulated time, and never fail."""

    name: Any = "none"


class Timed(Devices, Traits):
    """Illustrative profiles. A trait that is set here replaces that of every device."""

    deadline_seconds: float | None = Field(None, gt=0)
    """Uploads that take longer than this from the dispatch are discarded."""
    overselect: float = Field(1.0, ge=1)
    """Sample this many times the cohort, and keep the first cohort to finish."""
    partial: bool = False
    """A device takes only as many steps as fit before the deadline."""
    charge: Literal["passes", "steps"] = "passes"
    """Whether `step_seconds` pays for one forward and backward pass, or for any rule's step."""

    @model_validator(mode="after")
    def _partial_needs_a_deadline(self) -> Self:
        if self.partial and self.deadline_seconds is None:
            raise ValueError("devices.partial=true needs devices.deadline_seconds")
        return self

    @property
    def path(self) -> Path | None:
        return None if self.name in profiles.BUILT_IN else Path(self.name).expanduser().resolve()

    @field_serializer("name")
    def _spell_name(self, name: Any) -> str:
        return str(self.path or name)


KINDS: dict[str, type[Part]] = {"none": Devices} | dict.fromkeys(profiles.BUILT_IN, Timed)


def is_file(name: Any) -> bool:
    return isinstance(name, Path) or any(mark in str(name) for mark in "./\\")


class Fleet:
    def __init__(self, options: Timed, seed: int, clients: int) -> None:
        self.options, self.seed = options, seed
        self.deadline = options.deadline_seconds or math.inf
        self.profiles = (
            profiles.read(options.path) if options.path else profiles.BUILT_IN[options.name]
        )
        given = options.model_dump(include=set(Traits.model_fields), exclude_none=True)
        rows = [profile.model_copy(update=given) for profile in self.profiles]
        self._named = {row.client: row for row in rows if row.client is not None}
        self._kinds = [row for row in rows if row.client is None]
        self._bounds = list(itertools.accumulate(row.share or 0 for row in self._kinds))
        self.always_there = all(row.availability in (None, 1) for row in rows)
        self.loses_work = bool(
            options.deadline_seconds or options.overselect > 1 or any(row.dropout for row in rows)
        )
        if (
            not self._kinds
            and (lacking := next(c for c in itertools.count() if c not in self._named)) < clients
        ):
            raise InputError(
                f"{options.path} has no row for client {lacking}; the clients are 0 to "
                f"{clients - 1}. Add it, or a row without a client for all the others."
            )

    def traits(self, client: int) -> Traits:
        """Without shares, the kinds are dealt out in turn."""
        if client in self._named:
            return self._named[client]
        if not self._bounds[-1]:
            return self._kinds[client % len(self._kinds)]
        drawn = self._chance("kind", client) * self._bounds[-1]
        return self._kinds[bisect.bisect(self._bounds, drawn)]

    def available(self, client: int, round: int) -> bool:
        availability = self.traits(client).availability
        return availability is None or self._chance("available", client, round) < availability

    def drops(self, client: int, *visit: int) -> bool:
        dropout = self.traits(client).dropout or 0
        return dropout > 0 and self._chance("dropout", client, *visit) < dropout

    def budget(self, client: int, down: int, up: int) -> float | None:
        """The plain steps that fit before the deadline, beside so many bytes."""
        traits = self.traits(client)
        if not traits.step_seconds:
            return None
        return (self.deadline - traits.seconds(down, 0, up)) / traits.step_seconds

    def _chance(self, *key: int | str) -> float:
        return (derive(self.seed, "device", *key) >> 10) / 2**53
