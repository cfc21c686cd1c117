"""Which examples each client steps on, drawn ahead so that training never waits for the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrt.base.streams import stream
from fedrt.data.dataset import Dataset
from fedrt.plugin.local import Local


@dataclass(frozen=True)
class Draws:
    """One client's steps. Each array begins with the axes [steps, batches a step]."""

    examples: NDArray[np.int64]
    """[..., width]: places among the client's examples. A short batch repeats its last one."""
    sizes: NDArray[np.int64]
    """0 for the batches that an epoch's last step lacks."""
    keys: NDArray[np.int32]
    """For dropout."""
    jitter: NDArray[np.int64] | None
    """[..., width, 3], when images are augmented."""


def count_batches(size: int, local: Local) -> int:
    """Of an epoch."""
    whole, rest = divmod(size, local.batch_size)
    return whole if local.drop_last and whole else whole + bool(rest)


def count_gradients(size: int, local: Local, batches: int) -> int:
    """Of an epoch, when each takes so many batches."""
    return max(count_batches(size, local) // batches, 1) if size else 0


def count_steps(size: int, local: Local, batches: int) -> int:
    steps = local.epochs * -(-count_gradients(size, local, batches) // local.accumulate)
    return steps if local.steps is None else min(steps, local.steps)


def draw(
    dataset: Dataset, size: int, local: Local, key: Sequence[int | str], batches: int, epoch: int
) -> Draws:
    """Each epoch has a stream of its own, so training can stop and go on at any epoch."""
    width = min(local.batch_size, size)
    in_epoch, gradients = count_batches(size, local), count_gradients(size, local, batches)
    in_step = min(local.accumulate, gradients)
    slots = np.arange(-(-gradients // in_step) * in_step * batches).reshape(-1, in_step * batches)
    # A client with too few batches for one gradient uses them again.
    order = slots % in_epoch
    sizes = np.minimum(size - order * width, width) * (slots < gradients * batches)
    places = np.minimum(order[..., None] * width + np.arange(width), size - 1)
    steps = count_steps(size, local, batches)
    examples, keys, jitter = [], [], []
    for index in range(epoch, epoch + -(-steps // len(order))):
        random = stream(*key, index)
        examples.append(random.permutation(size)[places])
        keys.append(random.integers(-(2**31), 2**31, in_epoch, dtype=np.int32)[order])
        if dataset.crop_padding or dataset.flip:
            limits = [2 * dataset.crop_padding + 1] * 2 + [1 + dataset.flip]
            jitter.append(random.integers(0, limits, (size, 3))[places])
    return Draws(
        np.concatenate(examples)[:steps],
        np.tile(sizes, (len(examples), 1))[:steps],
        np.concatenate(keys)[:steps],
        np.concatenate(jitter)[:steps] if jitter else None,
    )


@dataclass(frozen=True)
class Shape:
    """All that Python needs to know about a step. Steps of one shape run the same operators."""

    clients: int
    widths: tuple[int, ...]
    ragged: tuple[bool, ...]


class Plan:
    """A stack's draws as tensors that begin with the axes [steps, batches a step, clients].

    Clients come in falling order of steps, so those still training are always the first ones.
    There are at least `slots` of them, and `width` rows for each. What pads these has no share.
    """

    def __init__(
        self,
        draws: Sequence[Draws],
        starts: Sequence[int],
        device: torch.device,
        slots: int,
        width: int,
    ) -> None:
        steps, batches = draws[0].sizes.shape
        width = max(width, *(own.examples.shape[-1] for own in draws))
        examples = np.zeros((steps, batches, max(slots, len(draws)), width), np.int64)
        jitter = np.zeros((*examples.shape, 3), np.int64) if draws[0].jitter is not None else None
        sizes = np.zeros(examples.shape[:3], np.int64)
        keys = np.zeros(examples.shape[:3], np.int32)
        for client, (own, start) in enumerate(zip(draws, starts, strict=True)):
            mine = slice(len(own.sizes)), slice(None), client
            columns = np.minimum(np.arange(width), own.examples.shape[-1] - 1)
            examples[mine] = own.examples[..., columns] + start
            sizes[mine], keys[mine] = own.sizes, own.keys
            if jitter is not None and own.jitter is not None:
                jitter[mine] = own.jitter[..., columns, :]

        def on_device(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(device)

        self.examples, self.keys = on_device(examples), on_device(keys)
        self.jitter = None if jitter is None else on_device(jitter)
        self.sizes = sizes
        real = np.arange(width) < sizes[..., None]
        self.shares = on_device(real / np.maximum(sizes[..., None], 1))
        widths = sizes.max(2)
        ragged = ((sizes > 0) & (sizes < widths[..., None])).any(2)
        active = (sizes[:, 0] > 0).sum(1)
        self.shapes = [
            Shape(clients, tuple(own_widths), tuple(own_ragged))
            for clients, own_widths, own_ragged in zip(
                active.tolist(), widths.tolist(), ragged.tolist(), strict=True
            )
        ]
