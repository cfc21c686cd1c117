import contextlib
import socket
import sys

import pytest

from fedrt.transport.sockets import SocketCounters, open_sockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts.")


def exchange(sender, receiver, size):
    sender.sendall(bytes(size))
    assert len(receiver.recv(size, socket.MSG_WAITALL)) == size


def test_only_new_tcp_connections_are_counted_and_to_the_byte():
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        server = keep(socket.create_server(("127.0.0.1", 0)))
        old = keep(socket.create_connection(server.getsockname())), keep(server.accept()[0])
        near = keep(socket.create_connection(server.getsockname()))
        before = open_sockets()
        far = keep(server.accept()[0])
        local = list(map(keep, socket.socketpair()))
        keep(socket.socket(type=socket.SOCK_DGRAM))
        exchange(near, far, 1)
        counters = keep(contextlib.closing(SocketCounters(before)))

        exchange(near, far, 3000)
        exchange(far, near, 200)
        exchange(*old, 70)
        exchange(*local, 70)
        far.close()
        assert counters.total() == 3201


def test_nothing_seen_is_none_and_not_zero():
    assert SocketCounters(open_sockets()).total() is None
