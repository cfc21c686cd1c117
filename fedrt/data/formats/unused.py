"""Notes on what a reader was given and did not use."""

from collections.abc import Iterable
from pathlib import Path

from fedrt.data.files import children

MAX_NAMED = 10


def note(what: str, names: Iterable[object]) -> tuple[str, ...]:
    """One note, or none if there are no names."""
    listed = list(map(str, names))
    more = f" and {len(listed) - MAX_NAMED:,} more" if len(listed) > MAX_NAMED else ""
    return (f"{what}: {', '.join(listed[:MAX_NAMED])}{more}.",) if listed else ()


def files(folder: Path, used: Iterable[Path]) -> tuple[str, ...]:
    """A note for each level of `folder`, so that many stray images cannot hide a whole split."""
    used = set(used)
    entered = {above for home in {path.parent for path in used} for above in (home, *home.parents)}
    notes: tuple[str, ...] = ()
    level = [folder]
    while inside := [path for home in level for path in children(home) if path not in used]:
        level = [path for path in inside if path in entered]
        notes += note("Not used", (p.relative_to(folder) for p in inside if p not in entered))
    return notes
