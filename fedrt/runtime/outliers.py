"""Finds uploads that are many times the usual size, as they are before a run diverges."""

import statistics
from typing import Any, NamedTuple

import torch

from fedrt.plugin.messages import Upload
from fedrt.plugin.weights import Weights

FACTOR = 10
# The usual size is the median over the round's uploads, filled up to this many with earlier ones.
RECENT, FEWEST = 20, 3


class Sent(NamedTuple):
    client: int
    norm: float
    steps: int


def largest_norm(upload: Upload) -> float:
    """Of the parameters among the uploaded weights."""
    flats = (own.parameters.flat for own in upload.values() if isinstance(own, Weights))
    return max((float(torch.dot(f, f)) ** 0.5 for f in flats if f.is_floating_point()), default=0)


def find(sent: list[Sent], earlier: list[Any]) -> tuple[list[dict[str, int]], list[Sent]]:
    """The round's outliers, and the uploads to remember for the next round."""
    usual = [*(Sent(*own) for own in earlier), *sent][-max(RECENT, len(sent)) :]
    found = []
    if len(usual) >= FEWEST:
        norm = statistics.median(own.norm for own in usual)
        steps = max(statistics.median(own.steps for own in usual), 1)
        # A client with more data takes more steps, and rightly goes further.
        found = [
            {"client": own.client, "times": round(min(own.norm / norm, 1e15))}
            for own in sent
            if own.norm > FACTOR * norm * max(own.steps / steps, 1)
        ]
    return found, usual[-RECENT:]
