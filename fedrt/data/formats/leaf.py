"""LEAF's JSON: `user_data` maps each client to its `x` and `y`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.arrays import require_finite
from fedrt.data.files import open_text
from fedrt.data.formats import images, plays
from fedrt.data.merging import merge
from fedrt.data.raw import TEXT, Array, Raw, Rows, owned_by
from fedrt.data.reading import Reading
from fedrt.data.spelling import natural_order, note

_TWEET_TEXT = 4
_NEUTRAL = (
    "LEAF's JSON labels Sentiment140's few neutral tweets as negative. "
    "From the set's own CSV files they are left out."
)


def read(path: Path, reading: Reading) -> Raw:
    content = _parse(path)
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict) or not users:
        raise InputError(
            f'{path} lacks LEAF\'s "user_data": {{client: {{"x": [...], "y": [...]}}}}.'
            " Save other data as a table or as .npz."
        )
    listed = content.get("users")
    if isinstance(listed, list) and len(set(map(str, listed))) > len(users):
        absent = next(user for user in listed if str(user) not in users)
        raise InputError(f"{path} lists user '{absent}' but has no data for it. Add or drop it.")
    names = sorted(users, key=natural_order)
    places = [f"{path}, user '{name}'" for name in names]
    keys = {key for own in (content, *users.values()) if isinstance(own, dict) for key in own}
    keys -= {"users", "num_samples", "user_data", "x", "y"}
    parts = [_user(users.pop(n), n, p, path, reading) for n, p in zip(names, places, strict=True)]
    empty = (name for name, part in zip(names, parts, strict=True) if not len(part.train))
    notes = note(f"Users without examples in {path.name}", empty)
    return merge(parts, places).noting(*notes, *note("Keys not used", sorted(keys)))


def _parse(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path} has the key '{key}' twice in one object. Keep one.")
        return found

    with open_text(path) as file:
        try:
            return json.load(file, object_pairs_hook=unique)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}, is no valid JSON "
                f"({error.msg}). Mend it there, or fetch the file again if it is cut short."
            ) from error


def _user(data: Any, name: str, place: str, path: Path, reading: Reading) -> Raw:
    x, y = (data.get(key) if isinstance(data, dict) else None for key in "xy")
    if not isinstance(x, list) or not isinstance(y, list) or len(x) != len(y):
        raise InputError(f'{place}, needs lists "x" and "y" of one length. Mend or drop the user.')
    owners = owned_by(name, len(y))
    if x and plays.are_windows(x, y):
        return plays.from_windows(x, y, owners)
    notes: tuple[str, ...] = ()
    if x and all(_is_tweet(example) for example in x):
        x, notes = [example[_TWEET_TEXT] for example in x], (_NEUTRAL,)
    if not x or not all(isinstance(example, str) for example in x):
        inputs = _numbers(x, "x", place)
    elif images.is_image(Path(x[0])):
        folder = _image_folder(path, x[0])
        files = [folder / Path(file).name for file in x]
        return images.read(files, _labels(y, place), owners, reading, side=84)
    else:
        inputs = np.array(x, TEXT)
    return Raw(Rows(inputs, _labels(y, place), owners), notes=notes)


def _labels(y: list[Any], place: str) -> Array:
    if all(isinstance(label, int) for label in y):
        return np.array(y, np.int64)
    if all(isinstance(label, str) and not _is_number(label) for label in y):
        return np.array(y, TEXT)
    return _numbers(y, "y", place, np.float64)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _is_tweet(example: Any) -> bool:
    """Sent140's examples are [id, date, query, user, text] and perhaps the file they came from."""
    has_fields = isinstance(example, list) and len(example) in (5, 6)
    return has_fields and all(isinstance(example[i], str) for i in (1, 4)) and ":" in example[1]


def _numbers(values: list[Any], key: str, place: str, dtype: type = np.float32) -> Array:
    try:
        array: Array = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{place}, has {key}[{_first_odd(values)}] that is not numbers in the shape of the "
            "first example. Mend or drop that example."
        ) from error
    require_finite(array, f'The "{key}" values of {place}')
    return array.astype(dtype)


def _first_odd(values: list[Any]) -> int:
    for index, value in enumerate(values):
        try:
            np.array([values[0], value], np.float64)
        except (TypeError, ValueError):
            return index
    return 0


def _image_folder(path: Path, example: str) -> Path:
    # LEAF keeps the split in data/train and the images in data/raw.
    for above in path.parents[:2]:
        for folder in (above / "raw" / "img_align_celeba", above / "img_align_celeba", above):
            if (folder / Path(example).name).is_file():
                return folder
    raise InputError(
        f"{path} names the image {example}. "
        f"Put the images in {path.parent.parent / 'raw' / 'img_align_celeba'}."
    )
