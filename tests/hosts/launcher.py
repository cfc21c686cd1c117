"""torchrun in a fresh process that has fedrt imported, so that the ranks it forks start at once."""

import os
import sys
import time
import traceback

import psutil
import torch.distributed.run

import fedrt.launcher.commands


def let_lookups_end():
    """The store's thread looks up each new peer, and a fork meanwhile inherits a held lock."""
    time.sleep(0.05)
    while psutil.Process().net_connections("udp"):
        time.sleep(0.05)


os.register_at_fork(before=let_lookups_end)
fedrt.__version__ = os.environ.get("PRETENDED_VERSION", fedrt.__version__)
try:
    torch.distributed.run.main(sys.argv[1:])
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)
