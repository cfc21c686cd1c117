"""A timeline of every rank, in the Trace Event format that Perfetto opens."""

import json
from pathlib import Path


class Trace:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w")
        self._file.write("[")
        self._ranks: set[int] = set()
        self._separator = "\n"

    def add(self, rank: int, name: str, start: float, seconds: float) -> None:
        """`start` is by the rank's own wall clock."""
        place = {"pid": rank + 1, "tid": rank + 1}
        if rank not in self._ranks:
            self._ranks.add(rank)
            label = {"name": f"worker {rank}" if rank else "coordinator"}
            self._write(place | {"ph": "M", "name": "process_name", "args": label})
        # Rounded inward, because slices that overlap are not drawn.
        span = {"ts": int(start * 1e6) + 2, "dur": max(int(seconds * 1e6) - 4, 0)}
        self._write(place | {"ph": "X", "name": name} | span)

    def close(self) -> None:
        self._file.write("\n]\n")
        self._file.close()

    def _write(self, event: object) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"
