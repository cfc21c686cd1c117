"""Works out what a file or folder holds, and which readers make a dataset of it."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data.catalog import SETS, Known
from fedrt.data.files import children, unused
from fedrt.data.formats import archives, delimited, groups, images, names, published, readers
from fedrt.data.formats.headers import NO_TABLE
from fedrt.data.formats.names import Split
from fedrt.data.formats.sniff import kind_of
from fedrt.data.merging import with_test
from fedrt.data.raw import Raw
from fedrt.data.reading import Reading
from fedrt.data.spelling import listed, note
from fedrt.data.unlabelled import Unlabelled, first_labelled

MAX_DEPTH = 8
MAX_LISTED = 100

_REFUSALS = {
    "empty": "is empty. Check the file",
    "image": "is an image without a label. Give a folder with a subfolder for each class",
    "text": NO_TABLE,
    "torch": "was written by torch.save. Save the arrays with numpy.savez",
    "sqlite": "is a SQLite database. Use TFF's HDF5 release, or export a table as CSV",
    "pointer": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    "page": "is a web page, not the data. Download the file again",
    "binary": "has control characters, but is no known binary format. Save it as .npz or plain CSV",
}
# Folders that are known by one file's name: the reader, and all that it reads.
_LAYOUTS = {
    "train_X.bin": (published.stl10, ["train_?.bin", "test_?.bin"]),
    "wnids.txt": (published.tiny_imagenet, ["train", "val", "wnids.txt"]),
    "list_attr_celeba.txt": (
        published.celeba,
        ["img_align_celeba", "identity_CelebA.txt", "list_attr_celeba.txt", "list_eval_*"],
    ),
}
# What tells of the data, or is an editor's copy of it.
_ABOUT = re.compile(
    r"readme\.\w+|(readme|licen[cs]es?|citation)([-_][\w-]*|(\b\S*|_\S*)\.(txt|rst|cff|bib))?"
    r"|(config|dataset_infos?)\.json|.*(~|\.(md|py|sh|pdf|html|log|names|r|ipynb|bak|orig))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Found:
    """Data that is located but not read yet, since the cache may have it."""

    paths: list[Path]
    """All that may be read."""
    read: Callable[[], Raw]
    others: list[Path] = field(default_factory=list)

    def tested_on(self, test: "Found") -> "Found":
        def read() -> Raw:
            return with_test(self.read(), test.read())

        return Found(self.paths + test.paths, read, self.others + test.others)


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


def survey(
    entries: list[Path], reading: Reading, split: Split | None = None, depth: int = MAX_DEPTH
) -> Found:
    """Whatever is among or under the entries is either read, or listed in a note."""
    found = _find(entries, reading, split, depth)
    home = entries[0] if len(entries) == 1 and entries[0].is_dir() else entries[0].parent

    def read() -> Raw:
        raw = found.read()
        left = (p for p in unused(entries, raw.used) if not _is_test(p, reading))
        rest = (f"{path.relative_to(home)}{'/' * path.is_dir()}" for path in left)
        return raw.noting(*note("Not used", rest, MAX_LISTED))

    return Found(found.paths, read, unused(entries, found.paths))


def _find(entries: list[Path], reading: Reading, split: Split | None, depth: int) -> Found:
    if not depth:
        raise InputError(f"{entries[0]} lies over {MAX_DEPTH} folders or archives deep. Unpack it.")
    if len(entries) == 1 and entries[0].is_dir():
        return _in_folder(entries[0], reading, split, depth)
    if found := _by_split(entries, reading, depth):
        return found
    folders = [path for path in entries if path.is_dir()]
    if len(folders) > 1 and _shows_images(folders):
        return Found(folders, lambda: images.read_classes(folders, reading))
    kinds = {path: kind_of(path) for path in entries if path.is_file()}
    sorts = set(kinds.values()) & {*readers.KINDS, "archive"}
    if len(folders) == 1 and sorts <= {"archive"}:
        return _find(folders, reading, split, depth)
    if not sorts <= readers.TABLES:
        sorts.discard("workbook")
    if not sorts or not (len(sorts) == 1 or sorts <= readers.TABLES):
        raise _no_data(entries, kinds)
    taken = {path: kind for path, kind in kinds.items() if kind in sorts}
    suffixes = {path.suffix for path in taken}
    if damaged := [p for p in kinds if kinds[p] in _REFUSALS and p.suffix in suffixes]:
        raise InputError(f"{damaged[0]} {_REFUSALS[kinds[damaged[0]]]}, or move it away.")
    if sorts == {"archive"}:
        return Found(list(taken), lambda: _read_archives(list(taken), reading, split, depth))
    return Found(list(taken), lambda: readers.read(taken, reading, split))


def _in_folder(folder: Path, reading: Reading, split: Split | None, depth: int) -> Found:
    if marker := next((name for name in _LAYOUTS if (folder / name).is_file()), None):
        read, patterns = _LAYOUTS[marker]
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        return Found(paths, lambda: read(folder, reading))
    inside = [
        path
        for path in children(folder)
        if not _ABOUT.fullmatch(path.name) or (path.is_dir() and _shows_images([path]))
    ]
    inside = [path for path in inside if not _is_test(path, reading)]
    if not inside:
        raise InputError(f"{folder} holds no data. Check the path.")
    return _find(inside, reading, split, depth - 1)


def _is_test(path: Path, reading: Reading) -> bool:
    """Where data.test_path lies within data.path, it must not train too."""
    return reading.test_path is not None and path.exists() and path.samefile(reading.test_path)


def _no_data(entries: list[Path], kinds: dict[Path, str]) -> InputError:
    if set(kinds.values()) == {"image"} or all(map(images.is_image, entries)):
        return Unlabelled(f"{min(kinds, default=entries[0])} {_REFUSALS['image']}.")
    if len(entries) == 1:
        return InputError(f"{entries[0]} {_REFUSALS[kinds.get(entries[0], 'binary')]}.")
    return InputError(
        f"Cannot tell which data in {entries[0].parent} is meant: {_listed(entries)}. Point "
        "data.path at one file or folder, or name a built-in set with `data=`."
    )


def _by_split(entries: list[Path], reading: Reading, depth: int) -> Found | None:
    """The data, if the entries' names part them into training and test."""
    stems = {path: names.stem(path) for path in entries}
    # Telling the sorts apart lists every folder, even when the data is cached.
    if not any(map(names.mentions_split, stems.values())):
        return None
    sorts = {path: _sort_of(path) for path in entries}
    if reading.names == "clients":
        stems = {path: name for path, name in stems.items() if sorts[path] == names.FOLDER}
    if not (splits := names.divide(stems, sorts)):
        return None
    _require_no_clients_left(splits, stems, reading)
    first = splits["train"][0]
    # Sentiment140's two files are pooled, and loose arrays are named as in an .npz.
    if first.is_file() and kind_of(first) in ("sent140", "npy"):
        return None
    batches = [path.name for path in splits["train"] if path.name.startswith("data_batch_")]
    if batches and (absent := {f"data_batch_{i}" for i in range(1, 6)} - set(batches)):
        raise InputError(f"{first.parent / min(absent)} is missing. Unpack CIFAR-10 again.")
    if len({"emnist_digitsonly" in path.name for path in splits["train"]}) > 1:
        raise InputError(f"{first.parent} holds FEMNIST with and without letters. Move one away.")
    train = _of_split(splits["train"], reading, "train", depth)

    def reader(split: Split) -> Callable[[], Raw]:
        return lambda: _of_split(splits[split], reading, split, depth).read()

    held_out = [split for split in names.HELD_OUT if split in splits]
    candidates = {_listed(splits[split]): reader(split) for split in held_out}
    paths = train.paths + [path for split in held_out for path in splits[split]]
    return Found(paths, lambda: first_labelled(train.read(), candidates, reading))


