"""What `fedrt partition` prints, draws and saves."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedrt.base.errors import InputError
from fedrt.data.dataset import Dataset
from fedrt.partitions.groups import Ints
from fedrt.partitions.on_demand import OnDemand
from fedrt.partitions.partition import Partition
from fedrt.partitions.saved import save

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["describe", "draw", "save"]

# Past these, a sample spread over all clients stands for the rest.
MAX_MEASURED = 10_000
MAX_DRAWN = 500
MAX_LISTED = 20
_NAME_WIDTH = 24


def describe(partition: Partition, dataset: Dataset) -> str:
    """Client sizes and label skew, as plain text that may hold users' client names."""
    clients = _spaced(partition.clients, MAX_MEASURED)
    sizes = np.array([partition.size(client) for client in clients])
    lines = []
    if len(clients) < partition.clients:
        lines.append(f"{partition.clients:,} clients, of which {len(clients):,} were measured.")
    elif isinstance(partition, OnDemand):
        lines.append(f"{partition.clients:,} clients draw {sizes.sum():,} training examples.")
    else:
        lines.append(
            f"{partition.clients:,} clients hold {sizes.sum():,} of the "
            f"{len(dataset.train):,} training examples."
        )
    if len(partition.unlabelled):
        lines.append(f"Unlabelled pool: {len(partition.unlabelled):,} examples")
    lines.append(f"Examples a client: {_spread(sizes)}")
    if dataset.classes is not None and sizes.any():
        held, distances = _label_skew(partition, dataset, [c for c in clients if partition.size(c)])
        lines += [
            f"Classes a client: {_spread(np.array(held))}, of {dataset.classes:,}",
            f"Label skew: {np.mean(distances):.3f} (mean total variation distance from the "
            "pooled labels, 0 to 1)",
        ]
    return "\n".join([*lines, *partition.notes, "", *_table(partition, dataset)])


def draw(partition: Partition, dataset: Dataset, path: str | Path) -> None:
    """Saves the client-by-class picture, in the format that the path's suffix names."""
    figure, path = _figure(partition, dataset), Path(path).expanduser()
    kind = path.suffix[1:].lower()
    if kind not in ("png", "pdf", "svg", "jpg", "jpeg"):
        raise InputError(f"Cannot tell a picture format from {path}. End it in .png, .pdf or .svg.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=kind, dpi=150)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _figure(partition: Partition, dataset: Dataset) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    clients = _spaced(partition.clients, MAX_DRAWN)
    counts = np.array([_counts(partition, dataset, client) for client in clients])

    figure = Figure(figsize=(9, 5), layout="constrained")
    sizes, grid = figure.subplots(2, sharex=True, height_ratios=(1, 4))
    shown = "" if len(clients) == partition.clients else f" ({len(clients)} shown)"
    sizes.set(title=f"Training examples of {partition.clients:,} clients{shown}", ylabel="Total")
    width = 0.8 if len(clients) <= 100 else 1.0
    sizes.bar(range(len(clients)), counts.sum(axis=1), width, color="tab:gray")
    sizes.spines[["top", "right"]].set_visible(False)

    # White means none, and the square root keeps a handful of examples visible beside thousands.
    image = grid.imshow(
        np.ma.masked_equal(counts.T, 0),
        cmap=colormaps["YlGnBu"].with_extremes(bad="white"),
        norm=PowerNorm(0.5, vmin=0, vmax=max(counts.max(), 1)),
        aspect="auto",
        interpolation="nearest",
    )
    figure.colorbar(image, ax=grid, label="Examples (white: none)")
    grid.set(xlabel="Client", ylabel="Class" if dataset.classes else "No classes")
    grid.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ticks = range(0, len(clients), -(-len(clients) // MAX_LISTED))
    names = [_short_name(partition, clients[tick]) for tick in ticks]
    grid.set_xticks(ticks, names, parse_math=False, rotation=90 * (max(map(len, names)) > 3))
    grid.tick_params(labelsize="small")
    return figure


def _label_skew(
    partition: Partition, dataset: Dataset, clients: list[int]
) -> tuple[list[int], list[float]]:
    """Each client's number of classes, and its distance from these clients' pooled labels."""
    # Kept sparse, as clients times classes can be large.
    mixes, pooled = [], np.zeros(dataset.classes or 1)
    for client in clients:
        counts = _counts(partition, dataset, client)
        mixes.append((np.flatnonzero(counts), counts[counts > 0] / counts.sum()))
        pooled += counts
    pooled /= pooled.sum()
    distances = [float(np.maximum(shares - pooled[held], 0).sum()) for held, shares in mixes]
    return [len(held) for held, _ in mixes], distances


def _table(partition: Partition, dataset: Dataset) -> list[str]:
    listed = range(min(partition.clients, MAX_LISTED))
    columns = {
        "client": [_short_name(partition, client) for client in listed],
        **{
            split: [f"{len(partition.rows(client, split)):,}" for client in listed]
            for split in ("train", "validation", "test")
        },
    }
    if dataset.classes is not None:
        held = (np.count_nonzero(_counts(partition, dataset, client)) for client in listed)
        columns["classes"] = [f"{count:,}" for count in held]
    padded = [
        [cell.rjust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
        for title, cells in columns.items()
    ]
    lines = ["  ".join(row) for row in zip(*padded, strict=True)]
    more = partition.clients - len(listed)
    return [*lines, f"... and {more:,} more"] if more else lines


def _counts(partition: Partition, dataset: Dataset, client: int) -> Ints:
    if dataset.classes is None:
        return np.array([partition.size(client)])
    labels = dataset.train.labels[partition.rows(client, "train")]
    return np.bincount(labels, minlength=dataset.classes)


def _spaced(clients: int, limit: int) -> list[int]:
    # A whole stride could keep step with label_skew, where client j holds class j mod K.
    count = min(clients, limit)
    edges = np.arange(count + 1) * clients // count
    spaced: list[int] = np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()
    return spaced


def _spread(values: Ints) -> str:
    return f"least {values.min():,}, mean {values.mean():,.1f}, most {values.max():,}"


def _short_name(partition: Partition, client: int) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in partition.name(client))
    # Both ends are kept, as names often differ only in the last part: play, then role.
    half = _NAME_WIDTH // 2
    return name if len(name) <= _NAME_WIDTH else f"{name[: half - 3]}...{name[-half:]}"
