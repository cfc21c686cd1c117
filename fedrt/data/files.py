"""Opens files however they were compressed or encoded, and says which one is at fault."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedrt.base.errors import InputError
from fedrt.data.labels import natural_order

MAX_UNPACKED_BYTES = 16 << 30
_CHUNK_BYTES = 1 << 22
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
    """What a folder holds, without what operating systems and editors leave in it."""
    clutter = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
    with blame(folder):
        found = [p for p in folder.iterdir() if p.name[0] not in ".~"]
    kept = (path for path in found if path.name.lower() not in clutter)
    return sorted(kept, key=lambda path: natural_order(path.name))


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(6)
    opener = next((o for m, o in _COMPRESSIONS.items() if magic.startswith(m)), open)
    stream: IO[bytes] = opener(path, "rb")
    return stream


def read_bytes(path: Path) -> bytes:
    with blame(path):
        return b"".join(_chunks(path))


def open_text(path: Path, legacy: str = "cp1252") -> IO[str]:
    """`legacy` is the encoding of a file that is not Unicode."""
    return io.TextIOWrapper(open_bytes(path), _encoding(path) or legacy, "replace", newline="")


def marked_encoding(head: bytes) -> str | None:
    """The wide encoding that a file's first bytes show, by a mark or by their zeros."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in head[:4]]
    if zeros == [False, True] * 2:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False] * 2 else None


def _encoding(path: Path) -> str | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for index, chunk in enumerate(_chunks(path)):
            if index == 0 and (wide := marked_encoding(chunk)):
                return wide
            decoder.decode(chunk)
    except UnicodeDecodeError:
        return None
    return "utf-8-sig"


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            if file.tell() > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path} holds more than {MAX_UNPACKED_BYTES >> 30} GiB. "
                    "Split it into several files, or save it as .npz or parquet."
                )
            yield chunk
