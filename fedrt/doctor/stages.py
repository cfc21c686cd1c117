"""Runs checks in processes of their own, which can be ended whatever they are stuck in."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrt.doctor.findings import Finding, Journal
from fedrt.launcher.lifeline import POLL_SECONDS, status_of

MACHINE = "machine"
# After one process has failed, the others have this long to say what they saw.
GRACE_SECONDS = 2
KEPT_OUTPUT = 20_000
STALLED = "Read the output that out=FILE.json saves. On a slow machine, raise timeout."


@dataclass(frozen=True)
class Brief:
    stage: str
    folder: str
    device: str
    clients: int
    seconds: float
    """For the whole stage."""


def run(brief: Brief, environments: Sequence[dict[str, str]]) -> list[Finding]:
    """One process in each environment. Of those after rank 0, only failures count."""
    journals = [Path(brief.folder, f"{brief.stage}.{n}.jsonl") for n in range(len(environments))]
    # The user's own files must not shadow a module, unless this is a checkout that runs in place.
    in_place = Path(__file__).parents[2] == Path.cwd()
    python, processes = [sys.executable, *["-P"] * (not in_place)], []
    try:
        for journal, environment in zip(journals, environments, strict=True):
            words = str(os.getpid()), json.dumps(dataclasses.asdict(brief)), str(journal)
            with journal.with_suffix(".log").open("wb") as log:
                command = [*python, "-m", "fedrt.doctor", *words]
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        statuses, timed_out = _wait(processes, brief.seconds)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            # One that is stuck in a GPU's driver outlives even this.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
    findings = []
    for journal, environment, status in zip(journals, environments, statuses, strict=True):
        own = Journal(journal).read()
        output = journal.with_suffix(".log").read_text(errors="replace")[-KEPT_OUTPUT:]
        if status != 0 and not (own and own[-1].result == "FAILED"):
            own.append(Finding(brief.stage, STALLED))
        for finding in (finding for finding in own if finding.result == "FAILED"):
            finding.data["output"] = output
            if not finding.detail and (status is not None or timed_out):
                finding.detail = _last_words(status, output, brief.seconds)
        first = environment.get("RANK", "0") == "0"
        findings += [f for f in own if f.detail and (first or f.result == "FAILED")]
    return findings


def _wait(
    processes: "Sequence[subprocess.Popen[bytes]]", seconds: float
) -> tuple[list[int | None], bool]:
    """Their statuses, and whether the time ran out before any had failed."""
    due = time.monotonic() + seconds
    while None in (statuses := [process.poll() for process in processes]):
        if time.monotonic() > due:
            return statuses, not any(statuses)
        if any(statuses):
            due = min(due, time.monotonic() + GRACE_SECONDS)
        time.sleep(POLL_SECONDS)
    return statuses, False


def _last_words(status: int | None, output: str, seconds: float) -> str:
    if status is None:
        return f"no answer within {seconds:g} seconds"
    last = output.strip().rpartition("\n")[2]
    if last.startswith("fedrt: "):
        return last.removeprefix("fedrt: ").partition(" `fedrt doctor`")[0]
    return f"its process ended with {status_of(status)}. {last}"
