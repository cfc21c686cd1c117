"""Image files, and folders of them with a subfolder for each class."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.catalog import SETS, Known
from fedrt.data.files import blame, children
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_DEPTH = 8


def below(folder: Path, depth: int = MAX_DEPTH) -> list[Path]:
    if not depth:
        raise InputError(f"{folder} lies more than {MAX_DEPTH} folders deep. Check data.path.")
    found = []
    for path in children(folder):
        if path.suffix.lower() in SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found += below(path, depth - 1)
    return found


def read_classes(folders: list[Path], reading: Reading) -> Raw:
    paths = [below(folder) for folder in folders]
    names = np.array([folder.name for folder in folders], TEXT)
    if all(folder.name.isdecimal() and len(folder.name) < 10 for folder in folders):
        names = names.astype(np.int64)
    labels = np.repeat(names, [len(group) for group in paths])
    empty = [f.name for f, group in zip(folders, paths, strict=True) if not group]
    notes = (f"Folders without images are no classes: {', '.join(empty)}.",) if empty else ()
    return Raw(Rows(decode([p for group in paths for p in group], reading), labels), notes=notes)


def decode(
    images: Sequence[Path | bytes],
    reading: Reading,
    side: int | None = None,
    place: object = "",
) -> Array:
    """[images, channels, height, width]: grey if all are, and otherwise RGB."""
    from PIL import Image

    side = reading.size or side
    channels = (SETS.get(reading.name, Known()).shape or (1,))[0]
    result = np.empty((0, channels, 1, 1), np.uint8)
    for index, source in enumerate(images):
        name = source if isinstance(source, Path) else f"{place}, row {index + 1}"
        content = source if isinstance(source, Path) else io.BytesIO(source)
        with blame(name), Image.open(content) as image:
            pixels = _pixels(image, side, name)
        if index == 0:
            result = _allocate(len(images), max(channels, len(pixels)), pixels.shape[1:], name)
        if pixels.shape[1:] != result.shape[2:]:
            raise InputError(
                f"{name} is {pixels.shape[2]}x{pixels.shape[1]}, but the images before it are "
                f"{result.shape[3]}x{result.shape[2]}. Set data.size to resize them all."
            )
        if len(pixels) > result.shape[1]:
            grey, result = result, _allocate(len(images), 3, pixels.shape[1:], name)
            result[:index] = grey[:index]
        result[index] = pixels
    return result


def _pixels(image: Any, side: int | None, name: object) -> Array:
    from PIL import Image

    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels of no fixed range. Save the images as .npz.")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if side:
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _allocate(count: int, channels: int, size: tuple[int, ...], name: object) -> Array:
    needed = count * channels * size[0] * size[1]
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        raise InputError(
            f"{count:,} images like {name} take {needed / 2**30:.0f} GiB, more than half of this "
            "host's memory. Set data.size to shrink them."
        )
    return np.empty((count, channels, *size), np.uint8)
