"""Checkpoints: the store's entries that changed, one file each time, with a full one now and then.

A file is the magic line, then frames, then a CRC-32 of all before it. A frame is a 4-byte length, a
msgpack list, and as many raw bytes as the list's last item says. The first frame is
[round, previous round or nil, 0]; each other is [kind, number, header, size].
"""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import torch

from fedrt.base.errors import InputError
from fedrt.results.files import atomic
from fedrt.runtime.store import Entry, Key, Store

MAGIC = b"fedrt checkpoint "
VERSION = 1
BLOCK = 2**20


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "checkpoints"
        self.damaged: list[Path] = []
        # The files that the newest checkpoint is made of: a full one, then changes.
        self._chain: list[int] = []
        self._full_bytes = self._change_bytes = 0

    def save(self, store: Store, round: int) -> None:
        """The checkpoint before this one stays usable."""
        # Once the changes outweigh the full file, a new one costs no more than they did.
        full = self._change_bytes >= self._full_bytes
        keys = store.keys() if full else sorted(store.changed)
        self.folder.mkdir(exist_ok=True)
        with atomic(self._path(round)) as file:
            _write(file, store, [round, None if full else self._chain[-1], 0], keys)
        store.changed.clear()
        needed = {round, *self._chain}
        self._adopt([round] if full else [*self._chain, round], added=1)
        if len(self._chain) <= 2:
            for other in set(self._rounds()) - needed:
                self._path(other).unlink()

    def restore(self, store: Store) -> int | None:
        """Fills the store from the newest whole checkpoint, and returns its round."""
        previous: dict[int, int | None] = {}
        for round in self._rounds():
            if _is_whole(self._path(round)):
                previous[round] = next(_frames(self._path(round)))[0][1]
            else:
                self.damaged.append(self._path(round))
        chains: dict[int | None, list[int]] = {None: []}
        for round, before in previous.items():
            if before in chains:
                chains[round] = [*chains[before], round]
        chain = list(chains.values())[-1]
        for round in chain:
            frames = _frames(self._path(round))
            next(frames)
            for (kind, number, header, _), buffer in frames:
                store.write(Key(kind, number), Entry(header, buffer))
        self._adopt(chain, added=len(chain))
        return chain[-1] if chain else None

    def discard_unused(self) -> None:
        """Before training goes on: files past the restored round belong to a lost future."""
        for round in self._rounds():
            if not self._chain or round > self._chain[-1]:
                self._path(round).unlink()

    def _adopt(self, chain: list[int], added: int) -> None:
        self._chain = chain
        for round in chain[len(chain) - added :]:
            size = self._path(round).stat().st_size
            if round == chain[0]:
                self._full_bytes, self._change_bytes = size, 0
            else:
                self._change_bytes += size

    def _rounds(self) -> list[int]:
        return sorted(
            int(path.stem) for path in self.folder.glob("*.ckpt") if path.stem.isdecimal()
        )

    def _path(self, round: int) -> Path:
        return self.folder / f"{round:06}.ckpt"


def _write(file: BinaryIO, store: Store, opening: list[Any], keys: Iterable[Key]) -> None:
    checksum = 0

    def emit(data: bytes | memoryview) -> None:
        nonlocal checksum
        file.write(data)
        checksum = zlib.crc32(data, checksum)

    def frame(fields: list[Any]) -> None:
        data = msgpack.packb(fields)
        emit(len(data).to_bytes(4) + data)

    emit(MAGIC + b"%d\n" % VERSION)
    frame(opening)
    for key in keys:
        if entry := store.read(key):
            frame([*key, entry.header, entry.buffer.numel()])
            emit(entry.buffer.numpy().data)
    file.write(checksum.to_bytes(4))


def _is_whole(path: Path) -> bool:
    remaining, checksum = path.stat().st_size - 4, 0
    with path.open("rb") as file:
        first = file.readline(64)
        file.seek(0)
        while remaining > 0:
            checksum = zlib.crc32(file.read(min(remaining, BLOCK)), checksum)
            remaining -= BLOCK
        whole = first.startswith(MAGIC) and file.read() == checksum.to_bytes(4)
    if whole and first != MAGIC + b"%d\n" % VERSION:
        raise InputError(f"{path} was written by a later fedrt. Upgrade fedrt to open it.")
    return whole


def _frames(path: Path) -> Iterator[tuple[list[Any], torch.Tensor]]:
    end = path.stat().st_size - 4
    with path.open("rb") as file:
        file.readline()
        while file.tell() < end:
            fields = msgpack.unpackb(file.read(int.from_bytes(file.read(4))))
            buffer = torch.empty(min(fields[-1], end), dtype=torch.uint8)
            file.readinto(buffer.numpy().data)
            yield fields, buffer
