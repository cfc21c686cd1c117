import csv
import itertools
import json

import pytest
import tomli_w

CONFIG = {
    "format_version": 1,
    "clients": 2,
    "cohort": 2,
    "personal_init": "shared",
    "workers": 0,
    "data.name": "digits",
    "model.name": "mlp",
    "model.init": "default",
    "partition.name": "dirichlet",
    "partition.alpha": 0.1,
    "local.epochs": 1,
    "local.lr": 0.1,
    "local.schedule": "constant",
    "finetune.epochs": 0,
}


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def make_run(runs):
    """Writes a run folder by hand. Each round takes 3 seconds, of which 1 is the test."""
    numbers = itertools.count()

    def make(
        method="fedavg",
        seed=0,
        clients=(40, 60),
        curve=(30, 50, 70),
        *,
        before=None,
        validation=None,
        payload=1000,
        simulated=None,
        finished=True,
        summary=(),
        **settings,
    ):
        folder = runs / f"run{next(numbers)}"
        folder.mkdir(parents=True)
        config = CONFIG | {"algorithm.name": method, "seed": seed, "rounds": len(curve)}
        config |= {"finetune.epochs": 2} if before else {}
        config |= {key.replace("__", "."): value for key, value in settings.items()}
        lines = (tomli_w.dumps({"_": value}).replace("_", key, 1) for key, value in config.items())
        (folder / "config.toml").write_text("".join(lines), "utf-8")
        records = [
            {
                "round": round,
                "clients": [0, 1],
                "accuracy": accuracy,
                "bytes": {"payload_down": payload // 2, "payload_up": payload // 2, "tensor": 7},
                "seconds": {"total": 3, "compute": 1.5, "transfer": 0.5, "evaluate": 1},
            }
            | ({"simulated_seconds": simulated * round} if simulated else {})
            for round, accuracy in enumerate(curve, 1)
        ]
        (folder / "rounds.jsonl").write_text("".join(json.dumps(own) + "\n" for own in records))
        if not finished:
            return folder
        rows = [
            {"client": client, "train_size": 9, "test_size": 5, "rounds": 3, "newcomer": 0}
            | {"accuracy": accuracy, "validation_accuracy": validation, "class_counts": [client, 8]}
            | {"accuracy_before_finetune": before and before[client]}
            for client, accuracy in enumerate(clients)
        ]
        with (folder / "clients.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        figures = {
            "format_version": 1,
            "rounds": len(curve),
            "global_accuracy": curve[-1],
            "personalized_accuracy": sum(clients) / len(clients),
            "personalizes": method not in ("fedavg", "fedprox"),
            "identity": {"data": "a"},
        }
        (folder / "summary.json").write_text(json.dumps(figures | dict(summary)))
        return folder

    return make
