"""Jobs under a real torchrun."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import safetensors.torch
import torch

import fedrt

ROOT = Path(__file__).parents[2]
PATIENCE = 90
MODULE = ["-m", "fedrt"]
# The same entry point in forked ranks, which saves each of them seconds of imports.
FORKED = ["--start-method=fork", "--run-path", str(ROOT / "fedrt" / "__main__.py")]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ROUNDS = 5
SETTINGS = f"""
algorithm = "plugin.py:Steered"
model = "mlp"
clients = 6
cohort = 4
rounds = {ROUNDS}
device = "cpu"
data.path = "data.npz"
checkpoint.every = 1
engine = {{ stack = 2, threads = 1, kernel = "torch" }}
"""


def furnish(folder, seed=0):
    """Gives a host its own copy of the settings, the method and the data."""
    folder.mkdir(exist_ok=True)
    (folder / "job.toml").write_text(SETTINGS)
    shutil.copy(Path(__file__).with_name("plugin.py"), folder)
    inputs = np.random.default_rng(seed).normal(size=(160, 8)).astype(np.float32)
    labels = inputs[:, :3].argmax(1)
    train = {"x_train": inputs[:120], "y_train": labels[:120]}
    np.savez(folder / "data.npz", **train, x_test=inputs[120:], y_test=labels[120:])
    return folder


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def records(folder):
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


def model(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _only_tidies_up(process):
    """multiprocessing's helper ends a moment after its parent."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return "resource_tracker" in "".join(process.cmdline()) or not process.cmdline()
    return True


class Launch:
    """A function in a process of its own, with its own folder, cache and output."""

    def __init__(self, function, folder, environment=(), namespace=None):
        self.folder, self.log = folder, folder / f"output-{time.monotonic_ns()}.log"
        self.log.touch()
        self._descendants = set()
        environment = {
            "FEDRT_CACHE": str(folder / "cache"),
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            **dict(environment),
        }
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(function, environment, namespace)
        )
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def messages(self):
        return [line for line in self.output.splitlines() if line.startswith("fedrt: ")]

    def ranks(self):
        """This host's running ranks, in order."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                children = psutil.Process(self.process.pid).children()
                self._descendants.update(children)
                return sorted(children, key=lambda child: (child.create_time(), child.pid))
        return []

    def reach(self, place):
        """Waits until the method is held at a place, and returns the ranks."""
        held = self.folder / f"held-{place}"
        until(lambda: held.exists() or not self.process.is_alive())
        assert held.exists(), self.output
        held.unlink()
        return self.ranks()

    def wait(self, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while self.process.is_alive():
            assert time.monotonic() < deadline, self.output
            self.ranks()
            # Not a join: the ranks inherit the pipe that a join waits on.
            time.sleep(0.1)
        ranks = [own for own in self._descendants if alive(own) and not _only_tidies_up(own)]
        assert not ranks, self.output
        return self.process.exitcode

    def close(self):
        self.ranks()
        self.process.kill()
        self.process.join()
        for process in filter(alive, self._descendants):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        # Shown when the test has failed.
        print(self.output)

    def _run(self, function, environment, namespace):
        if namespace:
            with Path("/run/netns", namespace).open() as file:
                assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        # An older torch cannot end its threads before a fork, and would wait for them.
        torch.set_num_threads(1)
        os.chdir(self.folder)
        os.environ.update(environment)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = self.log.open("a", buffering=1)
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stdout.fileno(), 2)
        function()


def torchrun(*words):
    command = [sys.executable, "-m", "tests.hosts.launcher", *map(str, words)]
    return lambda: os.execv(sys.executable, command)


def on_one_host(ranks, *words, entry=FORKED, options=()):
    return torchrun(*LOOPBACK, f"--nproc-per-node={ranks}", *options, *entry, *words)


def unbroken_state(folder, **settings):
    with contextlib.chdir(folder):
        result = fedrt.run("job.toml", workers=0, quiet=True, out="unbroken", **settings)
        return result.summary["state_sha256"]
