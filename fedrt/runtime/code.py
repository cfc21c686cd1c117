"""Digests of users' code, by which a change to it is noticed."""

import dis
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from fedrt.results.identity import CODE, Identity

# Their versions stand for their code.
LIBRARIES = ("fedrt.", "torch.", "pydantic.")
PLAIN = bool | int | float | str


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def identify(item: Any) -> Identity:
    """A module counts by its file. A notebook has none, and a script also holds the calls."""
    item = item if inspect.isclass(item) or inspect.isfunction(item) else type(item)
    found = {}
    for part in getattr(item, "__mro__", [item]):
        if part.__module__ == "__main__":
            found[CODE + part.__name__] = digest(repr(list(_walk(part, set()))).encode())
        elif not part.__module__.startswith(LIBRARIES) and (path := _source_file(part)):
            found[CODE + path.name] = digest(path.read_bytes().replace(b"\r\n", b"\n"))
    return found


def _walk(item: Any, seen: set[int]) -> Iterator[Any]:
    """What a class or a function does, with the script's other code and constants that it names."""
    item = getattr(item, "fget", None) or getattr(item, "__func__", item)
    if isinstance(item, PLAIN):
        yield item
    elif getattr(item, "__module__", None) == "__main__" and id(item) not in seen:
        seen.add(id(item))
        if inspect.isclass(item):
            members = [own for name, own in vars(item).items() if name != "__doc__"]
            for member in (*item.__bases__, *members):
                yield from _walk(member, seen)
        elif inspect.isfunction(item):
            yield from (own for own in item.__defaults__ or () if isinstance(own, PLAIN))
            yield from _instructions(item.__code__, item.__globals__, seen)


def _instructions(code: CodeType, names: dict[str, Any], seen: set[int]) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, names, seen)
        else:
            # A set's order differs from process to process.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield from _walk(names.get(step.argval), seen)


def _source_file(item: Any) -> Path | None:
    try:
        path = Path(inspect.getfile(item))
    except (TypeError, OSError):
        return None
    return path if path.is_file() else None
