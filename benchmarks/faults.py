"""Kills or freezes a rank of its own job at random moments, and compares the final states.

    python benchmarks/faults.py [--trials 100]

Each trial is one SCAFFOLD run on two workers, and one SIGKILL or SIGSTOP to one of its three ranks,
at any moment from their start to their end. A run that finishes before its signal is made again.
Linux only.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import fedrt
from fedrt.runtime.placement import release_threads

RESULTS = Path(__file__).parent / "results" / "faults.json"
SETTINGS = {"algorithm": "scaffold", "clients": 20, "cohort": 6, "rounds": 30, "quiet": True}
SETTINGS |= {"engine.stack": 2, "engine.threads": 1, "checkpoint.every": 1, "faults.timeout": 2}
RANKS = 3
PATIENCE_SECONDS = 120


def launch(out: Path) -> None:
    os.dup2(os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    fedrt.run(**SETTINGS, workers=RANKS - 1, out=out)


def running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def trial(delay: float, rank: int, how: signal.Signals | None) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        release_threads()
        job = multiprocessing.get_context("fork").Process(target=launch, args=[out])
        job.start()
        launcher = psutil.Process(job.pid)
        while len(ranks := launcher.children()) < RANKS and job.is_alive():
            time.sleep(0.001)
        started, seen, struck = time.monotonic(), set(ranks), False
        time.sleep(delay)
        if how and not (out / "summary.json").exists():
            with contextlib.suppress(psutil.NoSuchProcess):
                sorted(ranks, key=lambda own: (own.create_time(), own.pid))[rank].send_signal(how)
                struck = True
        while job.is_alive() and time.monotonic() - started < PATIENCE_SECONDS:
            with contextlib.suppress(psutil.NoSuchProcess):
                seen.update(launcher.children())
            time.sleep(0.02)
        seconds, hung, left = time.monotonic() - started, job.is_alive(), [*filter(running, seen)]
        for process in [job, *left]:
            process.kill()
        job.join()
        result, log = fedrt.load(out), out.with_suffix(".log").read_text()
        finished = job.exitcode == 0
        if not finished:
            print(log, file=sys.stderr)
        return {
            "struck": struck,
            "seconds": seconds,
            "hung": hung,
            "left": len(left),
            "restarted": "Restart" in log,
            "state": finished and result.summary["state_sha256"],
            "rounds": [record["round"] for record in result.rounds],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    # In one process, which also compiles and imports all that the trials need.
    with tempfile.TemporaryDirectory() as scratch:
        expected = fedrt.run(**SETTINGS, workers=0, out=scratch).summary["state_sha256"]
    span, draws, tally = trial(0, 0, None)["seconds"], random.Random(options.seed), Counter()
    while tally["trials"] < options.trials:
        delay, rank = draws.uniform(0, span), draws.randrange(RANKS)
        how = draws.choice([signal.SIGKILL, signal.SIGSTOP])
        found = trial(delay, rank, how)
        if not found["struck"]:
            span = delay
            continue
        whole = found["rounds"] == list(range(1, SETTINGS["rounds"] + 1))
        same = found["state"] == expected and whole
        tally.update(["trials", f"{how.name} to {'a worker' if rank else 'the coordinator'}"])
        tally.update(identical=int(same), hangs=int(found["hung"]), processes_left=found["left"])
        tally.update(restarts=int(found["restarted"]))
        outcome = "identical" if same else "DIFFERENT"
        print(
            f"{tally['trials']}: {how.name} to rank {rank} at {delay:.2f} s: {outcome}", flush=True
        )
    result = {"format_version": 1, "seed": options.seed} | dict(sorted(tally.items()))
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    print(result)
    sys.exit(bool(tally["identical"] < options.trials or tally["hangs"] + tally["processes_left"]))


if __name__ == "__main__":
    main()
