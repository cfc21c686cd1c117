"""Works out what a file or folder holds, and which readers make a dataset of it."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data.catalog import SETS, Known
from fedrt.data.files import blame, children
from fedrt.data.formats import (
    archives,
    delimited,
    images,
    leaf,
    npz,
    parquet,
    pfllib,
    plays,
    published,
    sent140,
    tff,
)
from fedrt.data.formats.sniff import kind_of
from fedrt.data.raw import Raw, merge, owned_by, with_test
from fedrt.data.reading import Reading

MAX_DEPTH = 8

Reader = Callable[[list[Path], Reading], Raw]


@dataclass(frozen=True)
class Found:
    """Data that is located but not read yet, since the cache may have it."""

    paths: list[Path]
    read: Callable[[], Raw]

    def tested_on(self, test: "Found") -> "Found":
        return Found(self.paths + test.paths, lambda: with_test(self.read(), test.read()))

    def noting(self, note: str) -> "Found":
        def read() -> Raw:
            raw = self.read()
            return replace(raw, notes=(*raw.notes, note))

        return Found(self.paths, read)


def _each(read: Callable[[Path, Reading], Raw], as_clients: bool = False) -> Reader:
    """Reads files one by one and merges them. `as_clients` makes each of several a client."""

    def read_all(paths: list[Path], reading: Reading) -> Raw:
        parts = []
        for path in paths:
            with blame(path):
                raw = read(path, reading)
            if as_clients and len(paths) > 1 and raw.train.owners is None:
                name = _SPLIT.sub("", path.name.partition(".")[0]).strip("-_ ")
                train, test = (
                    None if rows is None else replace(rows, owners=owned_by(name, len(rows)))
                    for rows in (raw.train, raw.test)
                )
                assert train is not None
                raw = replace(
                    raw, train=train, test=test, notes=(*raw.notes, "A file is a client.")
                )
            parts.append(raw)
        return merge(parts, paths)

    return read_all


_READERS: dict[str, Reader] = {
    "npz": _each(npz.read, as_clients=True),
    "npy": npz.read_loose,
    "table": _each(delimited.read, as_clients=True),
    "parquet": _each(parquet.read),
    "json": _each(leaf.read),
    "hdf5": _each(tff.read),
    "pfllib": _each(pfllib.read),
    "play": plays.read,
    "sent140": _each(sent140.read),
    "idx": published.idx,
    "pickle": _each(published.cifar),
    "matlab": _each(published.svhn),
    "libsvm": _each(published.usps),
}
_REFUSALS = {
    "empty": "is empty. Check the file",
    "image": "is an image without a label. Give a folder with a subfolder for each class",
    "workbook": "is a workbook. Save its sheet as CSV",
    "torch": "was written by torch.save. Save the arrays with numpy.savez",
    "sqlite": "is a SQLite database. Use TFF's HDF5 release, or export a table as CSV",
    "pointer": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    "page": "is a web page, not the data. Download the file again",
    "binary": "has control characters, but is no known binary format. Save it as .npz or plain CSV",
}
# Folders that are known by one file's name: the reader, and all that it reads.
_LAYOUTS = {
    "train_X.bin": (published.stl10, "t*.bin"),
    "wnids.txt": (published.tiny_imagenet, "[tvw]*"),
    "list_attr_celeba.txt": (published.celeba, "[il]*"),
}
_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?|^data_batch)|(?P<test>test(?:ing)?|^t10k|(?<=^usps\.)t)"
    r"|(?<![a-z])(?P<validation>val(?:id(?:ation)?)?|dev))(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|citation|config\.json|dataset_infos?\.json).*|.*\.(md|py|sh|pdf|html|log)",
    re.IGNORECASE,
)


def locate(path: Path, name: str, known: Known) -> list[Path]:
    """A built-in set's own files, in a folder that may hold other sets too."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    if path.is_dir() and known != Known():
        for place in (*known.places, name):
            if (path / place).is_dir():
                return [path / place]
        files = [path / remote.name for remote in known.remotes]
        if files and all(file.is_file() for file in files):
            return files
        for other, theirs in SETS.items():
            if any((path / place).is_dir() for place in theirs.places):
                raise InputError(f"{path} holds {other}, but not {name}. Check data.path.")
    return [path]


