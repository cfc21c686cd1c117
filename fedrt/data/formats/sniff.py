"""Tells a file's format from its first bytes."""

import re
import zipfile
from pathlib import Path

from fedrt.base.text import encoding_of
from fedrt.data.files import blame, open_bytes
from fedrt.data.formats import plays, sent140
from fedrt.data.formats.records import SEPARATORS

_HEAD_BYTES = 1 << 16
_MAGIC = {
    "hdf5": rb"\x89HDF\r\n",
    "parquet": rb"PAR1",
    "matlab": rb"MATLAB 5",
    "npy": rb"\x93NUMPY",
    "idx": rb"\x00\x00\x08[\x01-\x04]",
    "pickle": rb"\x80[\x02-\x05]",
    "archive": rb"(?s).{257}ustar",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "sqlite": rb"SQLite format 3",
    "pointer": rb"version https://git-lfs",
    "page": rb"(?i)\s*<(!doctype|html)",
}
_TEXT = {
    "json": r'\{|\[\s*[\[{"]|//|/\*',
    "libsvm": r"[-+]?\d+ +\d+:[-+.\d]",
    "sent140": sent140.FIRST_ROW.pattern,
}


def kind_of(path: Path) -> str:
    with blame(path):
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"PK\x03\x04"):
            return _kind_of_zip(path)
    if kind := next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None):
        # Word and Outlook use the container of Excel's older files too.
        return "binary" if kind == "workbook" and path.suffix.lower() != ".xls" else kind
    while len(head) > _HEAD_BYTES - 256 and head[-1] > 127:
        head = head[:-4]  # A character that is cut in two would rule out its own encoding.
    text = head.decode(encoding_of(head)).strip()
    if not text:
        return "empty"
    if kind := next((kind for kind, start in _TEXT.items() if re.match(start, text)), None):
        return kind
    if re.search(r"[\x00-\x08]", text):
        return "binary"
    lines = text.splitlines()
    # The last line may be cut off, and a title may sit above a table.
    late = [line for line in lines[:-1] if line.strip()][-8:]
    is_regular = any(
        len({line.count(s) or -i for i, line in enumerate(late)}) == 1 for s in SEPARATORS
    )
    roles = {role for role, _ in plays.spoken(lines)}
    if len(roles) > 1 and not is_regular:
        return "play"
    return "table" if any(mark in text for mark in SEPARATORS) else "text"


def _kind_of_zip(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if names == ["data.npy"]:
            with archive.open(names[0]) as file:
                if b"'|O'" in file.read(128):
                    return "pfllib"
    if all(name.endswith(".npy") and "/" not in name for name in names):
        return "npz"
    if any(name.endswith("/data.pkl") for name in names):
        return "torch"
    if any(name.startswith("xl/") for name in names) or {"mimetype", "content.xml"} <= set(names):
        return "workbook"
    return "binary" if "[Content_Types].xml" in names else "archive"
