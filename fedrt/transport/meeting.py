"""How ranks find each other through the launcher's store, which anyone may be able to read."""

import contextlib
import json
import logging
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch.distributed as dist

from fedrt.base.errors import InputError, RunError
from fedrt.transport.guard import name_ranks
from fedrt.transport.signing import SECRET_LINE, SignedStore

# Another host may have a dataset to download and decode first.
PATIENCE_SECONDS = 2 * 3600
SILENT_SECONDS = 30
_NO_SECRET = "fedrt/no secret"
_NEEDS_SECRET = f"A job on several hosts needs a secret, or anyone could join it. {SECRET_LINE}"


class Abandoned(RunError):
    """Another rank has failed, and reports why."""


class Meeting:
    """The keys of one attempt. torchrun's store outlives restarts, with dead ranks' keys in it.

    Without a `secret`, the ranks are on one host, where rank 0 hands one out in a private file.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int, secret: str) -> None:
        self.rank, self.ranks = rank, ranks
        self.store = _lead(store, ranks, secret) if rank == 0 else _follow(store, rank, secret)
        try:
            for other in range(1, ranks) if rank == 0 else ():
                self.store.get(f"here/{other}")
        except InputError as error:
            self.withdraw(error)
            raise

    def post(self, topic: str, value: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, rank: int) -> Any:
        for _ in _waiting(self.rank, [rank]):
            if self.store.check([f"{topic}/{rank}"]):
                break
            if self.store.check(["withdrawn"]):
                refused, message = json.loads(self.store.get("withdrawn"))
                raise (InputError if refused else Abandoned)(message)
        return json.loads(self.store.get(f"{topic}/{rank}"))

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, by rank."""
        self.post(topic, value)
        return [self.read(topic, rank) for rank in range(self.ranks)]

    def withdraw(self, error: BaseException) -> None:
        """Ends the others' wait for this rank. On another host, no launcher would."""
        who = f"Rank {self.rank} on {socket.gethostname()}"
        if refused := isinstance(error, InputError):
            message = f"{who}: {error}" if self.rank else str(error)
        else:
            message = f"{who} has stopped. Its output says why."
        with contextlib.suppress(dist.DistError, InputError):
            self.store.compare_set("withdrawn", "", json.dumps([refused, message]))


def _lead(store: dist.Store, ranks: int, secret: str) -> SignedStore:
    """Answers each rank's newest greeting. Only a live rank confirms the answer."""
    attempt = secrets.token_hex(16)
    with contextlib.nullcontext(secret) if secret else _handing_out(attempt) as secret:
        signed, answered = SignedStore(store, attempt, secret), set()
        missing = list(range(1, ranks))
        for _ in _waiting(0, missing):
            missing[:] = [rank for rank in missing if not signed.check([f"here/{rank}"])]
            if not missing:
                break
            _heed_refusal(store)
            for key in (f"fedrt/greeting/{rank}" for rank in missing):
                if store.check([key]) and (greeting := store.get(key).hex()) not in answered:
                    answered.add(greeting)
                    signed.set(f"welcome/{greeting}", "")
                    store.set(f"fedrt/answer/{greeting}", attempt)
    return signed


def _follow(store: dist.Store, rank: int, secret: str) -> SignedStore:
    """The greeting is new, so no recording of an earlier job can answer it."""
    store.set(f"fedrt/greeting/{rank}", greeting := secrets.token_hex(16))
    greeting = greeting.encode().hex()
    for _ in _waiting(rank, [0]):
        if store.check([f"fedrt/answer/{greeting}"]):
            break
        _heed_refusal(store)
    attempt = store.get(f"fedrt/answer/{greeting}").decode(errors="replace")
    signed = SignedStore(store, attempt, secret or _handed_out(attempt))
    signed.set(f"here/{rank}", "")
    signed.get(f"welcome/{greeting}")
    return signed


def refuse_without_secret(store: dist.Store | None) -> NoReturn:
    """Hosts that have one would otherwise wait for this one."""
    if store:
        store.set(_NO_SECRET, "")
    raise InputError(_NEEDS_SECRET)


def _heed_refusal(store: dist.Store) -> None:
    if store.check([_NO_SECRET]):
        raise InputError(_NEEDS_SECRET)


def _secret_file(attempt: str) -> Path:
    return Path(tempfile.gettempdir(), f"fedrt-secret-{attempt.encode().hex()[:64]}")


@contextlib.contextmanager
def _handing_out(attempt: str) -> Iterator[str]:
    path, secret = _secret_file(attempt), secrets.token_hex()
    try:
        path.touch(0o600, exist_ok=False)
        path.write_text(secret)
        yield secret
    finally:
        path.unlink(missing_ok=True)


def _handed_out(attempt: str) -> str:
    """Only a file of this user's alone counts. Without one, this rank's signatures will fail."""
    with contextlib.suppress(OSError):
        status = (path := _secret_file(attempt)).lstat()
        if (status.st_uid, status.st_mode & 0o77) == (os.getuid(), 0) and path.is_file():
            return path.read_text() or secrets.token_hex()
    return secrets.token_hex()


def _waiting(rank: int, awaited: list[int]) -> Iterator[None]:
    """Paces a poll. The store's own wait would hold off Ctrl-C until it returned."""
    start, announces = time.monotonic(), rank == 0
    while (waited := time.monotonic() - start) < PATIENCE_SECONDS:
        yield
        if announces and waited > SILENT_SECONDS:
            logging.getLogger("fedrt").warning("Still waiting for %s.", name_ranks(awaited))
            announces = False
        time.sleep(min(0.002 + waited / 20, 0.05))
    raise RunError(f"Gave up waiting for {name_ranks(awaited)} after {waited:,.0f} seconds.")


def address_toward(host: str) -> str:
    """This host's address on the route to another. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))
        except OSError as error:
            raise InputError(
                f"There is no IPv4 route to {host}: {error.strerror}. "
                "Give torchrun an IPv4 address that every host reaches."
            ) from error
        return str(probe.getsockname()[0])


def use_interface_of(address: str) -> None:
    """Left alone, Gloo binds to whatever the host's name resolves to."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
