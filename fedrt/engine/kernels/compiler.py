"""Compiles a kernel on first use, keeps it in the host's cache, and calls it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import TypeAlias

from torch import Tensor

from fedrt.base.cache import cache_folder

SOURCES = Path(__file__).parent
# No -ffast-math: sums keep their written order, so results repeat and NaN stays NaN.
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-strict-aliasing", "-fPIC")
# By the values of `Status` in chain.c.
FAILURES = {
    1: (MemoryError, "A kernel ran out of memory."),
    2: (IndexError, "A row number or a class label is out of range."),
}

Argument: TypeAlias = Tensor | ctypes.Structure | int | None


class CompileError(RuntimeError):
    pass


class Library:
    """The functions of one C file, with `constants` defined as macros."""

    def __init__(self, name: str, **constants: int) -> None:
        self._functions = _load(_compiler(), name, tuple(constants.items()))

    def call(self, function: str, *arguments: Argument) -> None:
        """Every parameter of a kernel is a pointer or a long, so each travels as one word."""
        if status := getattr(self._functions, function)(*map(_word, arguments)):
            kind, message = FAILURES[status]
            raise kind(message)

    def address(self, function: str) -> int:
        return ctypes.c_size_t.from_buffer(getattr(self._functions, function)).value

    def constant(self, name: str) -> int:
        return ctypes.c_long.in_dll(self._functions, name).value


def _word(argument: Argument) -> ctypes.c_void_p:
    if isinstance(argument, ctypes.Structure):
        return ctypes.c_void_p(ctypes.addressof(argument))
    return ctypes.c_void_p(argument.data_ptr() if isinstance(argument, Tensor) else argument)


def obstacle() -> str | None:
    """Why kernels cannot run on this host, or None if they can."""
    try:
        Library("chain")
    except CompileError as error:
        return str(error)
    return None


def _compiler() -> str:
    return os.environ.get("CC") or "cc"


@functools.cache
def _load(compiler: str, name: str, constants: tuple[tuple[str, int], ...]) -> ctypes.CDLL:
    source = SOURCES / f"{name}.c"
    macros = [f"-D{key.upper()}={value:d}" for key, value in constants]
    texts = [path.read_text() for path in (source, *sorted(SOURCES.glob("*.h")))]
    key = repr((compiler, _target(compiler), FLAGS, macros, texts))
    try:
        folder = cache_folder("kernels")
        path = folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
        if not path.exists() or not _loads(path):
            # Workers that start together each build their own copy, and renaming is atomic.
            with tempfile.TemporaryDirectory(dir=folder) as private:
                built = Path(private) / path.name
                _run(compiler, *FLAGS, *macros, "-shared", str(source), "-o", str(built), "-lm")
                built.replace(path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            f"kernels cannot be kept in the cache ({error}); set FEDRT_CACHE to another folder"
        ) from error


def _loads(path: Path) -> bool:
    try:
        ctypes.CDLL(str(path))
    except OSError:
        return False
    return True


@functools.cache
def _target(compiler: str) -> str:
    """The predefined macros, which name the compiler's version and the processor's features."""
    return _run(compiler, "-dM", "-E", "-x", "c", os.devnull)


def _run(compiler: str, *arguments: str) -> str:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    remedy = "install GCC or Clang, or name one in CC"
    try:
        command = [*shlex.split(compiler), native, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise CompileError(f"there is no C compiler '{compiler}'; {remedy}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise CompileError(f"the C compiler '{compiler}' failed ({cause}); {remedy}")
    return done.stdout
