"""The command line. It imports torch only once a command needs it."""

import importlib
import os
import signal
import sys
import time
from typing import NoReturn

import fedrt
from fedrt.base.errors import InputError, RunError, unknown

# From a command to its arguments and what it does. Each is a function in `commands`.
COMMANDS = {
    "run": ("[PRESET | FILE.toml] [key=value ...]", "Train, and write a run folder."),
    "resume": ("RUN_DIR [workers=N] [rounds=N] [force=true]", "Go on from the last checkpoint."),
    "export": ("RUN_DIR client=N out=FILE.safetensors", "Save a client's personal model."),
    "partition": (
        "[PRESET | FILE.toml] [key=value ...] [plot=FILE.png] [save=FILE.npz]",
        "Show, draw or save how the data is divided.",
    ),
    "list": (
        "[methods | data | models | partitions | presets | options]",
        "Show what there is to choose from.",
    ),
}
EXAMPLES = """examples:
  fedrt run
  fedrt run algorithm=fedprox algorithm.mu=0.01 partition=dirichlet partition.alpha=0.1
  torchrun --nproc-per-node 3 -m fedrt run gfl1 data.path=cifar10.npz

exit status: 0 for a finished run, 2 for refused input, another value for a failure"""


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command == "--version":
        print(f"fedrt {fedrt.__version__}")
        return
    if command == "help" or {command, *words} & {"-h", "--help"}:
        print(_usage(command))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # As under `python -m`, `package.module:Name` may be in the working directory.
    sys.path.append("")
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        getattr(importlib.import_module("fedrt.launcher.commands"), f"{command}_command")(words)
    except InputError as error:
        _fail(str(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt as error:
        _fail(str(error) or "Interrupted." * (os.environ.get("RANK", "0") == "0"), 130)
    except BrokenPipeError:
        os._exit(1)


def _usage(command: str) -> str:
    shown = [command] if command in COMMANDS else COMMANDS
    lines = [f"  fedrt {name} {COMMANDS[name][0]}\n      {COMMANDS[name][1]}" for name in shown]
    return "\n".join(["usage:", *lines, "", EXAMPLES])


def _fail(message: str, status: int) -> NoReturn:
    if status == 2 and os.environ.get("LOCAL_RANK", "0") != "0":
        # The host's first rank has the same to say, and torchrun ends this one when it has.
        try:
            time.sleep(10)
        except KeyboardInterrupt:
            message = ""
    if message:
        print(f"fedrt: {message}", file=sys.stderr, flush=True)
    if "RANK" in os.environ:
        # Open links would make an orderly exit wait for the other ranks.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
