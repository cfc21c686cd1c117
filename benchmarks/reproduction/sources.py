"""Finds a study's data, or makes a stand-in where the study needs only the data's shape."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .studies import Study

DATASETS = {"gfl1": "cifar10", "pfl1": "cifar10", "gfl2": "cifar100", "pfl2": "cifar100"}
# Twenty are drawn, and the others give the unlabelled pool.
OWNERS = 50
# Shorter roles leave no test window that is clear of the training text.
ROLE_LENGTH = 520


@dataclass(frozen=True)
class Source:
    settings: dict[str, str]
    label: str
    real: bool = True


def find(study: Study, folders: Sequence[Path], scratch: Path) -> Source:
    def first(*names: str) -> Path | None:
        places = (folder / name for name in names for folder in folders)
        return next((place for place in places if place.exists()), None)

    dataset = DATASETS.get(study.preset, study.preset.removeprefix("fb_"))
    if study.scale == "cut":
        if dataset == "cifar100" and (sample := first("cifar100-sample.npz")):
            return Source({"data.path": str(sample)}, "a sample of cifar100")
        if dataset == "shakespeare" and (plays := first("plays.txt", "shakespeare/plays.txt")):
            return _opening_lines(plays, scratch)
    if path := first(f"{dataset}.npz", dataset):
        glove = first("glove.6B.300d.txt") if dataset == "sent140" else None
        return Source(
            {"data.path": str(path)} | ({"data.glove": str(glove)} if glove else {}), dataset
        )
    if study.table == "cost" and dataset in _RANDOM:
        scratch.mkdir(parents=True, exist_ok=True)
        settings = _RANDOM[dataset](scratch, np.random.default_rng(0))
        return Source(settings, f"random data in the shape of {dataset}", real=False)
    return Source({}, dataset)


def _opening_lines(plays: Path, scratch: Path) -> Source:
    roles: dict[str, str] = {}
    for role, speech in re.findall(r"(?m)^([^\n]+):\n((?:[^\n]+\n)+)", plays.read_text()):
        roles[role] = roles.get(role, "") + speech
    long = [role for role, text in roles.items() if len(text) >= ROLE_LENGTH][:OWNERS]
    path = scratch / "plays.txt"
    scratch.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{role}:\n{roles[role][:ROLE_LENGTH].strip()}\n\n" for role in long))
    label = f"the first {ROLE_LENGTH} characters of {len(long)} of Shakespeare's roles"
    return Source({"data.path": str(path)}, label)


def _random_writers(scratch: Path, rng: np.random.Generator) -> dict[str, str]:
    count, path = 100 * OWNERS, scratch / "writers.npz"
    images = rng.integers(0, 256, (count, 28, 28), np.uint8)
    np.savez(path, x=images, y=np.arange(count) % 62, client=np.arange(count) % OWNERS)
    return {"data.path": str(path)}


def _random_tweets(scratch: Path, rng: np.random.Generator) -> dict[str, str]:
    words = ["".join(rng.choice(list("abcdefghij"), 8)) for _ in range(300)]
    tweets, glove = scratch / "tweets.csv", scratch / "vectors.txt"
    with tweets.open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        for number in range(60 * OWNERS):
            polarity, text = rng.choice([0, 4]), " ".join(rng.choice(words, 25))
            date, user = "Mon Apr 06 22:19:45 PDT 2009", f"user{number % OWNERS}"
            writer.writerow([polarity, number, date, "NO_QUERY", user, text])
    vectors = (" ".join(f"{value:.3f}" for value in rng.normal(0, 0.4, 300)) for _ in words)
    glove.write_text("".join(f"{w} {vector}\n" for w, vector in zip(words, vectors, strict=True)))
    return {"data.path": str(tweets), "data.glove": str(glove)}


_RANDOM = {"femnist": _random_writers, "sent140": _random_tweets}
