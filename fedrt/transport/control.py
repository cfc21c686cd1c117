"""The control channel: msgpack over ZeroMQ, encrypted with CURVE and open only to known keys."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgpack
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from fedrt.base.errors import LinkError, RunError

LARGEST_MESSAGE = 256 * 2**20
LINGER_MS = 1000
# A peer has this long, beyond the heartbeats' timeout, to make its first contact.
GRACE_SECONDS = 5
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
        # Past this ZeroMQ cuts the connection, so it lies well above what we drop ourselves.
        self.socket.maxmsgsize = 2 * LARGEST_MESSAGE
        self.public_key, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_publickey = self.public_key
        self.bytes = 0
        """Handed to ZeroMQ or taken from it."""
        self.dropped = 0
        """Stray connections, and malformed or oversized messages."""
        self.on_loss: Callable[[int], None] | None = None
        """Called from the watching thread with the rank that was lost."""
        self._admitted: dict[bytes, int] = {}
        # By descriptor, each open connection and, once it is known, the rank behind it.
        self._connections: dict[int, int | None] = {}
        self._lock = threading.Lock()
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
            raise RunError(
                f"A control message of {len(data):,} bytes is past the limit of "
                f"{LARGEST_MESSAGE:,}. Send bulk data as tensors, or lower engine.stack."
            )
        self.bytes += len(data)
        return data

    def _decode(self, frames: list[zmq.Frame]) -> dict[str, Any] | None:
        data = frames[0].buffer
        try:
            fits = len(frames) == 1 and len(data) <= LARGEST_MESSAGE
            body = msgpack.unpackb(data) if fits else None
        except (ValueError, TypeError, msgpack.UnpackException):
            body = None
        if not isinstance(body, dict):
            self.dropped += 1
            return None
        self.bytes += len(data)
        return body

    def _start_watching(self, peers: Iterable[int], timeout: float) -> None:
        self.socket.heartbeat_ivl = int(min(timeout / 4, 5) * 1000)
        self.socket.heartbeat_timeout = int(timeout * 1000)
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
        monitor = self.socket.get_monitor_socket(events)
        gate = self.context.socket(zmq.REP)
        gate.bind(ZAP)
        arguments = (monitor, gate, set(peers), time.monotonic() + timeout + GRACE_SECONDS)
        self._watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self._watcher.start()

    def _watch(
        self, monitor: zmq.Socket[bytes], gate: zmq.Socket[bytes], awaited: set[int], due: float
    ) -> None:
        try:
            while True:
                patience = max(due - time.monotonic(), 0) if awaited else None
                ready, _, _ = zmq.select([monitor, gate], [], [], patience)
                # Descriptors are reused, so nobody is admitted until the earlier events are in.
                while monitor.poll(0):
                    event = recv_monitor_message(monitor)
                    if (lost := self._note(event["event"], int(event["value"]))) is not None:
                        awaited.discard(lost)
                        self._lose(lost)
                if gate in ready:
                    self._admit(gate)
                if awaited and time.monotonic() >= due:
                    with self._lock:
                        awaited -= set(self._connections.values())
                    while awaited:
                        self._lose(awaited.pop())
        except zmq.ContextTerminated:
            monitor.close(0)
            gate.close(0)

    def _note(self, event: int, descriptor: int) -> int | None:
        """Returns the rank whose connection has ended, if that is the event."""
        with self._lock:
            if event != zmq.EVENT_DISCONNECTED:
                # Only workers connect, and only to the coordinator.
                self._connections[descriptor] = 0 if event == zmq.EVENT_CONNECTED else None
                return None
            rank = self._connections.pop(descriptor, None)
        if rank is None:
            self.dropped += 1
        return rank

    def _lose(self, rank: int) -> None:
        if on_loss := self.on_loss:
            on_loss(rank)

    def _admit(self, gate: zmq.Socket[bytes]) -> None:
        """Answers ZeroMQ's authentication request, and names the peer by its rank."""
        version, request, *_, key = gate.recv_multipart()
        rank = self._admitted.get(key)
        status = b"400" if rank is None else b"200"
        gate.send_multipart([version, request, status, b"", str(rank).encode(), b""])


class Hub(Channel):
    """The coordinator's end."""

    def __init__(self) -> None:
        super().__init__(zmq.ROUTER)
        self.socket.curve_server = True
        # Otherwise a message for a lost worker would vanish without an error.
        self.socket.router_mandatory = True
        self._routes: dict[int, bytes] = {}
        self._next: tuple[int, dict[str, Any]] | None = None

    def listen(self, address: str, keys: Mapping[int, bytes], timeout: float) -> str:
        """Admits the ranks that hold these public keys, and returns the endpoint."""
        self._admitted = {z85.decode(key): rank for rank, key in keys.items()}
        self.socket.sndtimeo = int(timeout * 1000)
        self._start_watching(keys, timeout)
        self.socket.bind(f"tcp://{address}:*")
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, rank: int, body: dict[str, Any]) -> None:
        try:
            self.socket.send_multipart([self._routes[rank], self._encode(body)])
        except zmq.ZMQError as error:
            raise LinkError(f"The control link to rank {rank} broke ({error}).") from error

    def ready(self, seconds: float = 0) -> bool:
        """Whether `receive` would return at once."""
        while not self._next and self.socket.poll(int(seconds * 1000)):
            self._next = self._take()
        return bool(self._next)

    def receive(self) -> tuple[int, dict[str, Any]]:
        message, self._next = self._next, None
        while not message:
            message = self._take()
        return message

    def _take(self) -> tuple[int, dict[str, Any]] | None:
        route, *frames = self.socket.recv_multipart(copy=False)
        if (body := self._decode(frames)) is None:
            return None
        rank = int(frames[0].get("User-Id"))
        if rank not in self._routes:
            self._routes[rank], descriptor = route.bytes, int(frames[0].get(zmq.SRCFD))
            with self._lock:
                if descriptor in self._connections:
                    self._connections[descriptor] = rank
        return rank, body


class Spoke(Channel):
    """A worker's end. It speaks first, so that the hub knows the way back."""

    def __init__(self) -> None:
        super().__init__(zmq.DEALER)

    def connect(self, endpoint: str, key: bytes, timeout: float) -> None:
        self.socket.curve_serverkey = key
        self._start_watching([0], timeout)
        self.socket.connect(endpoint)

    def send(self, body: dict[str, Any]) -> None:
        self.socket.send(self._encode(body))

    def receive(self) -> dict[str, Any]:
        while (body := self._decode(self.socket.recv_multipart(copy=False))) is None:
            pass
        return body
