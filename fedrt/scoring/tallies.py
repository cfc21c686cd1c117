"""What is kept of scored examples, and how it is joined and cut.

An entry of a tally is one of:
- a tensor with a row for each example;
- `{"sizes": ..., "rows": ...}`, where example i owns the next `sizes[i]` rows;
- a list with an item for each batch, which cannot be cut.

The tally of no examples is empty. Joining does no arithmetic, so grouping cannot change a bit.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Kind = Literal["classes", "binary", "multilabel", "values", "positions", "own"]
Tally = dict[str, Any]
Score = float | list[float | None] | None
Array = NDArray[Any]

IGNORED = -100
NOT_FINITE = "the model's outputs are not finite"


class Undefined(Exception):
    """A metric has no value on these examples. The message is the reason, as a clause."""


def join(tallies: Sequence[Tally]) -> Tally:
    filled = [tally for tally in tallies if tally]
    return {key: _chain(key, [own[key] for own in filled]) for key in filled[0]} if filled else {}


def select(tally: Tally, rows: Array) -> Tally:
    return {key: _cut(entry, rows) for key, entry in tally.items()} if len(rows) else {}


def _chain(key: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return join(parts)
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        parts = [_pad(part, shape, IGNORED if key == "targets" else 0) for part in parts]
    return torch.cat(parts)


def _pad(part: Tensor, shape: list[int], filler: int) -> Tensor:
    if filler < 0 and not part.dtype.is_signed:
        part = part.long()
    padded = part.new_full((len(part), *shape), filler)
    padded[tuple(map(slice, part.shape))] = part
    return padded


def _cut(entry: Any, rows: Array) -> Any:
    if isinstance(entry, Tensor):
        return entry.index_select(0, torch.from_numpy(rows.astype(np.int64)))
    sizes = entry["sizes"].numpy()
    kept = sizes[rows]
    owned = np.repeat(sizes.cumsum()[rows] - kept.cumsum(), kept) + np.arange(kept.sum())
    return {"sizes": torch.from_numpy(kept), "rows": _cut(entry["rows"], owned)}
