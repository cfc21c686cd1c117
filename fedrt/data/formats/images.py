"""Image files as a viewer shows them, and folders of them with a subfolder for each class."""

import functools
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedrt.base.errors import InputError
from fedrt.base.limits import memory_bytes
from fedrt.data.catalog import SETS, Known
from fedrt.data.files import blame, children
from fedrt.data.raw import TEXT, Array, Raw, Rows
from fedrt.data.reading import Reading
from fedrt.data.spelling import note, require_one

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_DEPTH = 8
DEEP = 16
# Pillow knows these, but decodes them only through other programs, if at all.
_FOREIGN = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_FAINT = 80
_PHOTOMETRIC = 262
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _suffixes()


def below(folder: Path, depth: int = MAX_DEPTH) -> list[Path]:
    if not depth:
        raise InputError(f"{folder} lies more than {MAX_DEPTH} folders deep. Check data.path.")
    found = []
    for path in children(folder):
        if path.is_dir():
            found += below(path, depth - 1)
        elif is_image(path):
            found.append(path)
    return found


def read_classes(folders: list[Path], reading: Reading) -> Raw:
    groups = {folder: group for folder in folders if (group := below(folder))}
    names = np.array([unicodedata.normalize("NFC", folder.name) for folder in groups], TEXT)
    # Single letters differ by their case, as in a set of characters.
    spelt = [([f.name], f.parent) for f in groups if len(f.name) > 1 or f.name.isdecimal()]
    if not reading.classes:
        require_one("the folder", spelt, "list all classes in data.classes")
    if all(name.removeprefix("-").isdecimal() and len(name) < 10 for name in names.tolist()):
        names = names.astype(np.int64)
    labels = np.repeat(names, [len(group) for group in groups.values()])
    paths = [path for group in groups.values() for path in group]
    raw = read(paths, labels, None, reading)
    inner = {p.parent.name for home, group in groups.items() for p in group if p.parent != home}
    notes = note("Each outer folder is a class, and those inside it are pooled", sorted(inner))
    return raw.noting(*notes) if len(inner) > 1 else raw


def read(
    images: Sequence["Path | bytes | Image"],
    labels: Array,
    owners: Array | None,
    reading: Reading,
    side: int | None = None,
    place: object = "",
) -> Raw:
    """Inputs as [images, channels, height, width]: grey if all are, and otherwise RGB."""
    from PIL import Image

    side = reading.size or side
    channels = (SETS.get(reading.name, Known()).shape or (1,))[0]
    result, bits, films = np.empty((0, channels, 1, 1), np.uint8), 0, []
    for index, source in enumerate(images):
        name = source if isinstance(source, Path) else f"{place}, row {index + 1}"
        with blame(name), _opened(source) as stored:
            films += [name] * getattr(stored, "is_animated", False)
            image, needed = _in_eight_bits(stored, reading.bits or DEEP, name)
            bits = max(bits, needed)
            image = image.resize((side, side), Image.Resampling.BILINEAR) if side else image
            pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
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
    notes = note("Only the first frame is used of", films)
    used = tuple(source for source in images if isinstance(source, Path))
    resized = {"size": side} if side else {}
    return Raw(Rows(result, labels, owners), bits=bits, used=used, transform=resized, notes=notes)


def as_seen(image: "Image") -> "Image":
    """Upright, on its ground, and grey or RGB. Pixels of more than 8 bits stay as they are."""
    from PIL import Image, ImageOps

    image.load()
    # A viewer shows the pixels whatever is wrong with the tags.
    with suppress(Exception):
        image = ImageOps.exif_transpose(image) if image.getexif() else image
    if image.mode.startswith(("I", "F")):
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        ink = image.convert("RGBA")
        image, on_black = (
            Image.alpha_composite(Image.new("RGBA", ink.size, ground), ink).convert(mode)
            for ground in ("white", "black")
        )
        # White ink would all but vanish on the usual white ground.
        if 255 - np.asarray(image).min() < min(_FAINT, np.asarray(on_black).max()):
            image = on_black
    return image.convert(mode)


@contextmanager
def _opened(source: "Path | bytes | Image") -> Iterator["Image"]:
    from PIL import Image

    if isinstance(source, Image.Image):
        yield source
        return
    # Given a path, Pillow maps the file, and then garbles a TIFF that lies on its side.
    content = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
    with content, Image.open(content) as stored:
        yield stored


@functools.cache
def _suffixes() -> set[str]:
    from PIL import Image

    formats = Image.registered_extensions()
    return {end for end, kind in formats.items() if kind in Image.OPEN.keys() - _FOREIGN} | {".mpo"}


def _in_eight_bits(stored: "Image", bits: int, name: object) -> tuple["Image", int]:
    """The image as it is seen, and how many bits it needs if it was stored in 16."""
    from PIL import Image

    is_deep_colour = _DEEP_COLOUR.search(str(getattr(stored, "tile", [])[:1]))
    image = as_seen(stored)
    if image.mode in ("L", "RGB") and not is_deep_colour:
        return image, 0
    # Of colour, Pillow keeps only the upper byte.
    pixels = np.asarray(image, np.uint16) << 8 if is_deep_colour else np.asarray(image)
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() >> DEEP:
        raise InputError(f"{name} has pixels of no fixed range. Save the images as .npz.")
    shallow = np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)
    # Pillow follows a TIFF's "white is zero" in 8 bits, and not in 16.
    shallow = ~shallow if getattr(stored, "tag_v2", {}).get(_PHOTOMETRIC) == 0 else shallow
    return Image.fromarray(shallow), max(int(pixels.max()).bit_length(), 8)


def _allocate(count: int, channels: int, size: tuple[int, ...], name: object) -> Array:
    needed = count * channels * size[0] * size[1]
    if needed > memory_bytes() // 2:
        raise InputError(
            f"{count:,} images like {name} take {needed / 2**30:.1f} GiB, more than half of the "
            "memory that this job may use. Set data.size to shrink them."
        )
    return np.empty((count, channels, *size), np.uint8)
