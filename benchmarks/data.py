"""Times decoding and reopening data, with the peak memory of each.

    python benchmarks/data.py cifar10.npz [SCALE ...]

Each scale repeats the file's examples that many times. Every measurement is a fresh process with a
cache of its own, and its seconds include importing `fedrt.data`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LOAD = """
import re, sys, time
start = time.perf_counter()
from fedrt.data import Source
Source(name="file", path=sys.argv[1]).load(seed=0, regression=False)
seconds = time.perf_counter() - start
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(path: Path, cache: Path) -> str:
    environment = os.environ | {"FEDRT_CACHE": str(cache)}
    output = subprocess.check_output([sys.executable, "-c", LOAD, path], env=environment)
    seconds, kibibytes = map(float, output.split())
    return f"{seconds:.2f} s, {kibibytes / 1024:,.0f} MiB"


def main(source: str, *scales: str) -> None:
    print("| Scale | File | First load | From the cache |\n|---|---|---|---|")
    for scale in map(int, scales or (1, 3, 10)):
        with tempfile.TemporaryDirectory() as scratch, np.load(source) as arrays:
            path, cache = Path(scratch, "data.npz"), Path(scratch, "cache")
            np.savez(path, **{name: np.repeat(arrays[name], scale, axis=0) for name in arrays})
            size = path.stat().st_size / 2**20
            print(
                f"| {scale}x | {size:,.0f} MiB | {measure(path, cache)} | {measure(path, cache)} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
