"""The cache of decoded data: a folder of .npy files for each source, which every rank maps."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedrt.base import locks
from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.lazy import Lazy
from fedrt.data.raw import Array, Windows

# Raise this whenever the same file and options would decode to something else.
FORMAT_VERSION = 6
CHUNK_BYTES = 1 << 24
_RECORDED = {field.name for field in fields(Dataset)} - {"train", "test", "embedding", "devices"}


def cached(key: object, stamp: str, decode: Callable[[], Dataset]) -> Dataset:
    """The entry for `key`, decoded first unless a whole one with this `stamp` is there."""
    decoded = None
    try:
        entry = cache_folder("data") / digest_of([FORMAT_VERSION, key])[:24]
        lock = entry.with_suffix(".lock")
        while True:
            with locks.hold(lock, "decoding data", locks.PATIENT_SECONDS, repeatable=True) as held:
                try:
                    return _open(entry, stamp)
                except (OSError, ValueError, KeyError, EOFError):
                    pass  # Absent, out of date or damaged: all have one cure.
                ready, decoded = decoded is not None, decoded or decode()
                # A parser that keeps the interpreter busy for long can cost the lease.
                if ready or held():
                    _write(entry, stamp, decoded)
                    return _open(entry, stamp)
    except OSError as error:
        raise InputError(
            f"Cannot keep decoded data in the cache: {error}. "
            "Set FEDRT_CACHE to a folder of your own with enough room."
        ) from error


def stamp_files(paths: Iterable[Path]) -> str:
    """A mark that changes when a file among or under `paths` does, without reading any."""
    found = ((name, os.stat(name)) for path in paths for name in _files(path))  # noqa: PTH116
    return digest_of(sorted((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found))


def fingerprint(dataset: Dataset) -> str:
    return _fingerprint(dataset, {name: _pour(array) for name, array in _arrays(dataset)})


def _files(path: Path) -> Iterator[str]:
    if path.is_file():
        yield str(path)
    seen = set()
    for folder, below, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            below.clear()
        seen.add(real)
        yield from filter(os.path.isfile, (f"{folder}/{name}" for name in names if name[0] != "."))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _fingerprint(dataset: Dataset, hashes: dict[str, str]) -> str:
    return digest_of([hashes, dataset.shape, dataset.classes, dataset.vocabulary])


def _arrays(dataset: Dataset) -> Iterator[tuple[str, Array]]:
    for split, examples in (("train", dataset.train), ("test", dataset.test)):
        inputs: Any = examples.inputs
        if isinstance(inputs, Windows):
            yield f"{split}_text", inputs.text
            yield f"{split}_starts", inputs.starts
        elif isinstance(inputs, Lazy):
            yield f"{split}_indices", inputs.indices
            yield f"{split}_digest", np.frombuffer(inputs.digest.encode(), np.uint8)
        else:
            yield f"{split}_inputs", inputs
        yield f"{split}_labels", examples.labels
        if examples.owners is not None:
            yield f"{split}_owners", examples.owners
    if dataset.embedding is not None:
        yield "embedding", dataset.embedding


def _pour(array: Array, file: BinaryIO | None = None) -> str:
    """Hashes an array and writes it, a piece at a time so that a transposed view is not copied."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    digest = hashlib.sha256(json.dumps(header).encode())
    if file:
        np.lib.format.write_array_header_1_0(file, header)
    step = max(1, CHUNK_BYTES // (array.itemsize * math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        piece = np.ascontiguousarray(array[start : start + step]).data
        digest.update(piece)
        if file:
            file.write(piece)
    return digest.hexdigest()


def _write(entry: Path, stamp: str, dataset: Dataset) -> None:
    # Runs that still map the old files keep them. The record comes last and makes the entry whole.
    (entry / "dataset.json").unlink(missing_ok=True)
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(0o700)
    hashes = {}
    for name, array in _arrays(dataset):
        with (entry / f"{name}.npy").open("wb") as file:
            hashes[name] = _pour(array, file)
            file.flush()
            os.fsync(file.fileno())
    record = {
        "format_version": FORMAT_VERSION,
        "stamp": stamp,
        "arrays": list(hashes),
        "shape": dataset.shape,
        "fields": {name: getattr(dataset, name) for name in _RECORDED}
        | {"fingerprint": _fingerprint(dataset, hashes)},
    }
    (entry / "dataset.json").write_text(json.dumps(record))


def _open(entry: Path, stamp: str) -> Dataset:
    record = json.loads((entry / "dataset.json").read_text())
    if record["stamp"] != stamp:
        raise ValueError("The source has changed.")
    # Copy-on-write, because torch.from_numpy wants an array that it may write to.
    arrays = {n: np.asarray(np.load(entry / f"{n}.npy", mmap_mode="c")) for n in record["arrays"]}

    def examples(split: str) -> Examples:
        inputs: Any = arrays.get(f"{split}_inputs")
        if inputs is None:
            inputs = Windows(arrays[f"{split}_text"], arrays[f"{split}_starts"], *record["shape"])
        return Examples(inputs, arrays[f"{split}_labels"], arrays.get(f"{split}_owners"))

    rest: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in record["fields"].items()
    }
    return Dataset(examples("train"), examples("test"), embedding=arrays.get("embedding"), **rest)
