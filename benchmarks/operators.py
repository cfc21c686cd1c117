"""Counts what the host asks of a GPU in each round, on the tests' pretend one. It times nothing.

    python -m benchmarks.operators gfl1 data.path=cifar10.npz rounds=3

Operators are calls of torch's dispatcher, and a real GPU may launch several kernels for one.
"""

import sys
import tempfile

import fedrt
from fedrt.launcher.settings import parse_words
from tests import pretend

if __name__ == "__main__":
    source, settings = parse_words(sys.argv[1:])
    with pretend.gpus(1) as gpu, tempfile.TemporaryDirectory() as out:

        def count(record):
            replayed, launched = gpu.replayed.total(), gpu.launched.total()
            each = f", {(replayed + launched) / gpu.replays:.1f} a step" if gpu.replays else ""
            print(
                f"round {record['round']}: {gpu.captures} captures, {gpu.replays} replayed steps, "
                f"{replayed} operators in them and {launched} outside{each}"
            )
            gpu.captures = gpu.replays = 0
            gpu.replayed.clear()
            gpu.launched.clear()

        fedrt.run(source, device="cuda", quiet=True, out=out, on_round=count, **settings)
