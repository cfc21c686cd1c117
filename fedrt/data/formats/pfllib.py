"""PFLlib's files: one for each client and split, holding a pickled dict of `x` and `y`."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrt.data.formats import pickles, plays
from fedrt.data.raw import Array, Raw, Rows, owned_by
from fedrt.data.reading import Reading
from fedrt.data.spelling import note


def read(path: Path, reading: Reading) -> Raw:
    with zipfile.ZipFile(path) as archive, archive.open("data.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        data = pickles.load(file, path).item()
    inputs, labels = data["x"], np.asarray(data["y"])
    notes = note("Keys not used", (key for key in data if key not in ("x", "y")))
    if not len(labels):
        notes += (f"{path.parent.name}/{path.name} has no examples.",)
    if len(inputs) and np.ndim(inputs[0][0]) == 1 and np.ndim(inputs[0][-1]) == 0:
        inputs = [ids for ids, _length in inputs]
        notes += ("The texts' lengths are not used.",)
    owners = owned_by(path.name.removesuffix(".npz"), len(labels))
    return replace(_typed(np.asarray(inputs), labels, owners, reading), notes=notes)


def _typed(inputs: Array, labels: Array, owners: Array, reading: Reading) -> Raw:
    if inputs.dtype.kind != "i":
        return Raw(Rows(inputs, labels, owners), ready=True)
    if reading.name == "shakespeare":
        inputs, labels = (np.where(ids < 0, plays.UNKNOWN, ids) for ids in (inputs, labels))
        return plays.as_raw(Rows(inputs, labels, owners))
    return Raw(Rows(inputs, labels, owners), vocabulary=int(inputs.max(initial=0)) + 1)
