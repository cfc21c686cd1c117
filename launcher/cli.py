"""The command line. It imports torch only once a command needs it."""

import importlib
import os
import signal
import sys
import time
from typing import NoReturn

import fedrt
from fedrt.base.errors import InputError, RunError, unknown
from fedrt.launcher.lifeline import follow_parent, leads_host

# From a command to its arguments and what it does. Each is a function in a `commands` module.
COMMANDS = {
    "run": ("[PRESET | FILE.toml] [key=value ...]", "Train, and write a run folder."),
    "resume": ("RUN_DIR [workers=N] [rounds=N] [force=true]", "Go on from the last checkpoint."),
    "sweep": (
        "[NAME | PRESET | FILE.toml] [key=a,b,c ...] [seed=0..2] [select=KEY] "
        "[parallel=N|auto] [shard=I/N] [dry_run=true]",
        "Run a grid, or go on with one. Without arguments, list the named sweeps.",
    ),
    "report": (
        "RUN_DIR... [out=FILE.html|.md|.csv|.tex|.pdf] [format=NAME] [target=N] "
        "[metric=[min:|max:]NAME] [select=KEY,METRIC] [baseline=METHOD]",
        "Compare runs: scores, paired differences, fairness and cost.",
    ),
    "advise": (
        "[PRESET | FILE.toml] [key=value ...] [measure=true]",
        "Say whether a setting rewards global or personalized methods.",
    ),
    "export": ("RUN_DIR client=N out=FILE.safetensors", "Save a client's personal model."),
    "partition": (
        "[PRESET | FILE.toml] [key=value ...] [plot=FILE.png] [save=FILE.npz]",
        "Show, draw or save how the data is divided.",
    ),
    "doctor": (
        "[device=cpu|cuda] [timeout=SECONDS] [out=FILE.json]",
        "Check this machine or, under torchrun, the cluster.",
    ),
    "list": (
        "[methods | data | models | partitions | simulation | presets | options]",
        "Show what there is to choose from.",
    ),
}
HOMES = {"sweep": "studies", "report": "studies", "advise": "studies", "doctor": "doctor"}
EXAMPLES = """examples:
  fedrt run
  fedrt run algorithm=fedprox algorithm.mu=0.01 partition=dirichlet partition.alpha=0.1
  fedrt sweep algorithm=fedavg+ft,ditto,local partition=dirichlet seed=0..2 out=runs/first
  fedrt report runs/first out=report.html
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
    if "TORCHELASTIC_RUN_ID" in os.environ:
        follow_parent(os.getppid())
        # A rank that torchrun has forked inherits torchrun's own handler.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # As under `python -m`, `package.module:Name` may be in the working directory.
    sys.path.append("")
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        package = HOMES.get(command, "launcher")
        getattr(importlib.import_module(f"fedrt.{package}.commands"), f"{command}_command")(words)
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
    if status == 2 and not leads_host():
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
