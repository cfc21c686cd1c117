"""Finds the pixels of a digit among scraps of other digits, which are just as bright.

    python examples/segmentation.py mnist.npz

The file is https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz, Keras' copy of
MNIST (LeCun, Cortes and Burges).
"""

import sys

import numpy as np
from torch import nn

import fedrt

EXAMPLES = {"train": 6000, "test": 1000}
SCRAPS, SIDE = 8, 7


def cluttered(path: str) -> dict[str, np.ndarray]:
    """Images, and masks with a class for each pixel: 1 for the digit's, 0 for the rest."""
    random, data = np.random.default_rng(0), {}
    with np.load(path) as mnist:
        for split, count in EXAMPLES.items():
            digits = mnist[f"x_{split}"][:count]
            middles, images = digits[:, 10 : 10 + SIDE, 10 : 10 + SIDE], digits.copy()
            for image in images:
                for top, left in random.integers(0, 29 - SIDE, (SCRAPS, 2)):
                    place = image[top : top + SIDE, left : left + SIDE]
                    np.maximum(place, random.choice(middles), out=place)
            data |= {f"x_{split}": images, f"y_{split}": (digits > 127).astype(np.int64)}
    return data


def network() -> nn.Module:
    """Its dilations let each pixel see most of the image."""
    layers: list[nn.Module] = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()]
    for step in (2, 4, 8, 1):
        layers += [nn.Conv2d(16, 16, 3, padding=step, dilation=step), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1))


def dice(found: np.ndarray, masks: np.ndarray) -> float:
    return float(2 * (found & masks).sum() / (found.sum() + masks.sum()))


def main(path: str, rounds: int = 10) -> None:
    result = fedrt.run(
        data={"name": cluttered, "path": path},
        model=network,
        eval={"metrics": ["dice"]},
        local={"optimizer": "adam", "lr": 0.003, "epochs": 1},
        clients=10,
        cohort=5,
        rounds=rounds,
        workers=0,
    )
    data = cluttered(path)
    images, masks = data["x_test"], data["y_test"]
    print(f"Dice of the bright pixels: {dice(images > 127, masks):.3f}")
    print(f"Dice of the model's: {dice(result.predict(images).argmax(1).numpy(), masks):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
