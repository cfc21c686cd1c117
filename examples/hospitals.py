"""Does a hospital gain from training with others? AUC at each of four, by four methods.

    python examples/hospitals.py FOLDER

FOLDER holds processed.cleveland.data, processed.hungarian.data, processed.switzerland.data and
processed.va.data from https://archive.ics.uci.edu/dataset/45/heart+disease (Janosi, Steinbrunn,
Pfisterer and Detrano, 1988; CC BY 4.0). A header row may be added to them.
"""

import hashlib
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import fedrt

COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,target"
METHODS = ("local", "fedavg", "ditto", "centralized")
MD5 = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}


def rows_of(folder: Path, hospital: str) -> list[str]:
    """A file's lines, with a warning if they are not the published ones."""
    path = folder / f"processed.{hospital}.data"
    rows = [line for line in path.read_text("utf-8-sig").splitlines() if line != COLUMNS]
    if hashlib.md5("\n".join([*rows, ""]).encode()).hexdigest() != MD5[hospital]:
        print(
            f"Warning: {path} is not UCI's file, so the figures below may mean nothing. A common "
            "copy of Cleveland's has 1 for the healthy, and other codes. Fetch the original.",
            file=sys.stderr,
        )
    return rows


def shown(values: list[float | None]) -> str:
    """A test set with one class has no AUC."""
    known = [value for value in values if value is not None]
    if not known:
        return "undefined"
    spread = f" ± {statistics.stdev(known):.3f}" if len(known) > 1 else ""
    lacking = f" ({len(values) - len(known)} undefined)" if None in values else ""
    return f"{statistics.mean(known):.3f}{spread}{lacking}"


def main(folder: Path, seeds: int = 10, rounds: int = 20) -> None:
    for hospital in MD5:
        rows_of(folder, hospital)
    print("| Method |", " | ".join(MD5), "|\n|---|---|---|---|---|")
    for method in METHODS:
        aucs = defaultdict(list)
        for seed in range(seeds):
            data = {"path": folder, "columns": COLUMNS.split(","), "positive": [1, 2, 3, 4]}
            with tempfile.TemporaryDirectory() as out:
                result = fedrt.run(
                    data=data | {"split_seed": seed},
                    algorithm=method,
                    model="linear",
                    rounds=rounds,
                    seed=seed,
                    workers=0,
                    quiet=True,
                    out=out,
                )
                for client in result.clients:
                    aucs[client["name"]].append(client["auc"])
        print(f"| {method} |", " | ".join(shown(aucs[f"processed.{own}"]) for own in MD5), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
