"""Lets several commands, such as the tasks of a Slurm array, share one sweep."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedrt.base.errors import InputError
from fedrt.results.folder import LOCK, RunFolder
from fedrt.studies.plan import Point


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @staticmethod
    def of(text: object) -> "Shard":
        """An array may count from 0 or from 1, since shard n of n is shard 0."""
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
        index, count = map(int, found.groups()) if found else (0, 0)
        if not count or index > count:
            raise InputError(
                f"shard={text} is impossible. Write shard=i/n, and run it for each i from 1 to n, "
                "or from 0 to n - 1."
            )
        return Shard(index % count, count)

    def claim(self, folder: RunFolder) -> AbstractContextManager[object]:
        """Keeps out the same shard."""
        return folder.lock(f".{self.index}of{self.count}" * (self.count > 1))

    def refuse_other_divisions(self, folder: RunFolder) -> None:
        """Their runs overlap with this shard's. Looking takes each lock, so shards take turns."""
        parts = (path.name.removeprefix(LOCK) for path in folder.path.glob(f"{LOCK}*"))
        for part in list(parts):
            found = re.fullmatch(r"(?:\.\d+of(\d+))?", part)
            if found and int(found[1] or 1) != self.count:
                with folder.lock(part):
                    pass

    def take(self, points: dict[Path, Point]) -> dict[Path, Point]:
        """Dealt method by method, so that none gets all the slow runs, whatever is finished."""
        dealt = sorted(points, key=lambda path: points[path].choices["algorithm"])
        mine = set(dealt[self.index :: self.count])
        return {path: point for path, point in points.items() if path in mine}
