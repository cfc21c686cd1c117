"""How a rank ends. It needs no torch, so a rank can watch its launcher while torch loads."""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn

LOST = 75
POLL_SECONDS = 0.1
# How long a rank holds back its exit, so that the one that knows the cause can say it first.
COURTESY_SECONDS = 0.5


def leave(status: int) -> NoReturn:
    """Ends this process now. An orderly exit could wait for ever on a peer that is gone."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def status_of(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"status {code}"


def leads_host() -> bool:
    """Under torchrun, each host's first rank speaks for all of them."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def leave_signals_to_parent() -> None:
    """Ctrl-C reaches the whole process group. The launcher alone answers it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def follow_parent(parent: int) -> None:
    """Ends this process when its launcher is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(LOST)

    threading.Thread(target=watch, daemon=True).start()
