"""Times a sweep of small runs, one by one and side by side, as whole commands that take turns.

python benchmarks/sweep.py [--repeats 3] [key=value ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GRID = ["algorithm=fedavg,fedprox,scaffold,ditto", "partition=dirichlet", "seed=0..5"]
WAYS = {
    "one core": ["parallel=1", "workers=0", "engine.threads=1"],
    "default": [],
    "parallel=2": ["parallel=2"],
}


def sweep(words):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        command = [sys.executable, "-m", "fedrt", "sweep", *words, f"out={out}", "quiet=true"]
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - started
        summaries = (json.loads(path.read_text()) for path in Path(out).glob("*/summary.json"))
        return seconds, sorted(summary["state_sha256"] for summary in summaries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    times, bits = {way: [] for way in WAYS}, {}
    for _ in range(options.repeats):
        for way, words in WAYS.items():
            seconds, bits[way] = sweep([*GRID, *options.words, *words])
            times[way].append(seconds)
    for way, own in times.items():
        ratio = statistics.median(times["one core"]) / statistics.median(own)
        print(f"{way}: {', '.join(f'{seconds:.1f}' for seconds in own)} s, {ratio:.2f}x")
    same = bits["parallel=2"] == bits["default"]
    print(f"{len(bits['default'])} runs; parallel=2 has {'the same' if same else 'OTHER'} bits")
    sys.exit(not same)
