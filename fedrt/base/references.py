"""Finds users' code from `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fedrt.base.errors import InputError, unknown

FROM_PYTHON = "<python>"
FILES: dict[Path, ModuleType] = {}
"""The users' files that have been imported."""


def is_reference(name: Any) -> bool:
    """Whether `name` stands for a user's object rather than for a built-in part."""
    return not isinstance(name, str) or ":" in name or name.endswith(".py")


def resolve(reference: Any) -> Any:
    """The object that a reference names. Anything but a string is that object already."""
    if not isinstance(reference, str):
        return reference
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"'{reference}' names no object. Write it as file.py:Name.")
    if source == FROM_PYTHON:
        raise InputError(
            f"'{name}' was passed from Python, so a saved configuration cannot find it. "
            f"Pass it again, or name it as file.py:{name}."
        )
    try:
        module = (
            import_file(Path(source).expanduser().resolve())
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {source}: {describe(error)}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {source}", name, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, name)


def spell(name: Any) -> str:
    """How a saved configuration writes a name, so that it holds in any working directory."""
    if not isinstance(name, str):
        return f"{FROM_PYTHON}:{getattr(name, '__name__', type(name).__name__)}"
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else name


def describe(error: BaseException) -> str:
    """One line on an error in users' code, with the last place outside the libraries."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def import_file(path: Path) -> ModuleType:
    if path in FILES:
        return FILES[path]
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    # Named after the whole path, so that two files called model.py do not collide.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise InputError(f"{path} is not a Python file. Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As for a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    FILES[path] = module
    return module
