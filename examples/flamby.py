"""FLamby's protocol for the four hospitals (Ogier du Terrail et al., 2022), beside its results.

    python examples/flamby.py FOLDER

FOLDER holds the files that hospitals.py names and credits.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from hospitals import COLUMNS, MD5, rows_of, shown
from sklearn.model_selection import train_test_split

import fedrt

NUMBERS = ("age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak")
CODES = {"cp": (2, 3, 4), "restecg": (1, 2)}
ADAPTIVE = {"beta1": 0.9, "tau": 1e-8, "server_lr": 0.01}
# The method, its rate, and the published accuracy.
METHODS = [
    ({"name": "centralized"}, 0.001, "0.795 ± 0.003"),
    ({"name": "fedavg"}, 0.001, "0.748 ± 0.027"),
    ({"name": "fedprox", "mu": 0.01}, 0.001, "0.748 ± 0.027"),
    ({"name": "scaffold", "weights": "samples"}, 0.001, "0.748 ± 0.027"),
    (ADAPTIVE | {"name": "fedadam", "beta2": 0.999}, 0.01, "0.779 ± 0.015"),
    (ADAPTIVE | {"name": "fedyogi", "beta2": 0.999}, 0.003162, "0.779 ± 0.015"),
    (ADAPTIVE | {"name": "fedadagrad", "server_lr": 0.316228}, 0.003162, "0.779 ± 0.015"),
]


def patients(folder: Path, hospital: str) -> list[np.ndarray]:
    """Training inputs, test inputs, and their labels."""
    table = np.genfromtxt(rows_of(folder, hospital), delimiter=",", names=COLUMNS)
    table = table[~np.isnan([table[name] for name in (*NUMBERS, *CODES)]).any(0)]
    flags = [table[name] == code for name, codes in CODES.items() for code in codes]
    inputs, ill = np.stack([*(table[name] for name in NUMBERS), *flags], 1), table["target"] > 0
    strata = ill if min(ill.sum(), (~ill).sum()) > 2 else None
    return train_test_split(
        inputs,
        ill.astype(int),
        train_size=0.66,
        test_size=1 - 0.66,
        random_state=43,
        stratify=strata,
    )


def standardised(inputs: np.ndarray, by: np.ndarray) -> np.ndarray:
    return (inputs - by.mean(0)) / (by.std(0, ddof=1) + 1e-9)


def main(folder: Path, seeds: int = 5, share: float = 1.0) -> None:
    """`share` shortens the training."""
    trains, tests, *labels = zip(*(patients(folder, hospital) for hospital in MD5), strict=True)
    pooled = np.concatenate(trains)
    data = {
        "y_train": np.concatenate(labels[0]),
        "client_train": np.repeat(list(MD5), list(map(len, trains))),
        # FLamby tests every model by the pooled statistics, though it may have trained by others.
        "x_test": standardised(np.concatenate(tests), pooled),
        "y_test": np.concatenate(labels[1]),
    }
    print(f"{len(pooled)} training rows and {len(data['y_test'])} test rows.\n")
    print("| Method | fedrt | Published |\n|---|---|---|")
    for method, rate, published in METHODS:
        if method["name"] == "centralized":
            inputs = standardised(pooled, pooled)
            rounds, local = 50, {"optimizer": "adam", "epochs": 1}
        else:
            inputs = np.concatenate([standardised(own, own) for own in trains])
            rounds, local = 15, {"steps": 100, "epochs": 100}
        accuracies = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                result = fedrt.run(
                    data=lambda inputs=inputs: data | {"x_train": inputs},
                    task="binary",
                    model="linear",
                    algorithm=method,
                    local=local | {"lr": rate, "batch_size": 4},
                    rounds=max(round(share * rounds), 1),
                    seed=seed,
                    workers=0,
                    quiet=True,
                    out=out,
                )
                accuracies.append(result.summary["final_accuracy"] / 100)
        print(f"| {method['name']} | {shown(accuracies)} | {published} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
