"""Keeps a transfer from hanging in silence, and tells a broken link from a refused call."""

import contextlib
import faulthandler
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from fedrt.base.errors import BackendError, LinkError, RunError

# In heartbeat timeouts, so that a lost peer is reported as lost.
TIMEOUTS = 4
SLOWEST_BYTES_PER_SECOND = 1e6
TICK_SECONDS = 0.2
# The words of Gloo's sockets, and of NCCL's two codes for a peer or a network that fails.
_BROKEN = re.compile(
    r"gloo/transport|connectFullMesh|ncclRemoteError|ncclSystemError|remote process exited"
    r"|unhandled system error|Connection (reset|closed|refused|timed out)|Broken pipe"
    r"|communicator was aborted"
)
# NCCL gives these the same code, though they lie in the host's set-up.
_REMEDIES = {
    "shared memory": "Give the container --ipc=host, or a larger /dev/shm.",
    "no socket interface": "Name an interface of this host in NCCL_SOCKET_IFNAME.",
}
_DOCTOR = "`fedrt doctor`, launched in the same way, checks each link."


class Guard:
    """Heartbeats come from ZeroMQ's thread, and so go on while a rank is stuck in a transfer.

    The backends' own timeouts cannot serve, since a reply may wait for a busy coordinator.
    """

    def __init__(self, rank: int, timeout: float, give_up: Callable[[str], None]) -> None:
        self._who, self._give_up = f"Rank {rank} on {socket.gethostname()}", give_up
        self._seconds = TIMEOUTS * timeout
        self._watched: tuple[float, str, Sequence[int]] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def deadline(self, action: str, peers: Sequence[int], size: int = 0) -> Iterator[None]:
        """For a step that the peers are known to be ready for."""
        self._watched = self._seconds + size / SLOWEST_BYTES_PER_SECOND, action, peers
        try:
            with self.errors(action, peers):
                yield
        finally:
            self._watched = None

    @contextlib.contextmanager
    def handshake(self, backend: str, peers: Sequence[int]) -> Iterator[None]:
        # A constructor that hangs may hold the interpreter's lock, which this timer does not need.
        faulthandler.dump_traceback_later(2 * self._seconds + 1, file=2, exit=True)
        try:
            with self.deadline(f"connect over {backend} to", peers):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def errors(self, action: str, peers: Sequence[int]) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, RunError):
                raise
            text = " ".join(str(error).partition("\nException raised from")[0].split())
            failed = f"{self._who} could not {action} {name_ranks(peers)}"
            remedy = next((own for sign, own in _REMEDIES.items() if sign in text.lower()), None)
            if not remedy and (isinstance(error, dist.DistNetworkError) or _BROKEN.search(text)):
                raise LinkError(f"{failed}: the link broke ({text}).") from error
            raise BackendError(
                f"{failed}: the backend refused the call, which no restart can mend ({text}). "
                + (remedy or _DOCTOR)
            ) from error

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        seen, waited = None, 0.0
        while True:
            before = time.monotonic()
            if self._closed.wait(TICK_SECONDS):
                return
            watched = self._watched
            # Time in which this whole process was suspended does not count.
            passed = min(time.monotonic() - before, 2 * TICK_SECONDS)
            seen, waited = watched, waited + passed if watched is seen else 0.0
            if watched and waited > watched[0]:
                seconds, action, peers = watched
                self._give_up(
                    f"{self._who} could not {action} {name_ranks(peers)} in {seconds:.0f} seconds. "
                    f"{_DOCTOR} For a slow one, raise faults.timeout."
                )
                return


def name_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"
