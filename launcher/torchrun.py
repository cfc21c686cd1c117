"""Takes this process's place in a job that torchrun has started."""

import dataclasses
import functools
import itertools
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from fedrt.base.errors import InputError
from fedrt.engine.options import EngineOptions
from fedrt.launcher.placement import Host, place
from fedrt.launcher.processes import LOST, follow_parent, leave
from fedrt.results.folder import RUNS, RunFolder
from fedrt.runtime.job import Job, differences, versions
from fedrt.runtime.placement import Placement, pin
from fedrt.runtime.ranks import World, work
from fedrt.transport.meeting import SECRET, Meeting, address_toward

MARKER = ".launcher"
# Settings that may differ from host to host.
LOCAL_KEYS = ("path", "glove")


def is_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def has_peers() -> bool:
    return is_rank() and int(os.environ["WORLD_SIZE"]) > 1


def rank() -> int:
    return int(os.environ["RANK"]) if is_rank() else 0


def meet() -> Meeting:
    return Meeting(_store(), rank(), int(os.environ["WORLD_SIZE"]), os.environ.get(SECRET, ""))


def join(meeting: Meeting, job: Job) -> tuple[World, Placement]:
    """Refuses ranks that would not run the same job."""
    mine = {
        "node": os.environ.get("GROUP_RANK") or socket.gethostname(),
        "host": dataclasses.asdict(Host.here(job.config.device)),
        "identity": _identity(job),
    }
    everyone = meeting.share("rank", mine)
    for peer, theirs in enumerate(everyone):
        if changed := differences(everyone[0]["identity"], theirs["identity"]):
            raise InputError(
                f"Rank {peer} on {theirs['host']['name']} differs from rank 0 in {changed}. "
                "Give every host the same."
            )
    nodes = [list(ranks) for _, ranks in itertools.groupby(everyone, lambda own: own["node"])]
    placement = place([(Host(**ranks[0]["host"]), len(ranks)) for ranks in nodes])
    address = "127.0.0.1"
    if len(nodes) > 1:
        # The master's own name may resolve to loopback, so it looks toward another host instead.
        addresses = meeting.share("address", address_toward(os.environ["MASTER_ADDR"]))
        outside = next((own for own in addresses if not own.startswith("127.")), address)
        address = addresses[meeting.rank]
        address = address_toward(outside) if address.startswith("127.") else address
    return World(meeting, address, _on_loss), placement


def serve(job: Job, placement: Placement, world: World) -> Path:
    """A worker's whole life. Returns the coordinator's run folder."""
    chosen = world.meeting.read("chosen", 0)
    config = job.config.model_copy(update={"engine": EngineOptions(**chosen["engine"])})
    pin(placement.seats[world.meeting.rank], config.engine.threads or 1)
    work(dataclasses.replace(job, config=config), placement, world)
    return Path(chosen["folder"])


def announce(job: Job, folder: RunFolder, world: World) -> None:
    chosen = {"engine": job.config.engine.model_dump(), "folder": str(folder.path)}
    world.meeting.post("chosen", chosen)


def own_folder(out: Path | None, create: Callable[[], RunFolder]) -> RunFolder:
    """After a restart, the folder that this launcher's first attempt made."""
    # Without a rendezvous id every run is called "none", so the launcher's process id is added.
    mark = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {os.getppid()}"
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        for marker in [out / MARKER] if out else sorted(RUNS.glob(f"*/{MARKER}"), reverse=True):
            if marker.is_file() and marker.read_text() == mark:
                return RunFolder(marker.parent)
    folder = create()
    (folder.path / MARKER).write_text(mark)
    return folder


@functools.cache
def _store() -> dist.Store:
    follow_parent(os.getppid())
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def _identity(job: Job) -> dict[str, str]:
    found = job.identity | {f"the version of {name}": v for name, v in versions().items()}
    for key, value in job.config.model_dump(mode="json", exclude={"metrics"}).items():
        for option, own in value.items() if isinstance(value, dict) else [("", value)]:
            if option not in LOCAL_KEYS:
                # A user's file may lie elsewhere on another host. Its content is compared above.
                found[f"{key}.{option}".rstrip(".")] = str(own).rpartition(os.sep)[2]
    return found


def _on_loss(lost: int) -> None:
    if lost:
        print(f"fedrt: rank {lost} died or stopped answering.", file=sys.stderr)
    leave(LOST)
