"""Takes this process's place in a job that torchrun has started."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

import fedrt
from fedrt.base.errors import InputError, LinkError, RunError
from fedrt.launcher.lifeline import COURTESY_SECONDS, LOST, follow_parent, leads_host, leave
from fedrt.launcher.placement import Host, place
from fedrt.launcher.restarts import RUN_ID, Launch
from fedrt.results.folder import RunFolder
from fedrt.results.identity import FILE, VALUE, name_of
from fedrt.runtime.job import Job, versions
from fedrt.runtime.placement import Placement, pin
from fedrt.runtime.ranks import World, work
from fedrt.transport.meeting import Abandoned, Meeting, address_toward, refuse_without_secret
from fedrt.transport.signing import SECRET

# Settings that may differ from host to host.
LOCAL_KEYS = ("path", "test_path", "glove")
# The options that rank 0 settles, and workers need.
CHOSEN = ("engine", "eval")
# Parts of the identity that may hold paths.
_LOCAL = (FILE, VALUE)


def is_rank() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def has_peers() -> bool:
    return is_rank() and int(os.environ["WORLD_SIZE"]) > 1


def meet() -> Meeting:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    secret = os.environ.get(SECRET, "")
    if not secret and int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
        # Only a store that torchrun holds is sure to be up.
        held = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        refuse_without_secret(_store() if held else None)
    return Meeting(_store(), rank, ranks, secret)


@contextlib.contextmanager
def peers() -> Iterator[Meeting | None]:
    """Meets the other ranks, if there are any, and tells them when this one fails."""
    if not has_peers():
        yield None
        return
    with _store_errors():
        meeting = meet()
        try:
            yield meeting
        except Abandoned as error:
            time.sleep(COURTESY_SECONDS)
            _leave(str(error))
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            # A transfer with a lost peer fails too. If that is the cause, its report comes first.
            own = isinstance(error, InputError | RunError) and not isinstance(error, LinkError)
            if meeting.rank if interrupted else not own:
                time.sleep(COURTESY_SECONDS)
            meeting.withdraw(error)
            raise


@contextlib.contextmanager
def together() -> Iterator[None]:
    """For work before a run that one host alone may refuse. No rank goes on unless all do."""
    with peers() as meeting:
        yield
        if meeting:
            meeting.share("through", None)


def from_coordinator(read: Callable[[], Any]) -> Any:
    """What `read` gives on rank 0, whose files the other hosts need not have."""
    with peers() as meeting:
        if not meeting:
            return read()
        if not meeting.rank:
            meeting.post("value", read())
        return meeting.read("value", 0)


def join(meeting: Meeting, job: Job) -> tuple[World, Placement]:
    """Refuses ranks that would not run the same job."""
    here = Host.here(job.config.device).measured()
    mine = {"host": dataclasses.asdict(here), "identity": _identity(job)}
    everyone = meeting.share("rank", mine)
    hosts = [Host(**theirs["host"]) for theirs in everyone]
    for rank, (host, theirs) in enumerate(zip(hosts, everyone, strict=True)):
        if changed := _differences(theirs["identity"], everyone[0]["identity"]):
            raise InputError(
                f"Rank {rank} on {host.name} differs from rank 0 on {hosts[0].name} in {changed}. "
                "Give every host the same."
            )
    placement = place([(host, 1) for host in hosts])
    spread = len({(host.name, host.node) for host in hosts}) > 1
    address = _own_address(meeting) if spread else "127.0.0.1"
    lost = f"The coordinator on {hosts[0].name} has ended or stopped answering. See its output."
    return World(meeting, address, lambda _: _leave(lost), _speak_and_leave), placement


def serve(job: Job, placement: Placement, world: World, launch: Launch) -> Path:
    """A worker's whole life. Returns the coordinator's run folder."""
    chosen = world.meeting.read("chosen", 0)
    launch.remember(Path(chosen["folder"]), placement.seats[0].host)
    options = {key: getattr(job.config, key).model_copy(update=chosen[key]) for key in CHOSEN}
    config = job.config.model_copy(update=options)
    pin(placement.seats[world.meeting.rank].cores, config.engine.threads or 1)
    work(dataclasses.replace(job, config=config), placement, world)
    return Path(chosen["folder"])


def announce(job: Job, folder: RunFolder, world: World) -> World:
    """Tells the workers what was chosen. From here on, there is a folder to resume."""
    # A rank has its own metrics, which may be objects or files on its host.
    chosen = {key: getattr(job.config, key).model_dump(exclude={"metrics"}) for key in CHOSEN}
    world.meeting.post("chosen", chosen | {"folder": str(folder.path)})

    def on_loss(rank: int) -> None:
        _leave(f"Rank {rank} died or stopped answering. To go on: {folder.resume_command}")

    return dataclasses.replace(world, on_loss=on_loss)


@functools.cache
def _store() -> dist.Store:
    if RUN_ID in os.environ:
        follow_parent(os.getppid())
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"RANK and WORLD_SIZE are set, but {missing[0]} is not. "
            "Start the ranks with torchrun, or unset RANK."
        )
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistNetworkError as error:
        where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        cause = str(error).splitlines()[0]
        raise RunError(
            f"The ranks' store at {where} is out of reach. See that host's output. ({cause})"
        ) from error


def _own_address(meeting: Meeting) -> str:
    addresses = meeting.share("address", address_toward(os.environ["MASTER_ADDR"]))
    # The master's own name may resolve to loopback, so it looks toward another host instead.
    routed = [own for own in (addresses[meeting.rank], *addresses) if not own.startswith("127.")]
    return address_toward(routed[0]) if routed else "127.0.0.1"


def _identity(job: Job) -> dict[str, str]:
    found = {name_of(key): mark for key, mark in job.identity.items() if not key.startswith(_LOCAL)}
    found |= {f"the version of {name}": version for name, version in versions().items()}
    if os.environ.get("LOCAL_WORLD_SIZE") != os.environ["WORLD_SIZE"]:
        found["fedrt's own code"] = _code_digest()
    for key, value in job.config.model_dump(mode="json", exclude={"metrics"}).items():
        for option, own in value.items() if isinstance(value, dict) else [("", value)]:
            if option not in LOCAL_KEYS:
                # A user's file may lie elsewhere on another host. Its content is compared above.
                found[f"{key}.{option}".rstrip(".")] = str(own).rpartition(os.sep)[2]
    return found


@functools.cache
def _code_digest() -> str:
    """Two checkouts can differ under one version number."""
    tree = os.walk(Path(fedrt.__file__).parent, followlinks=True)
    digest = hashlib.sha256()
    for path in sorted(Path(folder, name) for folder, _, names in tree for name in names):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _differences(theirs: dict[str, str], ours: dict[str, str]) -> str:
    found = []
    for key in ours | theirs:
        values = theirs.get(key, "none"), ours.get(key, "none")
        if values[0] != values[1]:
            # A digest would tell the reader nothing.
            legible = max(map(len, values)) < 32
            found.append(f"{key} ({values[0]}, not {values[1]})" if legible else key)
    return ", ".join(found)


def _leave(message: str) -> NoReturn:
    if leads_host():
        _speak_and_leave(message)
    leave(LOST)


def _speak_and_leave(message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"fedrt: {message}", file=sys.stderr)
    leave(LOST)
