"""Peak memory of a run on augmented images that are never stored.

python benchmarks/lazy.py [key=value ...], with any settings of a run, such as cohort=2
"""

import resource
import sys
import tempfile
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import fedrt

SIDE = 224
AUGMENT = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]


class Photos:
    """Stands for a folder of images: each is made from its number, as if it were decoded."""

    def __init__(self, count: int, *changes: object) -> None:
        self.targets = [row % 10 for row in range(count)]
        self.transform = transforms.Compose([*changes, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        pixels = np.random.default_rng(row).integers(0, 100, (SIDE, SIDE, 3), np.uint8)
        image = Image.fromarray(pixels + 15 * self.targets[row])
        return self.transform(image), self.targets[row]


def network() -> nn.Module:
    """Small, so that the memory is the data's."""
    layers = nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 10))


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    network()(torch.zeros(1, 3, SIDE, SIDE)).sum().backward()
    before, started = peak_mb(), time.perf_counter()
    settings = {"clients": 100, "rounds": 1, "local.batch_size": 32, "workers": 0}
    changes = dict(word.split("=", 1) for word in sys.argv[1:])
    data = Photos(100_000, *AUGMENT), Photos(2_000)
    with tempfile.TemporaryDirectory() as folder:
        fedrt.run(data=data, model=network, out=f"{folder}/run", **settings | changes)
    print(
        f"{peak_mb() - before:,.0f} MB at the peak, beyond {before:,.0f} MB for torch and the model"
    )
    print(f"{time.perf_counter() - started:,.0f} s")


if __name__ == "__main__":
    main()
