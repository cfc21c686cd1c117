"""Each method's seconds and bytes a round against FedAvg's, beside what its passes explain.

    python benchmarks/methods.py [METHOD ...]

The workload is `gfl1`'s cohort on random images: LeNet-5, 10 clients of 500 training examples,
batches of 10 and momentum 0.9, but 2 epochs. It runs in one process on one thread, without
evaluation. A figure is the quickest of rounds 2 to 4, and FedAvg is timed again beside each method.
LeNet-5 has no BatchNorm, so FedBN and its FedAvg use `mlp_bn`. `stepwise` is FedAvg with a rule of
its own that changes nothing, which shows the price of leaving the one-call short cut.
"""

import sys
import tempfile

import numpy as np

import fedrt
from fedrt.data import Dataset, Examples
from fedrt.launcher.methods import BUILT_IN

CLIENTS, TRAINING, VALIDATION, UNLABELLED, EPOCHS = 10, 500, 125, 500, 2

# FedAvg's round is 1. A forward pass alone counts as a third of a forward and backward pass.
EPOCH = 1 / EPOCHS
VALIDATE = EPOCH / 3 * VALIDATION / TRAINING
PASSES = {
    "apfl": 2,
    "ditto": 2,
    "feddf": 1 + EPOCH * (CLIENTS / 3 + 5) * UNLABELLED / (CLIENTS * TRAINING),
    "fedem": 3 + 3 * EPOCH / 3,
    "fedfomo": 1 + 7 * VALIDATE,
    "fedme": 2 + 2 * VALIDATE,
    "fedrep": 1 / 3 + EPOCH,
    "fml": 2,
    "hypcluster": 1 + 2 * EPOCH / 3,
    "ifca": 1 + 2 * EPOCH / 3,
    "moon": 1 + 2 / 3,
    "pfedme": 5,
    "subfedavg": 1 + VALIDATE,
}
SETTINGS = {
    "fedbn": {"model": "mlp_bn"},
    "moon": {"model.projection": None},
    "lgfedavg": {"algorithm.warmup_rounds": 0},
}


class Unchanged(fedrt.Rule):
    def loss(self, batch, output):
        return output.loss


class Stepwise(fedrt.FedAvg):
    async def train(self, device, model):
        return await device.train(model, Unchanged())


def random_images() -> Dataset:
    random, count = np.random.default_rng(0), CLIENTS * (TRAINING + VALIDATION) + UNLABELLED
    images = random.integers(0, 256, (count, 3, 32, 32), np.uint8)
    labels = random.integers(0, 10, count)
    return Dataset(Examples(images, labels), Examples(images[:10], labels[:10]), 10)


def measure(data: Dataset, method: str, model: str = "lenet5", **own: object) -> tuple[float, int]:
    """A round's seconds and payload bytes."""
    with tempfile.TemporaryDirectory() as out:
        rounds = fedrt.run(
            algorithm=Stepwise if method == "stepwise" else method,
            data=data,
            model=model,
            clients=CLIENTS,
            partition={"unlabelled": UNLABELLED, "validation": 0.2},
            rounds=4,
            local={"epochs": EPOCHS, "batch_size": 10, "lr": 0.01, "momentum": 0.9},
            eval={"every": 0, "window": 1, "clients": 0},
            checkpoint={"every": 0},
            engine={"threads": 1},
            workers=0,
            quiet=True,
            out=out,
            **own,
        ).rounds
    seconds = min(r["seconds"]["total"] - r["seconds"]["evaluate"] for r in rounds[1:])
    return seconds, rounds[-1]["bytes"]["payload_down"] + rounds[-1]["bytes"]["payload_up"]


def main(methods: list[str]) -> None:
    # A round of FedAsync is a single client's.
    methods = methods or ["stepwise", *(m for m in BUILT_IN if m not in ("fedavg", "fedasync"))]
    data = random_images()
    print("| Method | Seconds | Against FedAvg | Passes | Cost a pass | MB | Against FedAvg |")
    print("|---" * 7 + "|")
    for method in methods:
        settings = SETTINGS.get(method, {})
        usual = measure(data, "fedavg", settings.get("model", "lenet5"))
        seconds, payload = measure(data, method, **settings)
        ratio, passes = seconds / usual[0], PASSES.get(method, 1)
        figures = seconds, ratio, passes, ratio / passes, payload / 1e6, payload / usual[1]
        print(f"| `{method}` |", *(f"{figure:.2f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
