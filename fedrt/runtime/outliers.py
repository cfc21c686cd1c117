"""Finds uploads that are many times the usual size, as they are before a run diverges."""

import statistics
from typing import Any, NamedTuple

import torch

from fedrt.plugin.messages import Upload
from fedrt.plugin.weights import Weights

FACTOR = 10
# A median needs so many uploads. Smaller rounds wait for the next ones.
FEWEST = 3


class Sent(NamedTuple):
    client: int
    norm: float
    steps: int


def largest_norm(upload: Upload) -> float:
    """Of the parameters among the uploaded weights."""
    flats = (own.parameters.flat for own in upload.values() if isinstance(own, Weights))
    return max((float(torch.dot(f, f)) ** 0.5 for f in flats if f.is_floating_point()), default=0)


def find(sent: list[Sent], memory: Any) -> tuple[list[dict[str, int]], Any]:
    """The round's outliers, and what to remember for the next round.

    The usual norm is the largest median so far: once most clients have converged, an ordinary
    update is many times theirs.
    """
    usual, waiting = memory or (None, [])
    recent = [*(Sent(*own) for own in waiting), *sent]
    if len(recent) < FEWEST and not usual:
        return [], (usual, recent)
    _, norms, counts = zip(*recent, strict=True)
    median = statistics.median(norms), max(statistics.median(counts), 1)
    norm, steps = usual or median
    # A client with more data takes more steps, and rightly goes further.
    found = [
        {"client": own.client, "times": round(min(own.norm / norm, 1e15))}
        for own in sent
        if own.norm > FACTOR * norm * max(own.steps / steps, 1)
    ]
    return found, (usual, recent) if len(recent) < FEWEST else (max((norm, steps), median), [])
