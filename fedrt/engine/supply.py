"""A stack's examples, step by step."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrt.base.errors import InputError
from fedrt.base.inputs import Inputs
from fedrt.engine.feed import Feed, LazyFeed, Rows, Table
from fedrt.engine.plan import Plan
from fedrt.engine.training import Training, relabel


class Window(NamedTuple):
    """One batch of a step: so many rows for each of the first clients."""

    batch: int
    clients: int
    width: int


class Supply:
    def __init__(
        self, feed: Feed, trainings: Sequence[Training], slots: int = 0, width: int = 0
    ) -> None:
        table, rows = self._open(feed, np.concatenate([training.rows for training in trainings]))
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

    def close(self) -> None:
        """After the last step, or an error."""

    def read(self, name: str, window: Window) -> Tensor:
        return self._now(self.planned[name], window)

    def gather(self, name: str, window: Window) -> Tensor:
        values, places = self.sources[name]
        return values.index_select(0, self._now(places, window).flatten())

    def inputs(self, window: Window, channels_last: bool) -> Inputs:
        rows = self._now(self.sources["inputs"][1], window).flatten().contiguous()
        return self.table.inputs(rows, self._jitter(window), channels_last)

    def _open(self, feed: Feed, rows: Rows) -> tuple[Table, Tensor]:
        return feed.open(rows)

    def _jitter(self, window: Window) -> Tensor | None:
        return self.read("jitter", window).flatten(0, 1) if "jitter" in self.planned else None

    def _now(self, planned: Tensor, window: Window) -> Tensor:
        return planned[self.step, window.batch, : window.clients, : window.width]


class LazySupply(Supply):
    """Reads each batch from the user's dataset, with the draw that its client's plan names.

    A thread reads the next one meanwhile, if the steps leave the global generators to it.
    """

    def __init__(self, feed: LazyFeed, trainings: Sequence[Training], ahead: bool) -> None:
        super().__init__(feed, trainings)
        self.feed, self.first = feed, trainings[0]
        self.rows, self.keys = (
            x.cpu().numpy() for x in (self.sources["inputs"][1], self.plan.keys)
        )
        order = [
            (step, Window(batch, shape.clients, width))
            for step, shape in enumerate(self.plan.shapes)
            for batch, width in enumerate(shape.widths)
            if width
        ]
        self.next = dict(itertools.pairwise(order))
        self.thread = ThreadPoolExecutor(1, "fedrt-reader") if ahead else None
        self.coming: dict[tuple[int, Window], Future[Any]] = {}
        self.ready: dict[tuple[int, Window], tuple[Inputs, Tensor]] = {}

    def close(self) -> None:
        if self.thread:
            self.thread.shutdown(cancel_futures=True)

    def gather(self, name: str, window: Window) -> Tensor:
        return self._batch(window)[1] if name == "labels" else super().gather(name, window)

    def inputs(self, window: Window, channels_last: bool) -> Inputs:
        return self._batch(window)[0]

    def _open(self, feed: Feed, rows: Rows) -> tuple[Table, Tensor]:
        return feed.table, torch.tensor(rows, dtype=torch.int64, device=feed.device)

    def _batch(self, window: Window) -> tuple[Inputs, Tensor]:
        if (when := (self.step, window)) not in self.ready:
            if len(self.ready) >= self.first.rule.batches:
                del self.ready[next(iter(self.ready))]
            rows, arrays, drawn = self._wait_for(when)
            inputs, labels = self.feed.finish(rows, arrays, drawn, self._jitter(window))
            changes = self.first.hide_labels, self.first.flip_labels
            self.ready[when] = inputs, relabel(labels, self.feed.dataset.classes or 0, *changes)
        return self.ready[when]

    def _wait_for(self, when: tuple[int, Window]) -> Any:
        if not self.thread:
            return self._read(*when)
        now = self.coming.get(when) or self.thread.submit(self._read, *when)
        then = self.next.get(when)
        self.coming = {then: self.thread.submit(self._read, *then)} if then else {}
        with suppress(InputError):
            return now.result()
        # Some datasets serve only the thread that made them, as SQLite's connections do.
        self.close()
        self.thread = None
        return self._read(*when)

    def _read(self, step: int, window: Window) -> tuple[Rows, Any, Any]:
        rows = self.rows[step, window.batch, : window.clients, : window.width].flatten()
        draws = self.keys[step, window.batch, : window.clients].repeat(window.width)
        return rows, *self.feed.lazy.read(rows, draws.tolist())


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

    def inputs(self, window: Window, channels_last: bool) -> Inputs:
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
