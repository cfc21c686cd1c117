"""A stack's examples, step by step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrt.engine.feed import Feed
from fedrt.engine.plan import Plan
from fedrt.engine.training import Training


class Window(NamedTuple):
    """One batch of a step: so many rows for each of the first clients."""

    batch: int
    clients: int
    width: int


class Supply:
    def __init__(
        self, feed: Feed, trainings: Sequence[Training], slots: int = 0, width: int = 0
    ) -> None:
        table, rows = feed.open(np.concatenate([training.rows for training in trainings]))
        self.table = trainings[0].relabel(table, feed.dataset.classes or 0)
        draws = [training.draw(feed.dataset) for training in trainings]
        starts = [0, *itertools.accumulate(len(training.rows) for training in trainings[:-1])]
        self.plan = plan = Plan(draws, starts, feed.device, slots, width)
        self.step = 0
        self.planned = {"shares": plan.shares.to(feed.dtype), "keys": plan.keys[..., None]}
        """Each begins with the axes [steps, batches a step, clients, width]."""
        if plan.jitter is not None:
            self.planned["jitter"] = plan.jitter
        rows = rows[plan.examples]
        self.sources = {"inputs": (table.stored, rows), "labels": (self.table.labels, rows)}
        """Values with a row for each example, and the planned places among them."""
        if extras := [own.extras.to(feed.device) for own in trainings if own.extras is not None]:
            self.sources["extras"] = torch.cat(extras), plan.examples

    def read(self, name: str, window: Window) -> Tensor:
        return self._now(self.planned[name], window)

    def gather(self, name: str, window: Window) -> Tensor:
        values, places = self.sources[name]
        return values.index_select(0, self._now(places, window).flatten())

    def inputs(self, window: Window, channels_last: bool) -> Tensor:
        rows = self._now(self.sources["inputs"][1], window).flatten().contiguous()
        return self.table.inputs(rows, self._jitter(window), channels_last)

    def _jitter(self, window: Window) -> Tensor | None:
        return self.read("jitter", window).flatten(0, 1) if "jitter" in self.planned else None

    def _now(self, planned: Tensor, window: Window) -> Tensor:
        return planned[self.step, window.batch, : window.clients, : window.width]


class FixedSupply(Supply):
    """One step's examples at addresses that never change, as a CUDA graph needs them."""

    def __init__(self, like: Supply) -> None:
        self.table, self.step = like.table.without_rows(), 0
        small = self._small(like)
        self.record = self._records(small)[0].clone()
        parts = self.record.split([planned[0].nbytes for planned in small.values()])
        self.planned = {
            name: part.view(planned.dtype).view(1, *planned.shape[1:])
            for (name, planned), part in zip(small.items(), parts, strict=True)
        }
        self.gathered = [name for name in like.sources if name not in small]
        for name in self.gathered:
            values, places = like.sources[name]
            self.planned[name] = values.new_empty(1, *places.shape[1:], *values.shape[1:])

    def steps(self, supply: Supply) -> Iterator[None]:
        """Puts each step's examples in place in turn."""
        targets = [(*supply.sources[n], self.planned[n].flatten(0, 3)) for n in self.gathered]
        for step, record in enumerate(self._records(self._small(supply))):
            self.record.copy_(record)
            for values, places, target in targets:
                torch.index_select(values, 0, places[step].flatten(), out=target)
            yield

    def gather(self, name: str, window: Window) -> Tensor:
        return self.read(name, window).flatten(0, 1)

    def inputs(self, window: Window, channels_last: bool) -> Tensor:
        return self.table.convert(self.gather("inputs", window), self._jitter(window))

    @staticmethod
    def _small(supply: Supply) -> dict[str, Tensor]:
        """All that a single copy can bring, in an order that keeps each type aligned."""
        labels, places = supply.sources["labels"]
        small = supply.planned | ({"labels": labels[places]} if labels.dim() == 1 else {})
        return dict(sorted(small.items(), key=lambda item: -item[1].dtype.itemsize))

    @staticmethod
    def _records(small: dict[str, Tensor]) -> Tensor:
        return torch.cat([planned.flatten(1).view(torch.uint8) for planned in small.values()], 1)
