"""Seconds a round in fedrt, a plain PyTorch loop, pfl-research and Flower, on the same cores.

    python benchmarks/speed.py gfl1 tiny_mlp --cifar10 cifar10.npz --mnist mnist.npz

A call runs every contender once on each workload, adds the rounds to the results file, and prints
the table of all that the file holds. Call it several times to interleave the contenders. Without
a path, a workload runs on random data of the same shape, and the table says so.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedrt.launcher.prepare import load_job
from fedrt.results.hardware import describe_hardware

HERE = Path(__file__).parent
FORMAT_VERSION = 1
SHAPES = {"cifar10": (50_000, (32, 32, 3)), "mnist": (60_000, (28, 28))}
CORES = len(os.sched_getaffinity(0))
SGD = {"local.batch_size": 10, "local.lr": 0.01, "local.momentum": 0.9}
TINY = SGD | {"partition": "iid", "cohort": 50, "local.epochs": 1}


@dataclass(frozen=True)
class Workload:
    data: str
    settings: dict
    test_size: int = 10_000
    flower: bool = False
    clock: bool = False


# The first round warms up, and is not timed.
WORKLOADS = {
    "gfl1": Workload(
        "cifar10",
        SGD
        | {"model": "lenet5", "model.init": "fedzoo", "clients": 100, "cohort": 10, "rounds": 4}
        | {"partition": "label_skew", "partition.classes": 8, "local.epochs": 5},
        flower=True,
        clock=True,
    ),
    "tiny_lenet5": Workload(
        "cifar10", TINY | {"model": "lenet5", "clients": 1000, "rounds": 8}, clock=True
    ),
    "tiny_mlp": Workload("mnist", TINY | {"model": "mlp", "clients": 1200, "rounds": 11}),
    "mnist_cnn": Workload(
        "mnist",
        {"model": "cnn", "model.init": "fedbench", "partition": "iid", "clients": 300, "cohort": 4}
        | {"rounds": 3, "local.epochs": 2, "local.batch_size": 20, "local.lr": 0.00316228}
        | {"local.momentum": 0.9, "local.weight_decay": 1e-4, "local.clip": 20},
        test_size=1000,
    ),
    "resnet9": Workload(
        "cifar10",
        TINY | {"model": "resnet9", "clients": 1000, "cohort": 2, "rounds": 3},
        test_size=250,
    ),
}


def contenders(workload, device):
    """Each one's name, arguments to Python, and threads a process."""
    yield "fedrt", [script("fedrt")], CORES
    yield "fedrt, no compiler", [script("fedrt"), "engine.kernel=torch"], CORES
    yield "fedrt, sequential", [script("fedrt"), "engine=sequential"], CORES
    if workload.clock:
        yield "fedrt, devices=phones", [script("fedrt"), "devices=phones"], CORES
    yield "plain loop", [script("pytorch")], CORES
    if importlib.util.find_spec("pfl"):
        yield "pfl-research x1", [script("pfl")], CORES
        # Its processes need a GPU each. On a CPU, one a core and one for every two are tried.
        most = torch.cuda.device_count() if device == "cuda" else CORES
        most = min(most, workload.settings["cohort"])
        for count in sorted({most // 2, most} - {0, 1}):
            torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
            arguments = [*torchrun, f"--nproc-per-node={count}", script("pfl")]
            yield f"pfl-research x{count}", arguments, max(CORES // count, 1)
    if workload.flower and importlib.util.find_spec("flwr"):
        yield "Flower", [script("flower")], 1


def script(name):
    return str(HERE / "contenders" / f"with_{name}.py")


# Measuring


def measure(arguments, threads, settings):
    """Memory is sampled during the untimed round and after the last, since sampling takes time."""
    environment = os.environ | {"WORKLOAD": json.dumps(settings), "OMP_NUM_THREADS": str(threads)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "PFL_PYTORCH_DEVICE": settings["device"]}
    stamps, phases, memory, warm = [], [], [0], threading.Event()

    def watch():
        while not warm.wait(0.5):
            memory.append(memory_of(process.pid))

    with tempfile.TemporaryFile("w+") as errors:
        launched = time.time()
        pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen([sys.executable, *arguments], env=environment, **pipes) as process:
            threading.Thread(target=watch, daemon=True).start()
            for line in process.stdout:
                kind, _, rest = line.partition(" ")
                if kind == "SECONDS":
                    phases.append(json.loads(rest))
                elif kind == "ROUND":
                    stamp, accuracy = map(float, rest.split())
                    stamps.append(stamp)
                    warm.set()
                    if len(stamps) == settings["rounds"]:
                        memory.append(memory_of(process.pid))
        warm.set()
        if process.returncode or len(stamps) != settings["rounds"]:
            errors.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{errors.read()[-4000:]}")
    return {
        "seconds": np.diff(stamps).round(4).tolist(),
        "first_round_ends": round(stamps[0] - launched, 2),
        "accuracy": round(accuracy, 2),
        "memory": max(memory),
        "phases": [{name: round(value, 4) for name, value in own.items()} for own in phases[1:]],
    }


def memory_of(pid):
    """The proportional set size of a process and its descendants: shared pages count once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def memory_of_torch():
    command = [sys.executable, "-c", "import torch; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        size = memory_of(process.pid)
        process.communicate(b"\n")
    return size


def matmul_rate(device):
    """Floating-point operations a second in a large float32 product, at best.

    On a CPU, NumPy's BLAS is tried too: PyTorch's is far from the limit on some processors.
    """
    torch.set_num_threads(CORES)
    side = 8192 if device == "cuda" else 2048
    square, seconds = torch.rand(side, side, device=device), []
    for own in [square] * 10 + ([square.numpy()] * 10 if device == "cpu" else []):
        start = time.perf_counter()
        (own @ own)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def operations(settings):
    """Those of a mean round, if every convolution and linear layer were a dense product."""
    job = load_job([settings])
    model, pair = job.config.model.build(job.dataset), torch.zeros(2, *job.dataset.shape)
    with FlopCounterMode(display=False) as testing:
        outputs = model(pair)
    with FlopCounterMode(display=False) as backward:
        outputs.sum().backward()
    seen = len(job.dataset.train) / job.partition.clients * job.cohort * job.config.local.epochs
    forward = testing.get_total_flops() * (seen + len(job.dataset.test))
    return (forward + backward.get_total_flops() * seen) / 2


def write_data(workload, source, path):
    if source:
        arrays = dict(np.load(source))
    else:
        random, (size, shape) = np.random.default_rng(0), SHAPES[workload.data]
        arrays = {}
        for split, count in (("train", size), ("test", workload.test_size)):
            arrays[f"x_{split}"] = random.integers(0, 256, (count, *shape), np.uint8)
            arrays[f"y_{split}"] = random.integers(0, 10, count)
    arrays |= {name: arrays[name][: workload.test_size] for name in ("x_test", "y_test")}
    np.savez(path, **arrays)


def run(name, options, results):
    workload, source = WORKLOADS[name], getattr(options, WORKLOADS[name].data)
    label = name if source else f"{name} (random data)"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.npz")
        os.environ["FEDRT_CACHE"] = folder
        write_data(workload, source, path)
        settings = workload.settings | {"data": workload.data, "data.path": str(path)}
        settings |= {"device": options.device, "eval.clients": 0}
        record = results["workloads"].setdefault(label, {"runs": {}})
        record |= {"settings": workload.settings, "operations": operations(settings)}
        record["matmul_rate"] = max(record.get("matmul_rate", 0), matmul_rate(options.device))
        for contender, arguments, threads in contenders(workload, options.device):
            if options.only is None or contender in options.only:
                found = measure(arguments, threads, settings)
                print(label, contender, found["seconds"], file=sys.stderr)
                record["runs"].setdefault(contender, []).append(found)
                options.results.write_text(json.dumps(results) + "\n")


# Reporting


def table(results):
    yield (
        "| Workload | Contender | Seconds a round | Range | Against pfl-research | Accuracy "
        "| Memory, GB | Beyond torch | Launch, s | Of matmul rate |"
    )
    yield "|---" * 10 + "|"
    for label, record in results["workloads"].items():
        rounds = {n: [s for r in runs for s in r["seconds"]] for n, runs in record["runs"].items()}
        rival = min((median(own) for n, own in rounds.items() if "pfl" in n), default=None)
        for name, runs in record["runs"].items():
            seconds, memory = median(rounds[name]), max(own["memory"] for own in runs)
            cells = (
                label,
                name,
                f"{seconds:.3f}",
                f"{min(rounds[name]):.2f} to {max(rounds[name]):.2f}",
                f"{rival / seconds:.2f}x" if rival else "",
                f"{median(own['accuracy'] for own in runs):.1f}",
                f"{memory / 1e9:.2f}",
                f"{(memory - results['torch_memory']) / 1e9:.2f}",
                f"{median(own['first_round_ends'] for own in runs):.1f}",
                f"{record['operations'] / seconds / record['matmul_rate']:.0%}",
            )
            yield f"| {' | '.join(cells)} |"


def phase_table(results):
    """Means, since a checkpoint falls only in some rounds."""
    names = ("compute", "evaluate", "transfer", "aggregate", "wait", "checkpoint")
    yield f"| Workload | Contender | {' | '.join(name.title() for name in names)} |"
    yield "|---" * (2 + len(names)) + "|"
    for label, record in results["workloads"].items():
        for name in ("fedrt", "fedrt, devices=phones"):
            if rounds := [own for run in record["runs"].get(name, ()) for own in run["phases"]]:
                total = sum(own["total"] for own in rounds)
                shares = (f"{sum(own[phase] for own in rounds) / total:.1%}" for phase in names)
                yield f"| {label} | {name} | {' | '.join(shares)} |"


def setting(device):
    versions = {}
    for name in ("torch", "pfl", "flwr", "ray"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {"device": device, "hardware": describe_hardware(device == "cuda"), "versions": versions}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    for data in SHAPES:
        parser.add_argument(f"--{data}", type=Path, help="with x_train, y_train, x_test, y_test")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="as the table names them")
    parser.add_argument("--results", type=Path, default=HERE / "results" / "speed.json")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"{', '.join(unknown)}: the workloads are {', '.join(WORKLOADS)}")
    for path in (getattr(options, data) for data in SHAPES):
        if path and not path.is_file():
            parser.error(f"there is no file {path}")

    results = json.loads(options.results.read_text()) if options.results.exists() else None
    if options.workloads:
        here = setting(options.device)
        if results and results["setting"] != here:
            parser.error(f"{options.results} is from another machine or device; pass --results")
        results = results or {"format_version": FORMAT_VERSION, "setting": here, "workloads": {}}
        results["torch_memory"] = results.get("torch_memory") or memory_of_torch()
    elif not results:
        parser.error(f"{options.results} does not exist yet; name a workload")
    for name in options.workloads:
        run(name, options, results)
    print(*table(results), "", *phase_table(results), sep="\n")


if __name__ == "__main__":
    main()
