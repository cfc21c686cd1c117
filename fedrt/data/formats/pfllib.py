"""PFLlib's files: one for each client and split, holding a pickled dict of `x` and `y`."""

import zipfile
from pathlib import Path

import numpy as np

from fedrt.data.formats import pickles, plays
from fedrt.data.raw import Raw, Rows, owned_by
from fedrt.data.reading import Reading


def read(path: Path, reading: Reading) -> Raw:
    with zipfile.ZipFile(path) as archive, archive.open("data.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        data = pickles.load(file, path).item()
    inputs, labels = data["x"], np.asarray(data["y"])
    owners = owned_by(path.stem, len(labels))
    if len(inputs) and np.ndim(inputs[0][0]) == 1 and np.ndim(inputs[0][-1]) == 0:
        inputs = [ids for ids, _length in inputs]
    inputs = np.asarray(inputs)
    if inputs.dtype.kind != "i":
        return Raw(Rows(inputs, labels, owners), ready=True)
    if reading.name == "shakespeare":
        inputs, labels = (np.where(ids < 0, plays.UNKNOWN, ids) for ids in (inputs, labels))
        return plays.as_raw(Rows(inputs, labels, owners))
    return Raw(Rows(inputs, labels, owners), vocabulary=int(inputs.max(initial=0)) + 1)
