"""What `fedrt doctor` does with its words."""

import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedrt.base.errors import InputError, RunError
from fedrt.base.options import Options
from fedrt.doctor import agenda
from fedrt.doctor.findings import Finding, show
from fedrt.doctor.stages import MACHINE, Brief
from fedrt.launcher import torchrun
from fedrt.launcher.configure import build_options
from fedrt.launcher.lifeline import leads_host, leave
from fedrt.launcher.settings import parse_words
from fedrt.results.files import atomic, to_json

OPENING = b'{\n  "fedrt_doctor"'
# Two clients make a stack, so this many ranks on one host all get work.
MOST_LOCAL_RANKS = 9


class DoctorOptions(Options):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout: float = Field(120, ge=1, le=86_400)
    """Seconds for the checks of a host, and for those of each placement."""
    out: Path | None = None


def doctor_command(words: list[str]) -> None:
    source, layer = parse_words(words)
    if source:
        raise InputError(f"fedrt doctor takes no '{source}'. It brings its own model and data.")
    options = build_options(DoctorOptions, layer, "")
    speaks = not torchrun.has_peers() or os.environ["RANK"] == "0"
    out = _writable(options.out.expanduser()) if options.out and speaks else None
    if speaks:
        print("Checking. This takes about a minute.", flush=True)
    started, ranks = time.monotonic(), int(os.environ.get("WORLD_SIZE", 0))
    with tempfile.TemporaryDirectory(prefix="fedrt-doctor-", ignore_cleanup_errors=True) as folder:
        clients = 2 * (ranks if ranks > 1 else MOST_LOCAL_RANKS)
        brief = Brief(MACHINE, folder, options.device, clients, options.timeout)
        cluster = agenda.Cluster(brief) if torchrun.has_peers() else None
        findings = _merged(list(cluster.findings() if cluster else agenda.alone(brief)))
    failed = sum(finding.result == "FAILED" for finding in findings)
    # A host that has lost the others speaks for itself.
    if speaks or (cluster and not cluster.meeting and leads_host()):
        show(findings)
        verdict = f"{failed} of {len(findings)} checks FAILED" if failed else "All checks passed"
        print(f"{verdict}, in {time.monotonic() - started:.0f} seconds.", flush=True)
    if out:
        _save(findings, out)
    if cluster:
        cluster.part()
    if failed:
        # An orderly exit could wait for a rank that is gone.
        (leave if cluster else sys.exit)(1)


def _merged(findings: list[Finding]) -> list[Finding]:
    """One for each check. A failure on any rank counts, with what each of them saw."""
    by_check: dict[str, Finding] = {}
    for finding in findings:
        first = by_check.setdefault(finding.check, finding)
        if first.result != "FAILED":
            by_check[finding.check] = finding
        elif finding.result == "FAILED" and finding.detail not in first.detail:
            first.detail += f" | {finding.detail}"
            first.data.setdefault("of_other_ranks", []).append(finding.data)
    return list(by_check.values())


def _writable(out: Path) -> Path:
    try:
        if out.exists():
            with out.open("rb") as file:
                if file.read(len(OPENING)) != OPENING:
                    raise InputError(
                        f"{out} exists, and is not the doctor's. Set out to a new file."
                    )
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Set out=FILE.json.") from error
    return out


def _save(findings: list[Finding], out: Path) -> None:
    passed = all(finding.result != "FAILED" for finding in findings)
    report = {
        "fedrt_doctor": 1,
        "passed": passed,
        "checks": list(map(dataclasses.asdict, findings)),
    }
    try:
        with atomic(out) as file:
            file.write(to_json(report, indent=2))
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror}.") from error
    print(f"Wrote {out}", flush=True)
