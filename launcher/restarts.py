"""Lets a job that torchrun has restarted find its run folder, and never start anew without it."""

import contextlib
import hashlib
import itertools
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedrt.base.errors import InputError
from fedrt.results.folder import RUNS, RunFolder
from fedrt.transport.meeting import Meeting

MARKER = ".launcher"
RUN_ID = "TORCHELASTIC_RUN_ID"
_runs = itertools.count()


@dataclass(frozen=True)
class Launch:
    """One run under one launcher, through all its attempts. A script may hold several runs."""

    mark: str
    """Empty without torchrun."""
    marks: list[str]
    """Those of all ranks' launchers. Any of them may have made the folder on a shared disk."""
    earlier: str
    """Where some host remembers that an earlier attempt put the run."""

    @staticmethod
    def recall(meeting: Meeting | None) -> "Launch":
        """Every rank calls this, since rank 0 may have moved to a host that is new to the job."""
        mark, remembered = "", ""
        if RUN_ID in os.environ:
            # The restart count misses restarts that another host caused, and run ids are reused.
            launcher = _launcher()
            run = (os.environ[RUN_ID], launcher.pid, launcher.create_time(), sys.argv, next(_runs))
            mark = hashlib.sha256(ascii(run).encode()).hexdigest()
            if memory := _memory(mark):
                remembered = os.fsdecode(memory.read_bytes()) if memory.exists() else ""
            elif os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
                remembered = "its earlier attempt's folder"
        everyone = meeting.share("launch", [mark, remembered]) if meeting else [[mark, remembered]]
        marks, memories = zip(*everyone, strict=True)
        return Launch(mark, list(marks), max(memories, key=len))

    def folder(self, out: Path | None, create: Callable[[], RunFolder]) -> RunFolder:
        """On rank 0: after a restart, the one that the first attempt made."""
        if not self.mark:
            return create()
        for marker in [out.expanduser() / MARKER] if out else RUNS.glob(f"*/{MARKER}"):
            with contextlib.suppress(OSError):
                if marker.read_text(errors="replace") in self.marks:
                    return RunFolder(marker.parent)
        if self.earlier:
            raise InputError(
                f"The job was restarted, but rank 0 on {socket.gethostname()} does not find "
                f"{self.earlier}, and will not start anew. Go on with `fedrt resume` where that "
                "folder is. Next time put out= on a shared disk, or fix the order by --node-rank."
            )
        folder = create()
        (folder.path / MARKER).write_text(self.mark)
        return folder

    def remember(self, folder: Path, host: str) -> None:
        if self.mark and (memory := _memory(self.mark)):
            with contextlib.suppress(OSError):
                memory.write_bytes(os.fsencode(f"the run in {folder} on {host}"))


def _memory(mark: str) -> Path | None:
    """In torchrun's own folder for the job, which outlasts the attempts."""
    errors = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return errors.parents[2] / f"fedrt-{mark}" if len(errors.parents) > 3 else None


def _launcher() -> psutil.Process:
    """torchrun itself, above any script that it started in our place."""
    process = psutil.Process(os.getppid())
    with contextlib.suppress(psutil.Error):
        while RUN_ID in process.environ() and (parent := process.parent()):
            process = parent
    return process
