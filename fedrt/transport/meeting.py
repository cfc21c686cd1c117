"""How ranks find each other through the launcher's store, which anyone may be able to read."""

import contextlib
import hmac
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch.distributed as dist

from fedrt.base.errors import InputError, RunError

SECRET = "FEDRT_SECRET"
# Another host may have a dataset to download and decode first.
PATIENCE_SECONDS = 2 * 3600
SILENT_SECONDS = 30
SIGNATURE_LENGTH = 64


class Abandoned(RunError):
    """Another rank has failed, and reports why."""


class Meeting:
    """The keys of one attempt. torchrun's store outlives restarts, with dead ranks' keys in it."""

    def __init__(self, store: dist.Store, rank: int, ranks: int, secret: str) -> None:
        self.rank, self.ranks, self._secret = rank, ranks, os.fsencode(secret)
        self._attempt = _lead(store, ranks) if rank == 0 else _follow(store, rank)
        self.store = dist.PrefixStore(f"fedrt/{self._attempt}", store)

    def post(self, topic: str, value: Any) -> None:
        text = json.dumps(value)
        signature = self._signature(topic, self.rank, text.encode())
        self.store.set(f"{topic}/{self.rank}", signature + text)

    def read(self, topic: str, rank: int) -> Any:
        for _ in _waiting(self.rank, f"rank {rank}"):
            if self.store.check([f"{topic}/{rank}"]):
                break
            if self.store.check(["withdrawn"]):
                refused, message = self._verified("reason", int(self.store.get("withdrawn")))
                raise (InputError if refused else Abandoned)(message)
        return self._verified(topic, rank)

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
        with contextlib.suppress(dist.DistError):
            self.post("reason", [refused, message])
            self.store.compare_set("withdrawn", "", str(self.rank))

    def _verified(self, topic: str, rank: int) -> Any:
        signed = self.store.get(f"{topic}/{rank}")
        signature, text = signed[:SIGNATURE_LENGTH], signed[SIGNATURE_LENGTH:]
        if not hmac.compare_digest(signature, self._signature(topic, rank, text).encode()):
            raise InputError(
                f"Rank {rank} does not hold the same {SECRET} as rank {self.rank}. "
                "Set it alike on every host."
            )
        return json.loads(text)

    def _signature(self, topic: str, rank: int, text: bytes) -> str:
        signed = f"{self._attempt}/{topic}/{rank}/".encode() + text
        return hmac.new(self._secret, signed, "sha256").hexdigest()


def _lead(store: dist.Store, ranks: int) -> str:
    """Answers each rank's newest greeting. Only a live rank confirms the answer."""
    attempt = secrets.token_hex(8)
    answered = set()
    for _ in _waiting(0, "the other ranks"):
        missing = [r for r in range(1, ranks) if not store.check([f"fedrt/{attempt}/{r}"])]
        if not missing:
            break
        for rank in missing:
            if store.check([f"fedrt/greeting/{rank}"]):
                greeting = store.get(f"fedrt/greeting/{rank}").decode()
                if greeting not in answered:
                    answered.add(greeting)
                    store.set(f"fedrt/answer/{greeting}", attempt)
    return attempt


def _follow(store: dist.Store, rank: int) -> str:
    greeting = secrets.token_hex(8)
    store.set(f"fedrt/greeting/{rank}", greeting)
    for _ in _waiting(rank, "rank 0"):
        if store.check([f"fedrt/answer/{greeting}"]):
            break
    attempt = store.get(f"fedrt/answer/{greeting}").decode()
    store.set(f"fedrt/{attempt}/{rank}", "here")
    return attempt


def _waiting(rank: int, whom: str) -> Iterator[None]:
    """Paces a poll. The store's own wait would hold off Ctrl-C until it returned."""
    start, announces = time.monotonic(), rank == 0
    while (waited := time.monotonic() - start) < PATIENCE_SECONDS:
        yield
        if announces and waited > SILENT_SECONDS:
            logging.getLogger("fedrt").warning("Still waiting for %s.", whom)
            announces = False
        time.sleep(min(0.002 + waited / 20, 0.05))
    raise RunError(f"Gave up waiting for {whom} after {waited:,.0f} seconds.")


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
