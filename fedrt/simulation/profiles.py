"""What kinds of device there are, built in or from a CSV file."""

import math
import re
from pathlib import Path

from pydantic import Field, ValidationError

from fedrt.base.errors import InputError, unknown
from fedrt.base.options import Options
from fedrt.data.formats import cells, delimited

LARGEST_FILE = 16 * 2**20
# Columns that are not read. Any other strange one may be a misspelt trait.
FOR_PEOPLE = ("name", "note", "remark", "comment", "description")


class Traits(Options):
    """What is left open costs nothing: no time, no failures."""

    step_seconds: float | None = Field(None, ge=0)
    """The time of a plain local step: one forward and one backward pass."""
    down_mbit_per_s: float | None = Field(None, gt=0)
    """The rate of downloads, in millions of bits a second."""
    up_mbit_per_s: float | None = Field(None, gt=0)
    """The rate of uploads, in millions of bits a second."""
    latency_seconds: float | None = Field(None, ge=0)
    """The delay of a message, each way."""
    availability: float | None = Field(None, ge=0, le=1)
    """The chance that a device can be sampled in a round."""
    dropout: float | None = Field(None, ge=0, le=1)
    """The chance that a device takes its download and never answers."""

    def seconds(self, down: int, steps: float, up: int) -> float:
        """From the server's dispatch to the arrival of the upload, for so many bytes and steps."""
        links = (down, self.down_mbit_per_s), (up, self.up_mbit_per_s)
        moving = sum(size * 8 / (rate * 1e6) for size, rate in links if rate)
        return 2 * (self.latency_seconds or 0) + moving + steps * (self.step_seconds or 0)


class Profile(Traits):
    share: float | None = Field(None, ge=0)
    client: int | None = Field(None, ge=0)


def _rows(*rows: tuple[float, ...]) -> tuple[Profile, ...]:
    names = ["share", *Traits.model_fields]
    return tuple(Profile(**dict(zip(names, row, strict=True))) for row in rows)


# All are illustrative. The columns: share, then the traits in the order above.
BUILT_IN = {
    "uniform": _rows((1, 0.02, 50, 10, 0.025, 1, 0)),
    "phones": _rows(
        (0.25, 0.01, 100, 20, 0.015, 1, 0),
        (0.40, 0.025, 40, 8, 0.03, 1, 0),
        (0.25, 0.06, 12, 3, 0.05, 1, 0),
        (0.10, 0.15, 3, 0.75, 0.12, 1, 0),
    ),
    "silos": _rows((0.5, 0.002, 1000, 1000, 0.005, 1, 0), (0.5, 0.008, 200, 100, 0.02, 1, 0)),
}


def read(path: Path) -> tuple[Profile, ...]:
    """A row for each kind of device, or for each client. An empty column leaves a trait open."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name a CSV file or: {', '.join(BUILT_IN)}.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{path} is past {LARGEST_FILE:,} bytes. Give a row to each kind of device, with its "
            "share, instead of to each device."
        )
    separator, lines, columns = delimited.read_cells(path, "step_seconds")
    rows: list[dict[str, float]] = [{} for _ in lines]
    for heading, column in columns.items():
        name = re.sub(r"[\s-]+", "_", heading.lower())
        if name.removesuffix("s") in FOR_PEOPLE:
            continue
        if name not in Profile.model_fields:
            raise unknown(f"column in {path}", heading, [*Profile.model_fields, "name"])
        if name in Traits.model_fields and (filled := column != "").any() and not filled.all():
            raise InputError(
                f"{path}, line {lines[filled.argmin()]}, has nothing in column '{heading}', which "
                "other rows fill. Give every row a value, or delete the column."
            )
        readings = cells.both_ways(column)
        styles = readings.proves or ({"point"} if separator == "," else {"point", "comma"})
        for index, cell in enumerate(column.tolist()):
            values = {float(getattr(readings, style)[index]) for style in styles}
            if cell and (len(values) > 1 or math.isnan(min(values))):
                raise InputError(
                    f"{path}, line {lines[index]}, has '{cell}' in column '{heading}', which is "
                    "no plain number. Write it with a decimal point and no thousands' mark."
                )
            if cell:
                rows[index][name] = values.pop()
    return _checked(
        [_profile(r, f"{path}, line {n}") for r, n in zip(rows, lines, strict=True)], path
    )


def _profile(row: dict[str, float], place: str) -> Profile:
    try:
        return Profile.model_validate(row)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{place}: {problem['loc'][0]}={problem['input']} is impossible. {problem['msg']}."
        ) from error


def _checked(profiles: list[Profile], path: Path) -> tuple[Profile, ...]:
    named = [profile.client for profile in profiles if profile.client is not None]
    if len(set(named)) < len(named):
        raise InputError(f"{path} has two rows for one client. Delete one.")
    shares = [profile.share for profile in profiles if profile.client is None]
    if any(share is not None for share in shares) and (None in shares or not any(shares)):
        raise InputError(f"{path} needs a share in every row without a client, and one above 0.")
    return tuple(profiles)
