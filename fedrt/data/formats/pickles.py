"""Loads the pickles inside CIFAR and PFLlib files, admitting nothing but arrays and plain data."""

import pickle
from typing import IO, Any

from fedrt.base.errors import InputError

_ADMITTED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def load(file: IO[bytes], place: object) -> Any:
    class ArraysOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
                return lambda text, _: str.encode(text, "latin1")
            module = module.replace("numpy.core", "numpy._core")
            if (module, name) not in _ADMITTED:
                raise InputError(
                    f"{place} holds a pickled {module}.{name}, and loading that could run code. "
                    "Only arrays are admitted: save the data with numpy.savez."
                )
            return super().find_class(module, name)

    return ArraysOnly(file, encoding="latin1").load()
