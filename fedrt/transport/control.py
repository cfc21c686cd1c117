"""The control channel: msgpack over ZeroMQ, encrypted with CURVE and open only to known keys."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

LARGEST_MESSAGE = 256 * 2**20
LINGER_MS = 1000
ZAP = "inproc://zeromq.zap.01"


class Channel:
    """One socket, owned by the thread that made it, and a thread that watches its connections.

    ZeroMQ's own thread answers heartbeats, so a rank that is busy stays alive, and one that is
    frozen or gone does not.
    """

    def __init__(self, kind: int) -> None:
        self.context = zmq.Context()
        self.socket = self.context.socket(kind)
        self.socket.linger = LINGER_MS
        self.socket.maxmsgsize = LARGEST_MESSAGE
        self.public_key, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_publickey = self.public_key
        self.bytes = 0
        """Handed to ZeroMQ or taken from it."""
        self.dropped = 0
        """Stray connections and malformed messages."""
        self.on_loss: Callable[[int], None] | None = None
        """Called from the watching thread with the rank that was lost."""
        self._admitted: dict[bytes, int] = {}
        self._ranks: dict[int, int] = {}
        self._watcher: threading.Thread | None = None

    def close(self) -> None:
        self.on_loss = None
        self.socket.disable_monitor()
        self.socket.close()
        # This wakes the watcher, and returns once it has closed its sockets.
        self.context.term()
        if self._watcher:
            self._watcher.join()

    def _encode(self, body: Any) -> bytes:
        data: bytes = msgpack.packb(body)
        if len(data) > LARGEST_MESSAGE:
            raise ValueError(
                f"A control message of {len(data):,} bytes is past the limit of "
                f"{LARGEST_MESSAGE:,}. Send bulk data as tensors, or lower engine.stack."
            )
        self.bytes += len(data)
        return data

    def _decode(self, data: bytes) -> dict[str, Any] | None:
        try:
            body = msgpack.unpackb(data)
        except (ValueError, TypeError, msgpack.UnpackException):
            body = None
        if not isinstance(body, dict):
            self.dropped += 1
            return None
        self.bytes += len(data)
        return body

    def _start_watching(self, timeout: float) -> None:
        self.socket.heartbeat_ivl = int(min(timeout / 4, 5) * 1000)
        self.socket.heartbeat_timeout = int(timeout * 1000)
        monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        gate = self.context.socket(zmq.REP)
        gate.bind(ZAP)
        self._watcher = threading.Thread(target=self._watch, args=(monitor, gate), daemon=True)
        self._watcher.start()

    def _watch(self, monitor: zmq.Socket[bytes], gate: zmq.Socket[bytes]) -> None:
        try:
            while True:
                ready, _, _ = zmq.select([monitor, gate], [], [])
                if gate in ready:
                    self._admit(gate)
                if monitor in ready:
                    rank = self._rank_at(int(recv_monitor_message(monitor)["value"]))
                    if rank is None:
                        self.dropped += 1
                    elif on_loss := self.on_loss:
                        on_loss(rank)
        except zmq.ContextTerminated:
            monitor.close(0)
            gate.close(0)

    def _admit(self, gate: zmq.Socket[bytes]) -> None:
        """Answers ZeroMQ's authentication request, and names the peer by its rank."""
        version, request, *_, key = gate.recv_multipart()
        rank = self._admitted.get(key)
        status = b"400" if rank is None else b"200"
        gate.send_multipart([version, request, status, b"", str(rank).encode(), b""])

    def _rank_at(self, descriptor: int) -> int | None:
        return self._ranks.pop(descriptor, None)


class Hub(Channel):
    """The coordinator's end."""

    def __init__(self) -> None:
        super().__init__(zmq.ROUTER)
        self.socket.curve_server = True
        # Otherwise a message for a lost worker would vanish without an error.
        self.socket.router_mandatory = True
        self._routes: dict[int, bytes] = {}

    def listen(self, address: str, keys: Mapping[int, bytes], timeout: float) -> str:
        """Admits the ranks that hold these public keys, and returns the endpoint."""
        self._admitted = {z85.decode(key): rank for rank, key in keys.items()}
        self.socket.sndtimeo = int(timeout * 1000)
        self._start_watching(timeout)
        self.socket.bind(f"tcp://{address}:*")
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, rank: int, body: dict[str, Any]) -> None:
        self.socket.send_multipart([self._routes[rank], self._encode(body)])

    def ready(self, seconds: float = 0) -> bool:
        return bool(self.socket.poll(int(seconds * 1000)))

    def receive(self) -> tuple[int, dict[str, Any]]:
        while True:
            route, frame, *surplus = self.socket.recv_multipart(copy=False)
            body = self._decode(b"" if surplus else frame.bytes)
            if body is not None:
                rank = int(frame.get("User-Id"))
                if rank not in self._routes:
                    self._routes[rank] = route.bytes
                    self._ranks[int(frame.get(zmq.SRCFD))] = rank
                return rank, body


class Spoke(Channel):
    """A worker's end. It speaks first, so that the hub knows the way back."""

    def __init__(self) -> None:
        super().__init__(zmq.DEALER)

    def connect(self, endpoint: str, key: bytes, timeout: float) -> None:
        self.socket.curve_serverkey = key
        self._start_watching(timeout)
        self.socket.connect(endpoint)

    def send(self, body: dict[str, Any]) -> None:
        self.socket.send(self._encode(body))

    def receive(self) -> dict[str, Any]:
        while (body := self._decode(self.socket.recv())) is None:
            pass
        return body

    def _rank_at(self, descriptor: int) -> int:
        return 0
