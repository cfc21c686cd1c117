"""Unpacks tar and zip files: plain files only, and only inside the folder given."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from fedrt.base.errors import InputError
from fedrt.data.files import blame, open_bytes

MAX_MEMBERS = 2_000_000


def unpack(archive: Path, folder: Path) -> None:
    room = shutil.disk_usage(folder).free
    with blame(archive):
        for count, (name, size, content) in enumerate(_members(archive)):
            # Windows' rules are the wider ones: both kinds of slash, and drives.
            inside = PureWindowsPath(name)
            if inside.anchor or ".." in inside.parts or content is None:
                raise InputError(
                    f"{archive} holds '{name}', which is a link or lies outside the archive's "
                    "folder. Pack it again with plain files only."
                )
            room -= size
            if room < 0 or count >= MAX_MEMBERS:
                raise InputError(
                    f"{archive} holds more than {MAX_MEMBERS:,} files or more than fits in "
                    f"{folder.parent}. Unpack it yourself, or set FEDRT_CACHE to a larger disk."
                )
            target = folder.joinpath(*inside.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with open_bytes(archive) as stream:
        if stream.read(4) == b"PK\x03\x04":
            with zipfile.ZipFile(stream) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir():
                        yield entry.filename, entry.file_size, zipped.open(entry)
            return
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tarred:
            for member in tarred:
                if not member.isdir():
                    content = tarred.extractfile(member) if member.isfile() else None
                    yield member.name, member.size, content
        # tarfile takes an archive that was cut between two members for a whole one.
        if stream.tell() % tarfile.BLOCKSIZE or not stream.read(1 << 20):
            raise EOFError("the archive has no end mark")
