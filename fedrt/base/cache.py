"""Where a host keeps what it downloads, decodes or compiles once."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedrt"
    return Path(os.environ.get("FEDRT_CACHE") or default) / kind
