"""Notes the files that the user's code opens during a run: weights, tables, modules by name."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from fedrt.base.imports import digest_of, is_ours, is_users, with_imports

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")

Read = tuple[str, str, str, str]
"""The reading code's file, and the read file's path, its name as given, and its digest."""
READS: list[Read] = []
_written: set[Path] = set()
_state = threading.local()


@contextlib.contextmanager
def watching(on: bool = True) -> Iterator[None]:
    """Around calls of the user's code. It has an effect once `listen` has been called."""
    before, _state.on = getattr(_state, "on", False), on
    try:
        yield
    finally:
        _state.on = before


@functools.cache
def listen() -> None:
    """A hook cannot be taken off again, so only a run with the user's code installs it."""
    sys.addaudithook(_hear)


def note(reads: Iterable[Read]) -> None:
    """This process's own, or those that another one reports."""
    READS.extend(read for read in reads if read not in READS)


def read_by(code: Iterable[str]) -> dict[Path, tuple[str, str]]:
    """Names and digests of what the code in these files has read, and then the modules among it."""
    readers, found = list(code), dict[Path, tuple[str, str]]()
    for reader in readers:
        for path, read in {Path(p): (n, d) for own, p, n, d in READS if own == reader}.items():
            for file in with_imports([path]):
                # What a run writes, such as a log, is no input of it.
                if file not in _written and str(file) not in readers:
                    found[file] = read if file == path else (str(file), digest_of(file) or "")
                    readers.append(str(file))
    return found


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not getattr(_state, "on", False):
        return
    name, flags = arguments[::2] if event == "open" else (arguments[1], os.O_WRONLY)
    # Whatever is wrong with the name, the call itself reports it.
    with watching(False), contextlib.suppress(OSError, ValueError, TypeError):
        name = os.fsdecode(name)
        name = importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
        path = Path(name).resolve()
        if str(path).startswith(_SYSTEM) or not (reader := _reader(sys._getframe(1))):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            _written.add(path)
        elif is_users(path) and path.is_file() and path not in _written:
            note([(reader, str(path), name, digest_of(path) or "")])


def _reader(frame: FrameType | None) -> str | None:
    """The user's code that asked. What fedrt reads, or a library as it loads, is not theirs."""
    while frame:
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__") == "__main__":
            return "__main__"
        if not file.startswith("<"):
            if is_users(file):
                return str(Path(file).resolve())
            if is_ours(file) or frame.f_code.co_name == "<module>":
                return None
        frame = frame.f_back
    return None
