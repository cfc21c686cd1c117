"""Opens files however they were compressed or encoded, and says which one is at fault."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedrt.base.errors import InputError
from fedrt.base.text import encoding_of
from fedrt.data.spelling import natural_order

MAX_UNPACKED_BYTES = 16 << 30
_CHUNK_BYTES = 1 << 12
# What operating systems and editors leave in a folder.
_CLUTTER = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|\.ds_store|(\._|\.git|\.~lock|~\$).*", re.I
)
_TYPED = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "–": "-", "—": "--", "…": "..."})
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@contextmanager
def blame(place: object) -> Iterator[None]:
    """Each library has its own errors for a damaged file. Here they become one that names it."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {place}: permission denied. Check its owner.") from error
    except RecursionError as error:
        raise InputError(f"{place} is nested too deeply to be data. Check the file.") from error
    except Exception as error:
        raise InputError(
            f"Cannot read {place} ({type(error).__name__}: {error}). "
            "It may be cut short or damaged: fetch or save it again."
        ) from error


def plain_punctuation(text: str) -> str:
    """Undoes a word processor's curly quotes and long dashes."""
    return text.translate(_TYPED)


def children(folder: Path) -> list[Path]:
    shown = (path for path in _inside(folder) if path.name[0] != ".")
    return sorted(shown, key=lambda path: natural_order(path.name))


def unused(given: Iterable[Path], used: Collection[Path]) -> list[Path]:
    """The files and whole folders, among or under those given, that are no part of `used`."""
    taken, opened = set(used), {above for home in {p.parent for p in used} for above in _up(home)}

    def walk(paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            if path not in taken:
                yield from walk(_inside(path)) if path in opened else [path]

    # The outermost first, so that many stray images cannot hide a whole split.
    return sorted(walk(given), key=lambda path: (len(path.parts), natural_order(str(path))))


def _inside(folder: Path) -> list[Path]:
    with blame(folder):
        return [path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name)]


def _up(folder: Path) -> tuple[Path, ...]:
    return folder, *folder.parents


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(6)
    opener = next((o for m, o in _COMPRESSIONS.items() if magic.startswith(m)), open)
    stream: IO[bytes] = opener(path, "rb")
    return stream


def read_bytes(path: Path) -> bytes:
    with blame(path):
        return b"".join(_chunks(path))


def open_text(path: Path) -> IO[str]:
    # Past its start, the plain ASCII of a file says nothing of its encoding, and may be gigabytes.
    telling = (chunk for i, chunk in enumerate(_chunks(path)) if not (i and chunk.isascii()))
    return io.TextIOWrapper(open_bytes(path), encoding_of(b"".join(telling)), newline="")


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        for count, chunk in enumerate(iter(lambda: file.read(_CHUNK_BYTES), b"")):
            if count * _CHUNK_BYTES >= MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path} holds more than {MAX_UNPACKED_BYTES >> 30} GiB. "
                    "Split it into several files, or save it as .npz or parquet."
                )
            yield chunk
