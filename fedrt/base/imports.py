"""Which of the user's files some code imports, found without running it."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType

_PACKAGE = Path(__file__).parents[1]
_OURS = [(_PACKAGE / folder).resolve() for folder in ("", "algorithms", "launcher")]
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()


@functools.cache
def is_ours(file: str | Path) -> bool:
    return any(map(Path(file).resolve().is_relative_to, _OURS))


@functools.cache
def is_users(file: str | Path) -> bool:
    path = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or path.is_relative_to(_STANDARD) or is_ours(file))


def digest_of(path: Path) -> str | None:
    """None for a file that is gone. Line ends do not count in code."""
    try:
        status = path.stat()
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


def file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).resolve() if isinstance(file, str) and is_users(file) else None


def with_imports(files: Iterable[Path]) -> list[Path]:
    """These, and the user's modules that they import: in functions too, and at any depth."""
    found = list(dict.fromkeys(files))
    for path in found:
        if path.suffix == ".py" and is_users(path):
            for statement in _statements_in(path, digest_of(path)):
                found += [own for own in _locate(*statement, path) if own not in found]
    return found


def imported_by(code: CodeType) -> Iterator[Path]:
    """For code that has no file."""
    for statement in _statements(code):
        yield from _locate(*statement, None)


def nested(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.cache
def _digest(path: Path, *stamp: int) -> str:
    if path.suffix == ".py":
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _statements_in(path: Path, digest: str | None) -> list[tuple[int, str]]:
    try:
        return list(_statements(compile(path.read_bytes(), path, "exec")))
    except (OSError, SyntaxError, ValueError):
        return []  # Python reports it, should the run come to import this file.


def _statements(code: CodeType) -> Iterator[tuple[int, str]]:
    """Each import's leading dots and name. What is taken from a package may be a module too."""
    for own in nested(code):
        steps = [step for step in dis.get_instructions(own) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                for member in members.argval or [""]:
                    yield level.argval, f"{step.argval}.{member}".strip(".")


def _locate(level: int, name: str, importer: Path | None) -> Iterator[Path]:
    """The files of the module and of the packages above it."""
    first, *rest = name.split(".")
    spec = None
    if importer:
        folder = importer.parents[min(max(level, 1), len(importer.parents)) - 1]
        if level or not (folder / "__init__.py").exists():
            spec = PathFinder.find_spec(first, [str(folder)])
    if not level and not (spec and spec.origin):
        spec = _top_level(first) or spec
    while spec:
        if spec.has_location and spec.origin:
            if not is_users(spec.origin):
                return
            yield Path(spec.origin).resolve()
        folders = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(rest.pop(0), folders) if rest and folders else None


def _top_level(name: str) -> ModuleSpec | None:
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(name) if name != "__main__" else None
    return None


def loaded_modules() -> dict[str, Path]:
    """The user's, by name."""
    files = {name: file_of(module) for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if file and name != "__main__"}
