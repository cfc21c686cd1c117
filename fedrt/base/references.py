"""Finds users' code from `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fedrt.base import imports, reads
from fedrt.base.errors import InputError, unknown

FROM_PYTHON = "<python>"
FILES: dict[Path, ModuleType] = {}
"""The users' files that have been imported."""
_NAMED: dict[str, dict[Path, str | None]] = {}
"""For each file or module that a reference has named, what it imported, as it was then."""
_FOLDERS: list[str] = []
"""Those that were added to the search path."""


def is_reference(name: Any) -> bool:
    """Whether `name` stands for a user's object rather than for a built-in part."""
    return not isinstance(name, str) or ":" in name or name.endswith(".py")


def resolve(reference: Any) -> Any:
    """The object that a reference names. Anything but a string is that object already."""
    reads.listen()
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
    module = load(source)
    if not hasattr(module, name):
        raise unknown(f"name in {source}", name, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, name)


def load(source: str) -> ModuleType:
    """From `file.py` or `package.module`."""
    try:
        with reads.watching():
            module = (
                _import_file(Path(source).expanduser().resolve())
                if source.endswith(".py")
                else importlib.import_module(source)
            )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {source}: {describe(error)}") from error
    if module.__name__ not in _NAMED and source != "__main__":
        files = imports.with_imports(filter(None, [imports.file_of(module)]))
        _NAMED[module.__name__] = {file: imports.digest_of(file) for file in files}
    return module


def forget_edited() -> None:
    """Before a run: a notebook or a sweep must not go on with the code from before an edit."""
    outdated = {
        Path(own) for _, own, _, mark in reads.READS if imports.digest_of(Path(own)) != mark
    }
    for name, marks in list(_NAMED.items()):
        read = reads.read_by(map(str, marks))
        if outdated & read.keys() or any(imports.digest_of(f) != own for f, own in marks.items()):
            for module, file in imports.loaded_modules().items():
                if file in marks or file in read:
                    del sys.modules[module]
                    FILES.pop(file, None)
            del _NAMED[name]
            importlib.invalidate_caches()
    reads.READS[:] = [own for own in reads.READS if Path(own[1]) not in outdated]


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


def _import_file(path: Path) -> ModuleType:
    if path not in FILES and not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    _prefer_neighbours(path.parent)
    if path in FILES:
        return FILES[path]
    # Named after the whole path, so that two files called model.py do not collide.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise InputError(f"{path} is not a Python file. Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    FILES[path] = module
    return module


def search_order() -> list[str]:
    return list(_FOLDERS)


def search_in_order(folders: list[str]) -> None:
    """As the parent does. Its child inherits its search path, but not which folders we added."""
    if folders != _FOLDERS:
        sys.path[:] = [own for own in sys.path if own in _FOLDERS or own not in folders]
        for folder in folders:
            _prefer_neighbours(Path(folder))


def _prefer_neighbours(folder: Path) -> None:
    """As a script does, a file imports its own neighbours, not those of a file named earlier."""
    if _FOLDERS[-1:] == [str(folder)] and str(folder) in sys.path:
        return
    others = [own for own in _FOLDERS if own != str(folder)]
    if str(folder) in sys.path and str(folder) not in _FOLDERS:
        return
    for name, file in imports.loaded_modules().items() if others else ():
        top = name.partition(".")[0]
        if any((folder / own).exists() for own in (f"{top}.py", f"{top}/__init__.py")) and any(
            file == Path(own, f"{top}.py") or file.is_relative_to(Path(own, top)) for own in others
        ):
            del sys.modules[name]
    _FOLDERS[:] = [*others, str(folder)]
    sys.path[:] = [own for own in sys.path if own not in _FOLDERS] + _FOLDERS[::-1]
