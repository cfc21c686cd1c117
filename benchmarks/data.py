"""Times decoding and reopening data, with the peak memory of each.

    python benchmarks/data.py cifar10.npz [plays.txt] [--scales 1 3 10]

Each scale repeats the file's content that many times. Every measurement is a fresh process, whose
seconds include importing `fedrt.data`, and each file has a cache of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

RESULTS = Path(__file__).parent / "results" / "data.json"
LOAD = """
import json, re, sys, time
start = time.perf_counter()
from fedrt.data import Source
dataset = Source(name="file", path=sys.argv[1]).load(seed=0, regression=False)
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([len(dataset.train) + len(dataset.test), seconds, peak * 1024 / 1e6]))
"""


def enlarge(source: Path, scale: int, target: Path) -> None:
    if not zipfile.is_zipfile(source):
        target.write_bytes(b"\n".join([source.read_bytes()] * scale))
        return
    with np.load(source) as arrays:
        np.savez(target, **{name: np.repeat(arrays[name], scale, axis=0) for name in arrays})


def measure(source: Path, scale: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        path, cache = Path(scratch, source.name), Path(scratch, "cache")
        enlarge(source, scale, path)
        row: dict[str, object] = {"file": source.name, "scale": scale}
        for load in ("first", "cached"):
            command = [sys.executable, "-c", LOAD, str(path)]
            output = subprocess.check_output(command, env=os.environ | {"FEDRT_CACHE": str(cache)})
            row["examples"], seconds, megabytes = json.loads(output)
            row |= {f"{load}_seconds": round(seconds, 2), f"{load}_peak_mb": round(megabytes)}
        stored = sum(file.stat().st_size for file in cache.rglob("*.npy"))
        return row | {
            "file_mb": round(path.stat().st_size / 1e6, 1),
            "cache_mb": round(stored / 1e6, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help=".npz files or plays")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 3, 10])
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    rows = []
    for source in options.files:
        for scale in options.scales:
            rows.append(measure(source, scale))
            print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps({"format_version": 1, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