def _of_split(entries: list[Path], reading: Reading, split: Split, depth: int) -> Found:
    """Several folders of one split are its parts, and not its classes."""
    if len(entries) == 1 or not all(path.is_dir() for path in entries):
        return _find(entries, reading, split, depth)
    parts = [_find([folder], reading, split, depth) for folder in entries]
    paths = [path for part in parts for path in part.paths]
    return Found(paths, lambda: groups.pooled([part.read() for part in parts], entries, reading))


def _sort_of(path: Path) -> str:
    if path.is_dir():
        return names.CLASS if any(map(images.is_image, children(path))) else names.FOLDER
    return "table" if path.suffix.lower() in readers.TABLE_SUFFIXES else path.suffix.lower()


def _require_no_clients_left(
    splits: dict[Split, list[Path]], stems: dict[Path, str], reading: Reading
) -> None:
    train, held_out = splits["train"], [p for own in names.HELD_OUT for p in splits.get(own, [])]
    if names.are_plain(*([stems[path] for path in own] for own in (train, held_out))):
        return

    def columns(path: Path) -> set[str]:
        is_table = path.is_file() and kind_of(path) == "table"
        return delimited.names_in(path, reading) if is_table else set()

    rest = sorted(stems.keys() - {*train, *held_out})
    rest = [path for path in rest if not names.is_whole_of(stems[path], stems[train[0]])]
    if rest and (own := columns(train[0])) and (left := [p for p in rest if columns(p) == own]):
        raise InputError(
            f"In {train[0].parent}, {_listed([train[0], held_out[0]])} look like splits, which "
            f"would leave out {_listed(left)}. If all are clients, set data.names=clients. "
            "Otherwise put the files in folders called train and test."
        )


def _listed(paths: list[Path]) -> str:
    return listed([path.name for path in paths], 8)


def _shows_images(folders: list[Path], depth: int = 3) -> bool:
    for folder in folders[:10]:
        inside = children(folder)
        if any(map(images.is_image, inside)):
            return True
        if depth > 1 and _shows_images([p for p in inside[:3] if p.is_dir()], depth - 1):
            return True
    return False


def _read_archives(paths: list[Path], reading: Reading, split: Split | None, depth: int) -> Raw:
    with tempfile.TemporaryDirectory(prefix="unpacking-", dir=cache_folder("data")) as scratch:
        for path in paths:
            archives.unpack(path, Path(scratch))
        try:
            raw = survey([Path(scratch)], reading, split, depth - 1).read()
        except InputError as error:
            raise type(error)(str(error).replace(scratch, str(paths[0]))) from error
    return replace(raw, used=tuple(paths))
