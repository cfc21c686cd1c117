"""TensorFlow Federated's HDF5: `examples/<client>/<feature>`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.data.formats import npz, plays
from fedrt.data.merging import merge
from fedrt.data.raw import Raw, Rows, owned_by
from fedrt.data.reading import Reading
from fedrt.data.spelling import natural_order, note


def read(path: Path, reading: Reading) -> Raw:
    try:
        import h5py
    except ImportError as error:
        raise InputError(f"{path} is HDF5. To read it, run: pip install 'fedrt[hdf5]'") from error
    with h5py.File(path, "r") as file:
        if "examples" not in file:
            return npz.from_mapping(file, reading, str(path))
        clients = file["examples"]
        names = sorted(clients, key=natural_order)
        if not names:
            raise InputError(f"{path} has no clients under 'examples'. Check the file.")
        notes = note("Not used", (key for key in file if key != "examples"))
        features = list(clients[names[0]])
        if "snippets" in features:
            speeches = {n: list(clients[n]["snippets"].asstr("utf-8")[()]) for n in names}
            raw = plays.from_speeches(speeches, path.name)
            notes += note("Features not used", (f for f in features if f != "snippets"))
            return raw.noting(*notes)
        places = [f"{path}, client '{name}'" for name in names]
        parts = [_client(clients[n], n, p, reading) for n, p in zip(names, places, strict=True)]
    empty = (name for name, part in zip(names, parts, strict=True) if not len(part.train))
    notes += note(f"Clients without examples in {path.name}", empty)
    # Only CIFAR-100 has this feature, and only its name marks FEMNIST's release of ten classes.
    unpaired = "coarse_label" in features
    is_digits = "emnist_digitsonly" in path.name and reading.name == "femnist"
    classes = 10 if is_digits and not reading.classes else None
    raw = replace(merge(parts, places), classes=classes, named=True, unpaired=unpaired)
    return raw.noting(*notes)


def _client(features: Any, name: str, place: str, reading: Reading) -> Raw:
    inputs = next((key for key in ("pixels", "image", "x") if key in features), None)
    label = reading.sole_label or ("label" if "label" in features else "y")
    if inputs is None or label not in features:
        raise InputError(
            f"{place}, has {', '.join(features)}, but needs 'pixels', 'image' or 'x', and a "
            "label. Name the label in data.label."
        )
    x, y = features[inputs][()], features[label][()]
    if len(x) != len(y):
        raise InputError(f"{place}, has {len(x)} inputs but {len(y)} labels. Mend the file.")
    is_grey = inputs == "pixels" and x.ndim == 3
    notes = note("Features not used", (f for f in features if f not in (inputs, label)))
    return Raw(Rows(x[:, None] if is_grey else x, y, owned_by(name, len(y))), notes=notes)
