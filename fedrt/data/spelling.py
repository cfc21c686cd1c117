"""How names are ordered and listed, and when two spellings mean one thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fedrt.base.errors import InputError

# Between two digits, a joint is no matter of spelling.
_JOINT = re.compile(r"(?<=[^\W\d_])[\s._-]+(?=[^\W_])|(?<=\d)[\s._-]+(?=[^\W\d_])")
_WHOLE = re.compile(r"0*([0-9]+?)(?:\.0+)?")


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts client 2 before client 10, whatever the letter case."""
    pieces = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def listed(names: Sequence[object], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def note(what: str, names: Iterable[object], most: int = 20) -> tuple[str, ...]:
    """One note that lists the names, or none if there are none."""
    found = list(names)
    return (f"{what}: {listed(found, most)}.",) if found else ()


def loose(name: str) -> str:
    """A column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def meaning(value: str) -> str:
    """What `St. Mary` shares with `st_mary`, and `7.0` with `07`. A sign, as in `A-`, counts."""
    plain = unicodedata.normalize("NFKC", value).casefold().strip().rstrip(".")
    return whole[1] if (whole := _WHOLE.fullmatch(plain)) else _JOINT.sub("", plain)


def require_one(what: str, found: Iterable[tuple[Iterable[str], object]], remedy: str = "") -> None:
    """`found` has each place's distinct values. Two that stand in one place differ on purpose."""
    spellings: dict[str, dict[str, object]] = {}
    apart: set[str] = set()
    for values, place in found:
        meanings = {value: meaning(value) for value in values}
        apart.update(key for key, count in Counter(meanings.values()).items() if count > 1)
        for value, key in meanings.items():
            spellings.setdefault(key, {}).setdefault(value, place)
    for key, places in spellings.items():
        if len(places) > 1 and key not in apart:
            (first, here), (second, there), *_ = places.items()
            raise InputError(
                f"{here} has {what} '{first}', but {there} has '{second}'. Spell them alike if "
                f"they are the same, and otherwise {remedy or 'rename one'}."
            )
