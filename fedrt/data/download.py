"""Fetches a built-in set's published files, once for each host."""

import hashlib
from pathlib import Path

from filelock import FileLock

from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data.catalog import Remote

TIMEOUT_SECONDS = 20


def fetch(name: str, remotes: tuple[Remote, ...]) -> list[Path]:
    """The files, whether downloaded now, before, or by hand. `verify` vouches for the last."""
    folder = cache_folder("downloads") / name
    paths = [folder / remote.name for remote in remotes]
    if all(path.exists() for path in paths):
        return paths
    import http.client

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            for remote, path in zip(remotes, paths, strict=True):
                if not path.exists():
                    _download(remote, path)
    except (OSError, http.client.HTTPException) as error:
        wanted = "".join(f"\n  {r.url}" for r in remotes if not (folder / r.name).exists())
        raise InputError(
            f"Cannot download {name}: {error}. Point data.path at a copy that you have, "
            f"or put these files in {folder}:{wanted}"
        ) from error
    return paths


def verify(remotes: tuple[Remote, ...], paths: list[Path]) -> None:
    for remote, path in zip(remotes, paths, strict=True):
        if not _matches(remote, path):
            raise InputError(
                f"{path} does not have the checksum of {remote.url}. Delete it to download it "
                "again, or name it in data.path to use it as it is."
            )


def _matches(remote: Remote, path: Path) -> bool:
    kind = "md5" if len(remote.checksum) == 32 else "sha256"
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(kind, usedforsecurity=False))
    return digest.hexdigest() == remote.checksum


def _download(remote: Remote, path: Path) -> None:
    from urllib.request import urlopen

    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    partial = path.with_name(f".{path.name}.part")
    console = Console(stderr=True)
    try:
        with urlopen(remote.url, timeout=TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            console.print(f"Downloading {remote.url}", markup=False, soft_wrap=True)
            with Progress(
                *Progress.get_default_columns(), DownloadColumn(), console=console
            ) as bar:
                task = bar.add_task(remote.name, total=response.length)
                while chunk := response.read(1 << 20):
                    bar.advance(task, file.write(chunk))
        if not _matches(remote, partial):
            raise OSError(f"{remote.name} arrived cut short or altered, by its checksum")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
