"""Turns rows of a dataset into a model's inputs. Images stay uint8 until a batch is drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedrt.base.errors import InputError
from fedrt.base.inputs import Inputs, map_inputs
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.lazy import Draw, Lazy
from fedrt.engine.kernels import Source

Rows = NDArray[np.int64]
# Of a GPU's memory, for each split.
RESIDENT_SHARE = 0.25


@dataclass(frozen=True)
class Table:
    """Stored examples on the training device."""

    stored: Tensor
    labels: Tensor
    dtype: torch.dtype
    scale: Tensor | None
    shift: Tensor | None
    crop_padding: int
    compiled: bool

    @cached_property
    def source(self) -> Source | None:
        """The same examples for the kernels, if these are in use and can read them."""
        readable = self.dtype == torch.float32 and Source.takes(self.stored, self.labels)
        if not (self.compiled and readable and self.labels.dim() == 1):
            return None
        return Source(self.stored, self.labels, self.scale, self.shift)

    def inputs(
        self, rows: Tensor, jitter: Tensor | None = None, channels_last: bool = False
    ) -> Tensor:
        """`jitter` gives each image its crop's top and left, and whether to mirror it."""
        if self.source and jitter is None:
            return self.source.gather(rows, channels_last)
        return self.convert(self.stored.index_select(0, rows), jitter)

    def convert(self, batch: Tensor, jitter: Tensor | None) -> Tensor:
        """From stored examples, which it leaves as they are."""
        if jitter is not None:
            batch = self._crop(batch, jitter)
        if self.scale is None or self.shift is None:
            return batch.to(self.dtype)
        # Bytes are converted on the way.
        batch = batch if batch.dtype == torch.uint8 else batch.to(self.dtype)
        return torch.addcmul(self.shift, batch, self.scale)

    def without_rows(self) -> "Table":
        return replace(self, stored=self.stored[:0].clone(), labels=self.labels[:0].clone())

    def _crop(self, images: Tensor, jitter: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        padded = functional.pad(images, [self.crop_padding] * 4)
        down, across = (torch.arange(size, device=images.device) for size in (height, width))
        top, left, mirrored = jitter[:, :, None].unbind(1)
        columns = left + torch.where(mirrored > 0, across.flip(0), across)
        pixels = (top + down)[:, :, None] * padded.shape[-1] + columns[:, None]
        cropped = padded.flatten(2).gather(2, pixels.view(count, 1, -1).expand(-1, channels, -1))
        return cropped.view(images.shape)


class Feed:
    """One split. A plain array that fits is resident on the device; others are read as needed."""

    def __init__(
        self,
        dataset: Dataset,
        examples: Examples,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        self.dataset, self.examples, self.device, self.dtype = dataset, examples, device, dtype
        inputs = examples.inputs
        self.resident = isinstance(inputs, np.ndarray) and inputs.flags.c_contiguous

        def by_channel(values: tuple[float, ...]) -> Tensor | None:
            shape = (-1, *[1] * (len(dataset.shape) - 1))
            return torch.tensor(values, dtype=dtype, device=device).view(shape) if values else None

        if self.resident and device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory * RESIDENT_SHARE
            self.resident = isinstance(inputs, np.ndarray) and inputs.nbytes <= room
        self.table = Table(
            *self._first_rows(),
            dtype=dtype if dataset.vocabulary is None else torch.int64,
            scale=by_channel(dataset.scale),
            shift=by_channel(dataset.shift),
            crop_padding=dataset.crop_padding,
            compiled=compiled,
        )

    def open(self, rows: Rows) -> tuple[Table, Tensor]:
        """A table that holds these rows, and their places in it."""
        if self.resident:
            return self.table, torch.tensor(rows, dtype=torch.int64, device=self.device)
        stored, labels = self._read(rows)
        places = torch.arange(len(rows), device=self.device)
        return replace(self.table, stored=stored, labels=labels), places

    def read(
        self, rows: Rows, draws: Sequence[Draw] = (), jitter: Tensor | None = None
    ) -> tuple[Inputs, Tensor]:
        """One batch. `draws` picks each row's variant, where the dataset has random ones."""
        table, places = self.open(rows)
        return table.inputs(places, jitter), table.labels[places]

    def batches(
        self, rows: Rows, size: int, channels_last: bool
    ) -> Iterator[tuple[Inputs, Tensor]]:
        table, places = self.open(rows)
        for own in places.split(size):
            yield table.inputs(own, None, channels_last), table.labels[own]

    def _first_rows(self) -> tuple[Tensor, Tensor]:
        return self._read(slice(None) if self.resident else np.zeros(1, np.int64))

    def _read(self, rows: Rows | slice) -> tuple[Tensor, Tensor]:
        stored, labels = (
            torch.from_numpy(np.require(array[rows], requirements=["C", "W"])).to(self.device)
            for array in (self.examples.inputs, self.examples.labels)
        )
        return stored, labels.to(self.dtype) if labels.is_floating_point() else labels


class LazyFeed(Feed):
    """A split that stays in the user's dataset. Its table holds no rows, and only converts."""

    @property
    def lazy(self) -> Lazy:
        inputs: Any = self.examples.inputs
        assert isinstance(inputs, Lazy)
        return inputs

    def read(
        self, rows: Rows, draws: Sequence[Draw] = (), jitter: Tensor | None = None
    ) -> tuple[Inputs, Tensor]:
        if not len(rows):
            inputs, labels = self.read(np.zeros(1, np.int64))
            return map_inputs(lambda own: own[:0], inputs), labels[:0]
        return self.finish(rows, *self.lazy.read(rows, draws), jitter)

    def batches(
        self, rows: Rows, size: int, channels_last: bool
    ) -> Iterator[tuple[Inputs, Tensor]]:
        return (self.read(rows[start : start + size]) for start in range(0, len(rows), size))

    def finish(
        self, rows: Rows, inputs: Any, labels: NDArray[Any], jitter: Tensor | None
    ) -> tuple[Inputs, Tensor]:
        """From the arrays that were read for these rows."""
        targets = self._tensor(self._targets(rows, labels))
        if self.lazy.as_given:
            return map_inputs(self._tensor, inputs), targets
        return self.table.convert(self._tensor(inputs), jitter), targets

    def _targets(self, rows: Rows, drawn: NDArray[Any]) -> NDArray[Any]:
        """Those of this very draw, in the form that the task gave to the split's labels."""
        usual = self.examples.labels
        if not self.dataset.classes:
            if not self.lazy.outlined and drawn[0].size == usual[0].size:
                drawn = drawn.reshape(-1, *usual.shape[1:])
            return drawn.astype(usual.dtype) if usual.dtype.kind == "f" else drawn
        if np.array_equal(drawn, self.lazy.labels[rows]):
            return usual[rows]
        try:
            return np.stack([self._classes[tuple(np.ravel(own).tolist())] for own in drawn])
        except KeyError as error:
            raise InputError(
                f"The dataset gave the label {list(error.args[0])}, which it had not given or "
                "listed before. Make .targets agree with the examples. For labels that are mixed "
                "at random, set task=own."
            ) from error

    @cached_property
    def _classes(self) -> dict[tuple[Any, ...], Any]:
        given = self.lazy.labels.reshape(len(self.lazy), -1).tolist()
        return dict(zip(map(tuple, given), self.examples.labels, strict=True))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        found = torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device)
        return found.to(self.dtype) if found.is_floating_point() else found

    def _first_rows(self) -> tuple[Tensor, Tensor]:
        return torch.empty(0), torch.empty(0)


def feed_of(
    dataset: Dataset, examples: Examples, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Feed:
    if dataset.lazy:
        return LazyFeed(dataset, examples, device, dtype, False)
    return Feed(dataset, examples, device, dtype, compiled)
