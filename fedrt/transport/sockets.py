"""What the kernel counted on this process's TCP connections. Linux only."""

import contextlib
import os
import socket
import struct
from pathlib import Path

# Offsets in Linux's struct tcp_info, which has had all three since 4.19.
RECEIVED, SENT, RETRANSMITTED, LENGTH = 128, 200, 208, 216


def open_sockets() -> set[tuple[int, str]]:
    """Each socket's descriptor and inode."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (target := str(link.readlink())).startswith("socket:"):
                found.add((int(link.name), target))
    return found


class SocketCounters:
    """Follows the connections that have been opened since `before` was taken."""

    def __init__(self, before: set[tuple[int, str]]) -> None:
        self.connections: list[socket.socket] = []
        for descriptor, _ in open_sockets() - before:
            with contextlib.suppress(OSError):
                # A copy keeps the counters readable whatever the owner does with its descriptor.
                copy = socket.socket(fileno=os.dup(descriptor))
                if copy.family in (socket.AF_INET, socket.AF_INET6) and _count(copy):
                    self.connections.append(copy)
                else:
                    copy.close()

    def total(self) -> int | None:
        """Bytes both ways, without TCP/IP headers and retransmissions; None if none are counted."""
        return sum(map(_count, self.connections)) or None

    def close(self) -> None:
        for connection in self.connections:
            connection.close()


def _count(connection: socket.socket) -> int:
    if connection.type != socket.SOCK_STREAM:
        return 0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, LENGTH)
    if len(info) < LENGTH:
        return 0
    received, sent, again = (
        int(struct.unpack_from("Q", info, at)[0]) for at in (RECEIVED, SENT, RETRANSMITTED)
    )
    return received + sent - again
