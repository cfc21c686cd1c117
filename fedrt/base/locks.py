"""Keeps two processes from writing the same files, on one host or on a shared disk.

A lock has two halves. `flock` is exact, but a cluster's disk may lack it, or honour it only within
each node. So the holder also keeps renewing a lease, a second file, which passes to another
process when its holder is known to be dead or has been silent for `LEASE_SECONDS`.
"""

import contextlib
import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from fedrt.base.errors import InputError, RunError

LEASE = ".lease"
# All who share a disk must agree on this.
LEASE_SECONDS = 30.0
# For work that may well take hours, such as a download.
PATIENT_SECONDS = 24 * 3600.0
QUIET_SECONDS = 5.0
_checks: dict[Callable[[], None], int] = {}
"""For each lock whose loss ends the work, a check and the process that holds it."""
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def hold(
    path: Path, work: str, seconds: float = 0, repeatable: bool = False
) -> Iterator[Callable[[], bool]]:
    """Waits up to `seconds` for a live holder, whose `work` is such as "writing runs/first".

    A holder that was suspended may wake to find its lease taken. It is then terminated, unless its
    work is `repeatable`. What is yielded tells whether the lock is still held.
    """
    native = filelock.FileLock(path, fallback_to_soft=False)

    def lost(loss: filelock.LeaseCompromise) -> None:
        # Under flock, a lease that is merely gone was deleted by hand.
        if not repeatable and (loss.reason == "owner-changed" or not flocked):
            _say(f"Lost the lock {loss.lock_file}, so another process may be {work}. Stopping.")
            os.kill(os.getpid(), signal.SIGTERM)

    lease = filelock.SoftFileLease(
        f"{path}{LEASE}",
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 30,
        on_compromise=lost,
    )

    checked = time.time()

    def check() -> None:
        nonlocal checked
        # Only a long silence can cost a lease.
        if time.time() - checked > LEASE_SECONDS / 2:
            if not lease.is_lock_held_by_us:
                raise RunError(f"Lost the lock {lease.lock_file}. Another process may be {work}.")
            checked = time.time()

    with contextlib.ExitStack() as held:
        for lock in (native, lease):
            held.callback(lock.release)
            try:
                _take(lock, work, seconds)
            except OSError as error:
                if lock is lease or error.errno not in _NO_FLOCK:
                    raise InputError(
                        f"Cannot write the lock {lock.lock_file}: {error.strerror}. "
                        "Make it writable, or use another folder."
                    ) from error
            flocked = native.is_locked
        if not repeatable:
            _checks[check] = os.getpid()
            held.callback(_checks.pop, check)
        yield lambda: lease.is_lock_held_by_us


def require_held() -> None:
    """Before a write, since a process that wakes is quicker than its lease's heartbeat."""
    for check, process in list(_checks.items()):
        if process == os.getpid():
            check()


def _take(lock: filelock.BaseFileLock, work: str, seconds: float) -> None:
    path, start, told = Path(lock.lock_file), time.monotonic(), False
    first = _state(path)
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0.1)
            return
        waited, state = time.monotonic() - start, _state(path)
        # Only time tells whether the holder of a silent lease is dead.
        silent = isinstance(lock, filelock.SoftFileLease) and state == first
        if waited > max(seconds, 2 * LEASE_SECONDS * silent):
            raise InputError(
                f"Another process is {work}, and holds the lock {path}. Wait for it, or stop it."
            )
        if silent and state and not state[0] and waited > LEASE_SECONDS:
            # Its holder died before signing it, and filelock would respect it for ever.
            path.unlink(missing_ok=True)
        if waited > QUIET_SECONDS and not told:
            told = True
            doubt = f"was {work} and is silent" if silent else f"is {work}"
            _say(f"Waiting for the lock {path}, whose holder {doubt}.")


def _state(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
