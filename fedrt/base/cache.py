"""Where a host keeps what it downloads, decodes or compiles once."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path
from typing import Literal, get_args

Kind = Literal["data", "downloads", "kernels"]


def cache_folder(kind: Kind) -> Path:
    """A folder that only this user can enter, or an OSError. The one above it may be shared."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedrt"
    root = Path(os.environ.get("FEDRT_CACHE") or default)
    root.mkdir(0o700, parents=True, exist_ok=True)
    # The plain name is the first user's. No other may read there, or load kernels from there.
    for folder in (root / kind, root / f"{kind}-{os.geteuid()}"):
        folder.mkdir(0o700, exist_ok=True)
        if _is_own(folder):
            for own in filter(_is_own, {folder, *(root / name for name in get_args(Kind))}):
                if own.stat().st_mode & 0o777 != 0o700:
                    own.chmod(0o700)
            return folder
    raise PermissionError(errno.EACCES, "Another user owns it", str(folder))


def _is_own(folder: Path) -> bool:
    """A disk may show our files under another id than ours, so a new file tells which."""
    if not folder.is_dir() or (owner := folder.stat().st_uid) != folder.lstat().st_uid:
        return False
    if owner == os.geteuid():
        return True
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_uid == owner
    return False
