"""The checks that all ranks of a placement make together. Rank 0 has the findings."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedrt.doctor.findings import Finding, Journal
from fedrt.doctor.machine import REPORT
from fedrt.doctor.stages import Brief
from fedrt.doctor.trials import Trials, expect
from fedrt.engine import graphs
from fedrt.launcher import torchrun
from fedrt.launcher.api import as_layer
from fedrt.launcher.lifeline import leave
from fedrt.launcher.prepare import load_job
from fedrt.runtime.placement import Placement, repeatable
from fedrt.runtime.ranks import link_tensors
from fedrt.transport.meeting import Meeting
from fedrt.transport.tensors import LEADER, Crew, TensorLink

SAMPLE_BYTES = 16 * 10**6
NETWORK = (
    "Name an interface that every host reaches in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, and "
    "open the firewall between the hosts. For NCCL, NCCL_DEBUG=INFO says more; try "
    "NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and give a container --ipc=host."
)


def examine(brief: Brief, journal: Journal) -> None:
    @contextmanager
    def check(name: str, remedy: str = NETWORK) -> Iterator[Finding]:
        with journal.check(f"{brief.stage}: {name}", remedy) as finding:
            yield finding
        # The ranks are out of step after a failure.
        if finding.result != "passed":
            leave(1)

    trials = Trials(brief)
    with check("hosts", "Give every host the same software, and the same FEDRT_SECRET.") as finding:
        job, meeting = (
            load_job([as_layer(trials.settings | {"transfer": "pooled"})]),
            torchrun.meet(),
        )
        world, placement = torchrun.join(meeting, job)
        finding.data = {"backend": placement.backend}
        finding.detail = ", ".join(dict.fromkeys(seat.host for seat in placement.seats))
    with repeatable(torch.device(placement.seats[meeting.rank].device), job.config):
        with check("handshake") as finding:
            link, crew = link_tensors(job.config, placement, world)
            finding.detail = f"{meeting.ranks} ranks over {placement.backend}"
        for peer in range(1, meeting.ranks):
            with check(f"link 0 to {peer}") as finding:
                _note_rate(finding, _echo(link, meeting, peer), _ends(placement, peer))
        if crew:
            with check("collectives") as finding:
                _note_rate(finding, _pool(crew, meeting), f"over {placement.crew_backend}")
        link.close()
    # Only here are graphs captured beside a live NCCL.
    warnings.filterwarnings("error", graphs.FAILED)
    remedy = f"Use a placement that passes, or try engine.graphs=false. {REPORT}"
    for transfer in ("per_client", "pooled"):
        with check(f"transfer={transfer}", remedy) as finding:
            result = trials.run(transfer=transfer)
            finding.detail = "done" if meeting.rank else trials.compare(result)


def _echo(link: TensorLink, meeting: Meeting, peer: int) -> float:
    """Seconds one way. Nobody waits in a transfer for its turn."""
    meeting.share(f"turn {peer}", None)
    seconds = 1.0
    # The first, small round trip brings both ends to the same moment.
    for size in (1, SAMPLE_BYTES):
        if meeting.rank == peer:
            link.send(0, link.expect(0, [size])())
        elif meeting.rank == 0:
            sent = torch.randint(256, (size,), dtype=torch.uint8).to(link.device)
            started = time.perf_counter()
            link.send(peer, [sent])
            (back,) = link.expect(peer, [size])()
            seconds = (time.perf_counter() - started) / 2
            expect(back.cpu().equal(sent.cpu()), "the bytes came back changed")
    return seconds


def _pool(crew: Crew, meeting: Meeting) -> float:
    """Seconds for a broadcast or a sum."""
    meeting.share("collectives", None)
    if meeting.rank:
        values = torch.full((SAMPLE_BYTES // 4,), float(meeting.rank), device=crew.carrier)
        crew.broadcast(torch.zeros(1))
        started = time.perf_counter()
        total = crew.reduce(crew.broadcast(values))
        seconds = (time.perf_counter() - started) / 2
        meeting.post("pooled", [seconds, bool((total == LEADER * (meeting.ranks - 1)).all())])
    taken, right = meeting.read("pooled", LEADER)
    expect(right, "the sum came out wrong")
    return float(taken)


def _note_rate(finding: Finding, seconds: float, where: str) -> None:
    finding.data = {"bytes_per_second": SAMPLE_BYTES / seconds}
    finding.detail = f"{SAMPLE_BYTES / seconds / 1e6:,.0f} MB/s, {where}"


def _ends(placement: Placement, peer: int) -> str:
    return " to ".join(
        f"{placement.seats[r].device} on {placement.seats[r].host}" for r in (0, peer)
    )
