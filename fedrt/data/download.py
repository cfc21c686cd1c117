"""Fetches a built-in set's published files, once for each host."""

from pathlib import Path

from fedrt.base import locks
from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data.catalog import Remote

TIMEOUT_SECONDS = 20


def fetch(name: str, remotes: tuple[Remote, ...]) -> list[Path]:
    """The files, whether downloaded now, before, or by hand. `verify` vouches for the last."""
    try:
        folder = cache_folder("downloads") / name
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot keep {name} in the cache: {error}. Set FEDRT_CACHE to a folder of your own."
        ) from error

    def missing() -> list[Remote]:
        return [remote for remote in remotes if not (folder / remote.name).exists()]

    if missing():
        lock = folder.with_suffix(".lock")
        with locks.hold(lock, f"downloading {name}", locks.PATIENT_SECONDS, repeatable=True):
            try:
                for remote in missing():
                    _download(remote, folder)
            except OSError as error:
                wanted = "".join(f"\n  {remote.url}" for remote in missing())
                raise InputError(
                    f"Cannot download {name}: {error}. Point data.path at a copy that you have, "
                    f"or put these files in {folder}:{wanted}"
                ) from error
    return [folder / remote.name for remote in remotes]


def verify(remotes: tuple[Remote, ...], paths: list[Path]) -> None:
    import pooch

    for remote, path in zip(remotes, paths, strict=True):
        if pooch.file_hash(str(path), _algorithm(remote)) != remote.checksum:
            raise InputError(
                f"{path} does not have the checksum of {remote.url}. Delete it to download it "
                "again, or name it in data.path to use it as it is."
            )


def _algorithm(remote: Remote) -> str:
    return "md5" if len(remote.checksum) == 32 else "sha256"


def _download(remote: Remote, folder: Path) -> None:
    import pooch

    # The checksum is that of the published bytes, so none may be unpacked on the way.
    client = pooch.HTTPDownloader(
        progressbar=True,
        chunk_size=1 << 20,
        timeout=TIMEOUT_SECONDS,
        headers={"Accept-Encoding": "identity"},
        hooks={"response": lambda response, **_: response.raw.headers.discard("Content-Encoding")},
    )
    checksum = f"{_algorithm(remote)}:{remote.checksum}"
    try:
        pooch.retrieve(remote.url, checksum, remote.name, folder, downloader=client)
    except ValueError as error:
        raise OSError(f"{remote.name} arrived cut short or altered, by its checksum") from error
