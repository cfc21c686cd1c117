"""How ranks find each other through the launcher's store, which anyone may be able to read."""

import hmac
import json
import os
import secrets
import socket
import time
from typing import Any

import psutil
import torch.distributed as dist

from fedrt.base.errors import InputError

SECRET = "FEDRT_SECRET"
POLL_SECONDS = 0.005


class Meeting:
    """Keys of this attempt alone. torchrun's store outlives restarts, with dead ranks' keys in it."""

    def __init__(self, store: dist.Store, rank: int, ranks: int, secret: str) -> None:
        self.rank, self.ranks, self._secret = rank, ranks, secret.encode()
        self._attempt = _lead(store, ranks) if rank == 0 else _follow(store, rank)
        self.store = dist.PrefixStore(f"fedrt/{self._attempt}", store)

    def post(self, topic: str, value: Any) -> None:
        text = json.dumps(value)
        self.store.set(f"{topic}/{self.rank}", self._signature(topic, self.rank, text) + text)

    def read(self, topic: str, rank: int) -> Any:
        signed = self.store.get(f"{topic}/{rank}").decode()
        signature, text = signed[:64], signed[64:]
        if not hmac.compare_digest(signature, self._signature(topic, rank, text)):
            raise InputError(
                f"Rank {rank} does not hold the same {SECRET} as rank {self.rank}. "
                "Set it alike on every host."
            )
        return json.loads(text)

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, by rank."""
        self.post(topic, value)
        return [self.read(topic, rank) for rank in range(self.ranks)]

    def _signature(self, topic: str, rank: int, text: str) -> str:
        signed = f"{self._attempt}/{topic}/{rank}/{text}".encode()
        return hmac.new(self._secret, signed, "sha256").hexdigest()


def _lead(store: dist.Store, ranks: int) -> str:
    """Answers each rank's newest greeting. Only a live rank confirms the answer."""
    attempt = secrets.token_hex(8)
    answered = set()
    while missing := [r for r in range(1, ranks) if not store.check([f"fedrt/{attempt}/{r}"])]:
        for rank in missing:
            if store.check([f"fedrt/greeting/{rank}"]):
                greeting = store.get(f"fedrt/greeting/{rank}").decode()
                if greeting not in answered:
                    answered.add(greeting)
                    store.set(f"fedrt/answer/{greeting}", attempt)
        time.sleep(POLL_SECONDS)
    return attempt


def _follow(store: dist.Store, rank: int) -> str:
    greeting = secrets.token_hex(8)
    store.set(f"fedrt/greeting/{rank}", greeting)
    while not store.check([f"fedrt/answer/{greeting}"]):
        time.sleep(POLL_SECONDS)
    attempt = store.get(f"fedrt/answer/{greeting}").decode()
    store.set(f"fedrt/{attempt}/{rank}", "here")
    return attempt


def address_toward(host: str) -> str:
    """This host's address on the route to another. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def use_interface_of(address: str) -> None:
    """Left alone, Gloo binds to whatever the host's name resolves to."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
