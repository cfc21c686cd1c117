"""Hosts as network namespaces. The first has a bridge, and a veth pair to each of the others."""

import contextlib
import json
import secrets
import shutil
import subprocess

import pytest


def _run(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


class Network:
    """It is joined to nothing else, so every port is free."""

    def __init__(self, names):
        self.names = names
        self.addresses = [f"10.0.0.{index + 1}" for index in range(len(names))]

    def wire(self):
        self._ip(0, "link add name net type bridge")
        for index, name in enumerate(self.names):
            if index:
                self._ip(0, f"link add name to{index} type veth peer name net netns {name}")
                self._ip(0, f"link set dev to{index} master net up")
            self._ip(index, f"address add {self.addresses[index]}/24 dev net")
            self._ip(index, "link set dev net up")
            self._ip(index, "link set dev lo up")

    def counters(self):
        """Bytes and packets, both ways, on the first host's links to the others."""
        links = json.loads(self._ip(0, "-json -statistics link show type veth"))
        ways = [link["stats64"][way] for link in links for way in ("rx", "tx")]
        return sum(way["bytes"] for way in ways), sum(way["packets"] for way in ways)

    def limit(self, rate):
        """Sets the bytes a second to the second host, and from it."""
        for name, device in ((self.names[0], "to1"), (self.names[1], "net")):
            shape = f"qdisc replace dev {device} root tbf rate {8 * rate}bit burst 16k limit 4m"
            try:
                _run("tc", "-netns", name, *shape.split())
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("This kernel cannot limit a link's rate.")

    def cut(self, index):
        self._ip(0, f"link set dev to{index} down")

    def _ip(self, index, command):
        return _run("ip", "-netns", self.names[index], *command.split())


@contextlib.contextmanager
def network(hosts):
    if not shutil.which("ip"):
        pytest.skip("Needs iproute2.")
    made = Network([f"fedrt-{secrets.token_hex(4)}" for _ in range(hosts)])
    with contextlib.ExitStack() as undo:
        try:
            for name in made.names:
                _run("ip", "netns", "add", name)
                undo.callback(_run, "ip", "netns", "delete", name)
            made.wire()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"Needs root, namespaces and veth: {error.stderr}")
        yield made
