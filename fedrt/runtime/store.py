"""All that a run must remember, by key: a bounded cache in memory over SQLite on disk."""

import sqlite3
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch

from fedrt.base.errors import RunError
from fedrt.transport.packing import NOTHING, Packet

# SQLite takes no value past 1 GB.
PIECE = 256 * 2**20
# Roughly what Python spends on an entry besides its header and its buffer.
OVERHEAD = 300


class SpillError(RunError):
    """The disk has failed. It passes through a method's code, which must not get the blame."""


class Key(NamedTuple):
    kind: str
    number: int = 0


class Entry(NamedTuple):
    header: bytes
    buffer: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.header) + self.buffer.numel()


class Store:
    """The file is scratch space, made only if needed. Checkpoints are what lasts."""

    def __init__(self, spill: Path, capacity: int) -> None:
        self.spill, self.capacity = spill, capacity
        self.changed: set[Key] = set()
        """Since the last checkpoint."""
        self.before_put: Callable[[Key], None] | None = None
        self._cache: OrderedDict[Key, Entry] = OrderedDict()
        self._cached = 0
        self._database: sqlite3.Connection | None = None

    def put(self, key: Key, packet: Packet) -> None:
        """The store takes the buffer, which nobody may change afterwards."""
        if self.before_put:
            self.before_put(key)
        buffer = packet.buffer.cpu() if packet.size else NOTHING
        self.write(key, Entry(msgpack.packb(packet.header), buffer))
        self.changed.add(key)

    def get(self, key: Key) -> Packet | None:
        entry = self.read(key)
        return entry and Packet(msgpack.unpackb(entry.header), entry.buffer)

    def note(self, key: Key, value: Any) -> None:
        """Keeps plain data."""
        self.put(key, Packet(value))

    def recall(self, key: Key, default: Any = None) -> Any:
        packet = self.get(key)
        return default if packet is None else packet.header

    def notes(self, kind: str) -> Iterator[Any]:
        return map(self.recall, self.keys(kind))

    def remove(self, key: Key) -> None:
        """Checkpoints do not learn of it."""
        self._forget(key)
        if self._database:
            self._database.execute("DELETE FROM pieces WHERE kind = ? AND number = ?", key)

    def write(self, key: Key, entry: Entry) -> None:
        self._forget(key)
        self._cache[key] = entry
        self._cached += entry.size + OVERHEAD
        while self._cached > self.capacity:
            oldest = next(iter(self._cache))
            try:
                self._write_to_disk(oldest, self._cache[oldest])
            except (OSError, sqlite3.OperationalError) as error:
                raise SpillError(getattr(error, "strerror", None) or error) from error
            self._forget(oldest)

    def read(self, key: Key) -> Entry | None:
        """Reading caches nothing: a state that is read for training is about to be replaced."""
        if key in self._cache or not self._database:
            return self._cache.get(key)
        query = "SELECT data FROM pieces WHERE kind = ? AND number = ? ORDER BY piece"
        pieces = [data for (data,) in self._database.execute(query, key)]
        if not pieces:
            return None
        data = np.frombuffer(bytearray().join(pieces[1:]), np.uint8)
        return Entry(pieces[0], torch.from_numpy(data) if len(data) else NOTHING)

    def keys(self, kind: str | None = None) -> Iterator[Key]:
        """In order."""
        found = set(self._cache)
        if self._database:
            query = "SELECT kind, number FROM pieces WHERE piece = 0"
            found.update(Key(*row) for row in self._database.execute(query))
        return iter(sorted(key for key in found if kind in (None, key.kind)))

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database, self._cached = None, 0
        self._cache.clear()
        self.spill.unlink(missing_ok=True)

    def _forget(self, key: Key) -> None:
        if entry := self._cache.pop(key, None):
            self._cached -= entry.size + OVERHEAD

    def _write_to_disk(self, key: Key, entry: Entry) -> None:
        if not self._database:
            self.spill.unlink(missing_ok=True)
            self._database = sqlite3.connect(self.spill, isolation_level=None)
            self._database.executescript(
                "PRAGMA page_size = 65536; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                "CREATE TABLE pieces (kind, number, piece, data,"
                " PRIMARY KEY (kind, number, piece));"
                # One endless transaction: pages are written only when SQLite's own cache is full.
                "BEGIN"
            )
        data = entry.buffer.numpy().data
        pieces = [entry.header, *(data[at : at + PIECE] for at in range(0, len(data), PIECE))]
        self._database.execute("DELETE FROM pieces WHERE kind = ? AND number = ?", key)
        rows = ((*key, index, piece) for index, piece in enumerate(pieces))
        self._database.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", rows)
