"""Every number of a round's record, as TensorBoard scalars."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedrt.base.errors import InputError
from fedrt.results.observers import Observer

# Here a list has a value for each class. Elsewhere it may have one for each client.
SCORES = ("metrics/", "personalized_", "validation_", "validation/")


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            "metrics.tensorboard=true needs TensorBoard. "
            'In fedrt\'s source folder, run: pip install ".[tensorboard]"'
        )


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        require_tensorboard()
        self.folder = folder
        self._writer: Any = None

    def round(self, record: dict[str, Any]) -> None:
        if not self._writer:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run repeats the rounds after its checkpoint, so their old points must go.
            self._writer = SummaryWriter(str(self.folder), purge_step=record["round"])
        cohort = {"clients": len(record["clients"])} if "clients" in record else {}
        for tag, value in _scalars(record | cohort):
            if tag != "round":
                self._writer.add_scalar(tag, value, record["round"])
        # Otherwise a run that is killed would lose its last two minutes of points.
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _scalars(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, list) and f"{prefix}{key}".startswith(SCORES):
            value = {str(place): own for place, own in enumerate(value)}
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", value
