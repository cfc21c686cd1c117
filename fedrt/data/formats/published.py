"""The layouts in which the built-in image sets are published."""

import io
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrt.base.errors import InputError, unknown
from fedrt.data.files import blame, open_bytes, open_text, read_bytes
from fedrt.data.formats import images, pickles
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading
from fedrt.data.spelling import note

CELEBA_SIDE = 32


def idx(paths: list[Path], reading: Reading) -> Raw:
    # torchvision keeps each file both gzipped and plain.
    twins = [path for path in paths if path.with_suffix("") in set(paths) - {path}]
    arrays = [_idx(path) for path in paths if path not in twins]
    if sorted(array.ndim > 1 for array in arrays) != [False, True]:
        raise InputError(
            f"IDX data is one file of images and one of labels, not {', '.join(map(str, paths))}. "
            "Point data.path at the folder with all four files, named train-* and t10k-*."
        )
    labels, pixels = sorted(arrays, key=lambda array: array.ndim)
    notes = note("Not used, beside their unpacked copies", (path.name for path in twins))
    return Raw(Rows(pixels, labels), notes=notes)


def _idx(path: Path) -> Array:
    content = read_bytes(path)
    with blame(path):
        shape = np.frombuffer(content, ">u4", content[3], offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise EOFError(f"{len(values):,} bytes follow a header that promises {shape}")
    return values.reshape(shape)


def cifar(path: Path, reading: Reading) -> Raw:
    with open_bytes(path) as file:
        batch = pickles.load(file, path)
    if isinstance(batch, dict):
        batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
    if not isinstance(batch, dict) or "data" not in batch:
        raise InputError(f"{path} is a pickle, but no CIFAR batch. Save the data as .npz.")
    key = reading.sole_label or ("fine_labels" if "fine_labels" in batch else "labels")
    if key not in batch:
        raise unknown(f"label in {path}", key, (name for name in batch if "labels" in name))
    rows = Rows(batch["data"].reshape(-1, 3, 32, 32), np.asarray(batch[key]))
    others = (name for name in batch if name not in ("data", key, "batch_label", "filenames"))
    return Raw(rows, named=True, notes=note("Keys not used", others))


def svhn(path: Path, reading: Reading) -> Raw:
    from scipy.io import loadmat

    content = loadmat(io.BytesIO(read_bytes(path)))
    if "X" not in content or "y" not in content or content["X"].ndim != 4:
        raise InputError(f"{path} is a MATLAB file without SVHN's X and y. Save the data as .npz.")
    labels = content["y"].reshape(-1).astype(np.int64)
    if labels.max() <= 10:
        labels %= 10  # SVHN calls the digit 0 class 10.
    others = (name for name in content if name not in ("X", "y") and not name.startswith("__"))
    notes = note("Variables not used", others)
    return Raw(Rows(content["X"].transpose(3, 2, 0, 1), labels), notes=notes)


def usps(path: Path, reading: Reading) -> Raw:
    rows = _lines(path)
    labels, pixels = np.empty(len(rows), np.int64), np.zeros((len(rows), 256), np.float32)
    for index, (number, (label, *pairs)) in enumerate(rows):
        if len(pairs) != 256:
            raise InputError(
                f"{path}, line {number}, has {len(pairs)} values, not the 256 of USPS. The file "
                "may be cut short. Other LIBSVM data must be saved as a table or as .npz."
            )
        with blame(f"{path}, line {number}"):
            labels[index] = int(label) - 1
            pixels[index] = [float(pair.partition(":")[2]) for pair in pairs]
            if not (np.abs(pixels[index]) <= 1).all():
                raise ValueError("a pixel lies outside -1 to 1")
    return Raw(Rows(((pixels + 1) / 2 * 255).astype(np.uint8).reshape(-1, 1, 16, 16), labels))


def stl10(folder: Path, reading: Reading) -> Raw:
    def rows(split: str) -> Rows:
        path = folder / f"{split}_X.bin"
        labels = np.frombuffer(read_bytes(folder / f"{split}_y.bin"), np.uint8)
        with blame(path):
            pixels = np.frombuffer(read_bytes(path), np.uint8).reshape(-1, 3, 96, 96)
        return Rows(pixels.swapaxes(2, 3), labels.astype(np.int64) - 1)

    used = tuple(folder / f"{split}_{part}.bin" for split in ("train", "test") for part in "Xy")
    return Raw(rows("train"), rows("test"), used=used)


def tiny_imagenet(folder: Path, reading: Reading) -> Raw:
    wnids = sorted(cells[0] for _, cells in _lines(folder / "wnids.txt"))
    classes = {wnid: index for index, wnid in enumerate(wnids)}
    train = [(path, wnid) for wnid in wnids for path in images.below(folder / "train" / wnid)]
    # Found by name, because many people sort the validation images into folders.
    found = {path.name: path for path in images.below(folder / "val")}
    annotations = folder / "val" / "val_annotations.txt"

    def rows(pairs: list[tuple[Path, str]]) -> Rows:
        labels = np.array([classes[wnid] for _, wnid in pairs])
        return images.read([path for path, _ in pairs], labels, None, reading).train

    with blame(annotations):
        validation = [(found[cells[0]], cells[1]) for _, cells in _lines(annotations)]
        test = rows(validation)
    used = folder / "wnids.txt", annotations, *(path for path, _ in train + validation)
    raw = Raw(rows(train), test, used=used, transform={"wnids": wnids})
    return raw.noting("val is the test set.")


def celeba(folder: Path, reading: Reading) -> Raw:
    listing, faces = folder / "list_attr_celeba.txt", folder / "img_align_celeba"
    if not faces.is_dir():
        raise InputError(f"{faces} is missing. Unpack img_align_celeba.zip in {folder}.")
    with blame(listing):
        (_, (count,)), (_, names), *lines = _lines(listing)
        if int(count) != len(lines):
            raise EOFError(f"it lists {len(lines):,} images of {int(count):,}")
        wanted = reading.sole_label or "Male"
        lowered = [name.lower() for name in names]
        if wanted.lower() not in lowered:
            raise unknown("CelebA attribute", wanted, names)
        column = lowered.index(wanted.lower()) + 1
        labels = {cells[0]: int(cells[column]) > 0 for _, cells in lines}
    lists = [folder / "list_eval_partition.txt", folder / "identity_CelebA.txt"]
    parts, people = (_second_column(path, list(labels)) for path in lists)

    def rows(part: str) -> Rows:
        files = [file for file in labels if parts[file] == part]
        return images.read(
            [faces / file for file in files],
            np.array([labels[file] for file in files]),
            np.array([people[file] for file in files], TEXT),
            reading,
            side=CELEBA_SIDE,
        ).train

    spare = (file for file in labels if parts[file] not in ("0", "2"))
    notes = (
        f"The label is CelebA's attribute {names[column - 1]}.",
        *note("Its validation part is not used", spare),
    )
    used = listing, *lists, *(faces / file for file in labels)
    raw = Raw(rows("0"), rows("2"), classes=2, named=True, used=used, notes=notes)
    return replace(raw, transform={"size": reading.size or CELEBA_SIDE})


def _second_column(path: Path, keys: list[str]) -> dict[str, str]:
    with blame(path):
        values = {cells[0]: cells[1] for _, cells in _lines(path)}
        return {key: values[key] for key in keys}


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Put it there, from the set's own download.")
    with blame(path), open_text(path) as file:
        return [(number, cells) for number, line in enumerate(file, 1) if (cells := line.split())]
