"""Unpacks tar and zip files: plain files only, and only inside the folder given."""

import hashlib
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from fedrt.base.errors import InputError
from fedrt.data.files import blame, open_bytes

MAX_MEMBERS = 2_000_000
# Any two archives may both bring these.
_NO_DATA = re.compile(r"\.|(readme|licen[cs]e)(\.txt|\.md)?$|thumbs\.db$|desktop\.ini$", re.I)


def unpack(archive: Path, folder: Path) -> None:
    """`folder` may hold the files of other archives."""
    gate = _Gate(archive, folder)
    with blame(archive), open_bytes(archive) as stream:
        if stream.read(4) == b"PK\x03\x04":
            with zipfile.ZipFile(stream) as zipped:
                zipped.extractall(folder, (e for e in zipped.infolist() if gate.for_zip(zipped, e)))
            return
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tarred:
            tarred.extractall(folder, filter=lambda member, _: gate.for_tar(tarred, member))
        # tarfile takes a cut between two members, or a damaged header, for the end.
        if not stream.read(1 << 20).startswith(bytes(tarfile.BLOCKSIZE)):
            raise EOFError("the archive has no end mark")


class _Gate:
    """Refuses what the libraries would silently rename, overwrite or follow."""

    def __init__(self, archive: Path, folder: Path) -> None:
        self.archive, self.folder = archive, folder
        self.own: set[Path] = set()
        self.room, self.count = shutil.disk_usage(folder).free, 0

    def for_zip(self, zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
        entry.filename = entry.filename.replace("\\", "/")
        plain = not stat.S_ISLNK(entry.external_attr >> 16)
        return not entry.is_dir() and self._admits(
            entry.filename, entry.file_size, plain, lambda: zipped.open(entry)
        )

    def for_tar(self, tarred: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.name = member.name.replace("\\", "/")
        wanted = not member.isdir() and self._admits(
            member.name, member.size, member.isfile(), lambda: tarred.extractfile(member)
        )
        return tarfile.data_filter(member, str(self.folder)) if wanted else None

    def _admits(self, name: str, size: int, plain: bool, content: Callable[[], Any]) -> bool:
        # Windows' rules are the wider ones, since they know drives.
        inside, target = PureWindowsPath(name), self.folder / name
        if inside.anchor or ".." in inside.parts or not plain:
            raise InputError(
                f"{self.archive} holds '{name}', which is a link or lies outside the archive's "
                "folder. Pack it again with plain files only."
            )
        self.room, self.count = self.room - size, self.count + 1
        if self.room < 0 or self.count > MAX_MEMBERS:
            raise InputError(
                f"{self.archive} holds more than {MAX_MEMBERS:,} files or more than fits in "
                f"{self.folder.parent}. Unpack it yourself, or set FEDRT_CACHE to a larger disk."
            )
        if target in self.own or not target.exists():
            self.own.add(target)
            return True
        if _NO_DATA.match(target.name) or _digest(content()) == _digest(target.open("rb")):
            return False
        raise InputError(
            f"{self.archive} holds '{name}', and another archive beside it holds a different file "
            "of that name. Unpack them yourself, and give each file its own name."
        )


def _digest(file: Any) -> bytes:
    with file:
        return hashlib.file_digest(file, "sha256").digest()