def survey(entries: list[Path], reading: Reading, depth: int = MAX_DEPTH) -> Found:
    home = entries[0].parent
    if not depth:
        raise InputError(f"{entries[0]} lies over {MAX_DEPTH} folders or archives deep. Unpack it.")
    if len(entries) == 1 and entries[0].is_dir():
        inside = [path for path in children(entries[0]) if not _ABOUT.fullmatch(path.name)]
        if not inside:
            raise InputError(f"{entries[0]} holds no data. Check the path.")
        for marker, (read, pattern) in _LAYOUTS.items():
            if (entries[0] / marker).is_file():
                return Found(sorted(entries[0].glob(pattern)), partial(read, entries[0], reading))
        return survey(inside, reading, depth - 1)
    if found := _by_split(entries, reading, depth):
        return found
    folders = [path for path in entries if path.is_dir()]
    if len(folders) > 1 and _shows_images(folders):
        return Found(folders, lambda: images.read_classes(folders, reading))
    kinds = {path: kind_of(path) for path in entries if path.is_file()}
    readable = {kind for kind in kinds.values() if kind in _READERS or kind == "archive"}
    if len(folders) == 1 and readable <= {"archive"}:
        return survey(folders, reading, depth)
    if len(readable) != 1 or (folders and len(kinds) == 0):
        if len(entries) == 1 or set(kinds.values()) == {"image"}:
            path = next(iter(kinds), entries[0])
            raise InputError(f"{path} {_REFUSALS[kinds.get(path, 'binary')]}.")
        listed = ", ".join(path.name for path in entries[:8])
        raise InputError(
            f"Cannot tell which data in {home} is meant: {listed}. Point data.path at one file "
            "or folder, or name a built-in set with `data=`."
        )
    (kind,) = readable
    paths = [path for path in kinds if kinds[path] == kind]
    if kind == "archive":
        found = Found(paths, lambda: _read_archives(paths, reading, depth))
    else:
        found = Found(paths, lambda: _READERS[kind](paths, reading))
    if damaged := [p for p in kinds if p not in paths and p.suffix == paths[0].suffix]:
        raise InputError(f"{damaged[0]} {_REFUSALS[kinds[damaged[0]]]}, or move it away.")
    skipped = ", ".join(path.name for path in entries if path not in paths)
    return found.noting(f"Not used: {skipped}.") if skipped else found


def _by_split(entries: list[Path], reading: Reading, depth: int) -> Found | None:
    """The data, if the entries' names part them into training and test."""
    splits: dict[str | None, list[Path]] = {}
    for path in entries:
        named = {match.lastgroup for match in _SPLIT.finditer(path.name)}
        split = "train" if path.name in ("usps", "usps.bz2") else None
        splits.setdefault(named.pop() if len(named) == 1 else split, []).append(path)
    test = splits.get("test") or splits.get("validation")
    if "train" not in splits or not test:
        return None
    first = splits["train"][0]
    # Sentiment140's two files are pooled, and loose arrays are named as in an .npz.
    if first.is_file() and kind_of(first) in ("sent140", "npy"):
        return None
    batches = [path.name for path in splits["train"] if path.name.startswith("data_batch_")]
    if batches and (absent := {f"data_batch_{i}" for i in range(1, 6)} - set(batches)):
        raise InputError(f"{first.parent / min(absent)} is missing. Unpack CIFAR-10 again.")
    found = survey(splits["train"], reading, depth).tested_on(survey(test, reading, depth))
    if "validation" not in splits:
        return found
    fate = "is not used" if "test" in splits else "is the test set"
    return found.noting(f"{splits['validation'][0].name} {fate}.")


def _shows_images(folders: list[Path], depth: int = 3) -> bool:
    for folder in folders[:10]:
        inside = children(folder)
        if any(path.suffix.lower() in images.SUFFIXES for path in inside):
            return True
        if depth > 1 and _shows_images([p for p in inside[:3] if p.is_dir()], depth - 1):
            return True
    return False


def _read_archives(paths: list[Path], reading: Reading, depth: int) -> Raw:
    with tempfile.TemporaryDirectory(prefix="unpacking-", dir=cache_folder("data")) as scratch:
        for path in paths:
            archives.unpack(path, Path(scratch))
        try:
            return survey([Path(scratch)], reading, depth - 1).read()
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(paths[0]))) from error
