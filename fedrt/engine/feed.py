"""Turns rows of a dataset into a model's inputs. Images stay uint8 until a batch is drawn."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedrt.data.dataset import Dataset, Examples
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
            *self._read(slice(None) if self.resident else np.zeros(1, np.int64)),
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

    def read(self, rows: Rows) -> tuple[Tensor, Tensor]:
        table, places = self.open(rows)
        return table.inputs(places), table.labels[places]

    def _read(self, rows: Rows | slice) -> tuple[Tensor, Tensor]:
        stored, labels = (
            torch.from_numpy(np.require(array[rows], requirements=["C", "W"])).to(self.device)
            for array in (self.examples.inputs, self.examples.labels)
        )
        return stored, labels.to(self.dtype) if labels.is_floating_point() else labels
