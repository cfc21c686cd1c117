"""Which stages there are, on one host and under torchrun."""

import contextlib
import dataclasses
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import torch.distributed as dist

from fedrt.base.errors import RunError
from fedrt.doctor import stages
from fedrt.doctor.findings import Finding
from fedrt.doctor.stages import MACHINE, Brief
from fedrt.launcher import torchrun
from fedrt.launcher.lifeline import leads_host
from fedrt.launcher.placement import gpu_names
from fedrt.transport.meeting import Meeting

T = TypeVar("T")
EACH, ON_CPU = "a GPU a rank", "coordinator on the CPU"
JOINS = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
MEETING = "Start the same command on every host, and open MASTER_PORT between them."


def alone(brief: Brief) -> Iterator[Finding]:
    yield from (findings := stages.run(brief, [_environment(as_rank=False)]))
    if not _passed(findings, "fast engine"):
        return
    gpus = len(findings[0].data["gpus"])
    names = gpu_names(gpus)
    placements = {"CPU ranks": (3, names)}
    if gpus:
        placements = {EACH: (gpus, names)} if gpus > 1 else {}
        placements |= {ON_CPU: (gpus + 1, names), "workers share a GPU": (3, names[:1])}
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    _store = dist.TCPStore(
        host, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    for stage, (ranks, seen) in placements.items():
        shared = _environment(as_rank=False, CUDA_VISIBLE_DEVICES=",".join(seen)) | JOINS
        shared |= {"MASTER_ADDR": host, "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        each = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        yield from stages.run(dataclasses.replace(brief, stage=stage), each)


class Cluster:
    """This rank under torchrun. It starts one process a stage, and all ranks learn all findings."""

    def __init__(self, brief: Brief) -> None:
        self.brief = brief
        self.meeting: Meeting | None = None

    def findings(self) -> Iterator[Finding]:
        try:
            self.meeting = _within(self.brief.seconds, torchrun.meet)
            yield from self._stages()
        except (RunError, dist.DistError) as error:
            self.meeting = None
            yield Finding("meeting", MEETING, detail=str(error))

    def part(self) -> None:
        """torchrun ends all ranks once one has failed, so none goes before the table is out."""
        with contextlib.suppress(RunError, dist.DistError):
            self._share("shown", [])

    def _stages(self) -> Iterator[Finding]:
        own = stages.run(self.brief, [_environment(as_rank=False)]) if leads_host() else []
        host = f"{socket.gethostname()} (rank {os.environ['RANK']})"
        named = [dataclasses.replace(found, check=f"{host}: {found.check}") for found in own]
        yield from (findings := self._share(MACHINE, named))
        if not _passed(findings, "(rank 0): fast engine"):
            return
        yield from (findings := self._together("as launched"))
        if any(finding.data.get("backend") == "nccl" for finding in findings):
            hidden = {"CUDA_VISIBLE_DEVICES": ""} if os.environ["RANK"] == "0" else {}
            yield from self._together(ON_CPU, **hidden)

    def _together(self, stage: str, **variables: str) -> list[Finding]:
        # A coordinator that sees no GPU could not be told to use one.
        device = "cpu" if self.brief.device == "cpu" else "auto"
        brief = dataclasses.replace(self.brief, stage=stage, device=device)
        return self._share(stage, stages.run(brief, [_environment(True, **variables) | JOINS]))

    def _share(self, topic: str, findings: list[Finding]) -> list[Finding]:
        if not (meeting := self.meeting):
            return findings
        mine = list(map(dataclasses.asdict, findings))
        everyone = _within(1.5 * self.brief.seconds + 10, lambda: meeting.share(topic, mine))
        return [Finding(**found) for theirs in everyone for found in theirs]


def _environment(as_rank: bool, **variables: str) -> dict[str, str]:
    """Without torchrun's own variables, by which a run would look for an earlier attempt."""
    dropped = ("TORCHELASTIC_", *(() if as_rank else ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))
    return {k: value for k, value in os.environ.items() if not k.startswith(dropped)} | variables


def _passed(findings: list[Finding], check: str) -> bool:
    return any(own.check.endswith(check) and own.result == "passed" for own in findings)


def _within(seconds: float, call: Callable[[], T]) -> T:
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        return future.result(seconds)
    except TimeoutError:
        raise RunError(f"some rank did not answer within {seconds:g} seconds") from None
