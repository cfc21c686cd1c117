"""Reduces each example of a batch to the few statistics that built-in metrics need."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedrt.scoring.tallies import IGNORED, Array, Kind, Tally

BINS = 15
LOGITS_AT_ONCE = 2**20


class Batch:
    """Each public method is a statistic, which a tally holds under the method's name.

    A decision is one choice among classes: an example, one of its labels, or a counted position.
    Floats are summed within an example and in order, so its bits do not depend on its batch.
    """

    def __init__(self, logits: Tensor, labels: Tensor, kind: Kind, classes: int | None) -> None:
        self.logits, self.labels, self.kind, self.classes = logits.detach(), labels, kind, classes
        self.one_logit = kind in ("binary", "multilabel")

    def hits(self) -> Tensor:
        return self._tick((self._predicted == self.labels).cpu())

    def top5_hits(self) -> Tensor:
        def among_five(logits: Tensor, labels: Tensor) -> Tensor:
            own = logits.gather(1, labels)
            # Ties go to the lower class, as with argmax.
            lower = torch.arange(logits.shape[1], device=logits.device) < labels
            return torch.where(lower, logits >= own, logits > own).sum(1) < 5

        ticks = np.zeros(self.labels.shape, bool)
        ticks[self._counted] = self._each_decision(among_five)
        return self._tick(torch.from_numpy(ticks))

    def diverged(self) -> Tensor:
        logits = self.logits if self.logits.shape == self.labels.shape else self.logits.amax(1)
        broken = logits.isnan() & (self.labels != IGNORED)
        return broken.reshape(len(broken), -1).any(1).cpu()

    def confusions(self) -> Tensor | Tally:
        """Rows of (label, predicted, count); for multilabel, 2 * label + predicted of each."""
        if self.kind == "multilabel":
            return (2 * self.labels + self._predicted).to("cpu", torch.uint8)
        labels, predicted = self._flat(self.labels), self._flat(self._predicted)
        width = int(max(labels.max(initial=0), predicted.max(initial=0))) + 1
        keys = (self._owners * width + labels) * width + predicted
        keys, counts = np.unique(keys, return_counts=True)
        rows = np.stack([keys // width % width, keys % width, counts], 1).astype(np.int32)
        return self._ragged(keys // width**2, rows)

    def calibration(self) -> Tally:
        """Rows of (bin of confidence, sum of hit - confidence, count)."""
        confidence = np.exp(self._each_decision(lambda own, _: own.log_softmax(1).amax(1)))
        bins = np.searchsorted(np.arange(1, BINS) / BINS, confidence)
        gaps = self._flat(self._predicted == self.labels) - confidence
        keys, groups = np.unique(self._owners * BINS + bins, return_inverse=True)
        rows = np.stack([keys % BINS, np.bincount(groups, gaps), np.bincount(groups)], 1)
        return self._ragged(keys // BINS, rows.astype(np.float64))

    def cross_entropy(self) -> Tensor:
        """Its sum, and the number of decisions."""
        losses = self._each_decision(lambda own, labels: -own.log_softmax(1).gather(1, labels))
        sums = [np.bincount(self._owners, own, len(self.labels)) for own in (losses[:, 0], None)]
        return torch.from_numpy(np.stack(sums, 1).astype(np.float64))

    def log_odds(self) -> Tensor:
        """Of each class against the rest. Unlike probabilities, they do not saturate."""
        if self.one_logit:
            return torch.from_numpy(_doubles(self.logits).reshape(len(self.logits), -1))
        logits = _doubles(self.logits)
        with np.errstate(all="ignore"):
            if self.classes == 2:
                rest = np.logaddexp.reduce(np.delete(logits, 1, axis=1), axis=1, keepdims=True)
                return torch.from_numpy(logits[:, 1:2] - rest)
            # The rest of a class is what lies before it and what lies after it.
            edged = np.pad(logits, ((0, 0), (1, 1)), constant_values=-np.inf)
            before = np.logaddexp.accumulate(edged, axis=1)[:, :-2]
            after = np.logaddexp.accumulate(edged[:, ::-1], axis=1)[:, -3::-1]
            odds = logits - np.logaddexp(before, after)
        return torch.from_numpy(odds[:, : self.classes].copy())

    def truth(self) -> Tensor:
        dtype = torch.bool if self.kind == "multilabel" else self.labels.dtype
        return self.labels.detach().to("cpu", dtype, copy=True)

    def estimates(self) -> Tensor:
        return self.logits.to("cpu", copy=True)

    def absolute_error(self) -> Tensor:
        return torch.from_numpy(np.abs(_doubles(self.logits) - _doubles(self.labels)).mean(1))

    @cached_property
    def _predicted(self) -> Tensor:
        return self.logits > 0 if self.one_logit else self.logits.max(1).indices

    @cached_property
    def _counted(self) -> Array:
        return (self.labels != IGNORED).cpu().numpy()

    @cached_property
    def _owners(self) -> Array:
        """The example of each decision."""
        return self._counted.nonzero()[0]

    def _flat(self, values: Tensor) -> Array:
        return np.asarray(values.long().cpu().numpy()[self._counted])

    def _each_decision(self, reduce: Callable[[Tensor, Tensor], Tensor]) -> Array:
        """Reduces logits [M, C] and labels [M, 1], in pieces: a vocabulary's doubles are large."""
        if self.one_logit:
            logits = torch.stack([torch.zeros_like(self.logits), self.logits], -1)
        else:
            logits = self.logits.movedim(1, -1)
        counted = self.labels != IGNORED
        size = max(1, LOGITS_AT_ONCE // logits.shape[-1])
        labels = self.labels[counted].long()[:, None]
        pieces = zip(logits[counted].split(size), labels.split(size), strict=True)
        return torch.cat([reduce(own.double(), truth) for own, truth in pieces]).cpu().numpy()

    def _tick(self, right: Tensor) -> Tensor:
        """A bool for an example of one decision, else how many were right and how many count."""
        if right.ndim == 1:
            return right
        return torch.from_numpy(np.stack([right.numpy().sum(1), self._counted.sum(1)], 1))

    def _ragged(self, owners: Array, rows: Array) -> Tally:
        sizes = np.bincount(owners, minlength=len(self.labels))
        return {"sizes": torch.from_numpy(sizes), "rows": torch.from_numpy(rows)}


def _doubles(values: Tensor) -> Array:
    return values.detach().to("cpu", torch.float64, copy=True).contiguous().numpy()
