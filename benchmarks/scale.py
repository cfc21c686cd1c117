"""Measures how cost follows the population, the stored state, the cohort and the workers.

    python benchmarks/scale.py               # the parts that have no result yet
    python benchmarks/scale.py cohort state  # these parts, again

Each part writes its figures and a plot to benchmarks/results/scale/. All but `state` and
`endurance` are timings, and need two idle cores. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import resource
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import psutil

from fedrt import run
from fedrt.results.folder import RunFolder
from fedrt.results.hardware import describe_hardware

RESULTS = Path(__file__).parent / "results" / "scale"
MODES = ("per_client", "pooled")
# Ten million devices that each take one step, so that the runtime's own costs stand out.
LIGHT = {"data": "synthetic", "data.examples": 16, "clients": 10**7, "local.epochs": 1}
LIGHT |= {"eval.every": 0, "eval.window": 1, "eval.clients": 10, "workers": 2}

Row = dict[str, Any]


@dataclass(frozen=True)
class Measured:
    rounds: list[Row]
    """The records of the rounds that were probed, each with the ranks' use of the machine."""
    summary: Row
    start_seconds: float
    """From the call to the start of round 1."""
    peak_mb: float
    """Of the largest process, from the start to the end of the final evaluation."""

    def typical(self, unit: str, kind: str) -> float:
        """The median over the rounds but the first, which warms up."""
        return median(record[unit][kind] for record in self.rounds[1:])

    def cpu_seconds(self, ranks: str) -> float:
        """A round's share of what these ranks used after the first round."""
        first, last = self.rounds[0], self.rounds[-1]
        return (last[ranks]["cpu"] - first[ranks]["cpu"]) / (last["round"] - first["round"])


def measure(settings: Row, cores: list[int] | None = None, every: int = 1) -> Measured:
    return measure_together([(settings, cores)], every)[0]


def measure_together(runs: list[tuple[Row, list[int] | None]], every: int = 1) -> list[Measured]:
    """Each run has a process of its own, forked so that imports are neither timed nor repeated."""
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("fork")) as pool:
        started = [pool.submit(_run, settings, cores, every) for settings, cores in runs]
        return [future.result() for future in started]


def _run(settings: Row, cores: list[int] | None, every: int) -> Measured:
    if cores:
        os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as scratch:
        log, launcher, called = Path(scratch, "probes"), psutil.Process(), time.time()

        def probe(folder: RunFolder, record: Row) -> None:
            """Runs in the coordinator, between two rounds."""
            if record["round"] > 1 and record["round"] % every:
                return
            own = psutil.Process()
            record |= {"at": time.time(), "coordinator": _usage([own])}
            record["workers"] = _usage([rank for rank in launcher.children() if rank != own])
            if port := settings.get("metrics.port"):
                _scrape(port)
            with log.open("a") as file:
                print(json.dumps(record | {"clients": len(record["clients"])}), file=file)

        options = {key: value for key, value in settings.items() if key != "preset"}
        options |= {"quiet": True, "out": Path(scratch, "run")}
        with mock.patch.object(RunFolder, "append", probe):
            summary = run(settings.get("preset"), **options).summary
        rounds = [json.loads(line) for line in log.read_text().splitlines()]
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in whose) * 1024 / 1e6
    return Measured(rounds, summary, rounds[0]["at"] - rounds[0]["seconds"]["total"] - called, peak)


def _usage(processes: list[psutil.Process]) -> Row:
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return {
        "memory_mb": sum(process.memory_info().rss for process in processes) / 1e6,
        "peak_mb": sum(int(text.split("VmHWM:")[1].split()[0]) for text in statuses) * 1024 / 1e6,
        "threads": sum(process.num_threads() for process in processes),
        "files": sum(process.num_fds() for process in processes),
        "cpu": sum(sum(process.cpu_times()[:2]) for process in processes),
    }


def _scrape(port: int) -> None:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    if b"fedrt_planned_rounds " not in connection.getresponse().read():
        raise RuntimeError("The metrics page is empty.")
    connection.close()


def _gfl1() -> Row:
    """The preset's work in a round, on random pixels in the shape of CIFAR-10."""
    rng = np.random.default_rng(0)
    part = rng.integers(256, size=(10_000, 3, 32, 32), dtype=np.uint8), np.arange(10_000) % 10
    settings = {"preset": "gfl1", "data": (part, part), "partition": "resample"}
    return settings | {"partition.examples": 500, "eval.clients": 0, "engine.threads": 1}


def population() -> list[Row]:
    """Seconds a round and peak memory at 10,000,000 devices should be within 1.2 times 1,000's."""
    sources = {
        "synthetic": {"data": "synthetic", "data.examples": 100},
        "resampled digits": {"partition": "resample", "partition.examples": 100},
    }
    rows = []
    for name, source in sources.items():
        for clients in (10**3, 10**5, 10**7):
            measured = measure(source | {"clients": clients, "cohort": 100, "rounds": 12})
            closing = measured.summary["final_evaluation"]["seconds"]["total"]
            rows.append(
                {
                    "series": name,
                    "devices": clients,
                    "seconds_a_round": measured.typical("seconds", "total"),
                    "peak_mb": measured.peak_mb,
                    "start_seconds": measured.start_seconds,
                    "final_evaluation_seconds": closing,
                }
            )
    return rows


def state() -> list[Row]:
    """Memory should stay level while stored state grows to ten times the cache."""
    rows, cache_mb = [], 100
    for algorithm in ("scaffold", "ditto"):
        settings = {"algorithm": algorithm, "cohort": 200, "rounds": 24, "state.cache_mb": cache_mb}
        stored = 0.0
        for record in measure(LIGHT | settings).rounds:
            # Among ten million devices hardly any comes back, so state that moves is new state.
            stored += record["bytes"]["state"] / 1e6
            memory = {f"{who}_mb": record[who]["memory_mb"] for who in ("coordinator", "workers")}
            rows.append({"series": algorithm, "state_over_cache": stored / cache_mb} | memory)
    return rows


def cohort() -> list[Row]:
    """Time should be linear, the coordinator's memory level, and with `pooled` its traffic too."""
    rows = []
    for mode in MODES:
        for size, rounds in ((100, 12), (1000, 4), (10_000, 2)):
            measured = measure(LIGHT | {"transfer": mode, "cohort": size, "rounds": rounds})
            # The last round has a test and a checkpoint besides.
            seconds = median(
                own["total"] - own["evaluate"] - own["checkpoint"]
                for own in (record["seconds"] for record in measured.rounds[1:])
            )
            rows.append(
                {
                    "series": mode,
                    "cohort": size,
                    "seconds_a_round": seconds,
                    "coordinator_peak_mb": measured.rounds[-1]["coordinator"]["peak_mb"],
                    "tensor_mb": measured.rounds[0]["bytes"]["tensor"] / 1e6,
                    "control_mb": measured.rounds[0]["bytes"]["control"] / 1e6,
                }
            )
    return rows


def workers() -> list[Row]:
    """Two workers on two cores should be 1.8 times as fast as one on one."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    one = _gfl1() | {"rounds": 4, "workers": 1}
    ways = {
        "one worker, one core": [(one, [first])],
        "two workers, two cores": [(one | {"workers": 2}, [first, second])],
        # What the machine itself allows, as its cores may share a cache or an arithmetic unit.
        "two separate runs, a core each": [(one, [first]), (one, [second])],
    }
    rows = []
    for repeat in range(1, 8):
        for name, runs in ways.items():
            rate = sum(1 / own.typical("seconds", "total") for own in measure_together(runs))
            rows.append({"series": name, "repeat": repeat, "rounds_a_second": rate})
    return rows


def endurance() -> list[Row]:
    """Over 5,000 rounds with metrics on, memory, threads and open files should level off."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tiny = {"model": "linear", "clients": 10, "cohort": 2, "rounds": 5000, "eval.every": 1}
    return [
        {"series": who, "round": record["round"]}
        | {kind: record[who][kind] for kind in ("memory_mb", "threads", "files")}
        for record in measure(LIGHT | tiny | {"metrics.port": port}, every=250).rounds
        for who in ("coordinator", "workers")
    ]


def coordinator() -> list[Row]:
    """Fits the coordinator's processor time to what it handles, and projects where it saturates."""
    from scipy.optimize import nnls

    gfl1 = _gfl1() | {"workers": 2, "eval.every": 0, "eval.window": 1, "engine.stack": 5}
    loads = {
        "linear, stacks of 1": LIGHT | {"model": "linear", "cohort": 100, "engine.stack": 1},
        "linear, stacks of 50": LIGHT | {"model": "linear", "cohort": 1000, "engine.stack": 50},
        "mlp, stacks of 2": LIGHT | {"cohort": 200, "engine.stack": 2},
        "mlp, stacks of 20": LIGHT | {"cohort": 400, "engine.stack": 20},
        "gfl1, stacks of 5": gfl1 | {"cohort": 20},
    }
    rows = []
    for mode in MODES:
        found = []
        for name, load in loads.items():
            measured = measure(load | {"transfer": mode, "rounds": 6, "checkpoint.every": 0})
            # The last round has a test besides.
            measured.rounds.pop()
            found.append(
                {
                    "series": mode,
                    "load": name,
                    "messages": 2 * load["cohort"] // load["engine.stack"],
                    "clients": load["cohort"],
                    "tensor_mb": measured.typical("bytes", "tensor") / 1e6,
                    "coordinator_ms": 1e3 * measured.cpu_seconds("coordinator"),
                    "workers_ms": 1e3 * measured.cpu_seconds("workers"),
                }
            )
        work = np.array([[row["messages"], row["clients"], row["tensor_mb"]] for row in found])
        spent = np.array([row["coordinator_ms"] for row in found])
        # By relative error, so that small loads count as much as large ones.
        costs = nnls(work / spent[:, None], np.ones(len(found)))[0]
        fit = dict(zip(("ms_a_message", "ms_a_client", "ms_a_mb"), costs.tolist(), strict=True))
        for row, fitted in zip(found, (work @ costs).tolist(), strict=True):
            projected = {"fitted_ms": fitted, "projected_workers": row["workers_ms"] / fitted}
            rows.append(row | fit | projected)
    return rows


@dataclass(frozen=True)
class Part:
    measure: Callable[[], list[Row]]
    x: str
    panels: tuple[str, ...]
    logarithmic: tuple[str, ...] = ()


PARTS = {
    "population": Part(
        population, "devices", ("seconds_a_round", "peak_mb", "start_seconds"), ("devices",)
    ),
    "state": Part(state, "state_over_cache", ("coordinator_mb", "workers_mb")),
    "cohort": Part(
        cohort,
        "cohort",
        ("seconds_a_round", "coordinator_peak_mb", "tensor_mb", "control_mb"),
        ("cohort", "seconds_a_round", "tensor_mb", "control_mb"),
    ),
    "workers": Part(workers, "repeat", ("rounds_a_second",)),
    "endurance": Part(endurance, "round", ("memory_mb", "threads", "files")),
    "coordinator": Part(coordinator, "load", ("projected_workers",), ("projected_workers",)),
}


def plot(part: Part, rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(3.2 * len(part.panels), 8), 3.2), layout="constrained")
    panels = figure.subplots(1, len(part.panels), squeeze=False)[0]
    for axes, y in zip(panels, part.panels, strict=True):
        for series in dict.fromkeys(row["series"] for row in rows):
            points = [(row[part.x], row[y]) for row in rows if row["series"] == series]
            style = "o" if isinstance(points[0][0], str) else ".-"
            axes.plot(*zip(*points, strict=True), style, label=series)
        axes.set(xlabel=_words(part.x), ylabel=_words(y))
        if part.x in part.logarithmic:
            axes.set_xscale("log")
        if y in part.logarithmic:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.2 * max(row[y] for row in rows))
        axes.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(path, dpi=100)


def _words(key: str) -> str:
    return key.replace("_mb", " (MB)").replace("_", " ")


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(PARTS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    missing = [name for name in PARTS if not (options.out / f"{name}.json").exists()]
    # What a first run compiles or imports on demand should fall on no measurement.
    for warm_up in ({}, LIGHT):
        with tempfile.TemporaryDirectory() as scratch:
            brief = {"workers": 1, "cohort": 2, "rounds": 1, "eval.clients": 0}
            run(**warm_up | brief, quiet=True, out=scratch)
    for name in options.parts or missing:
        print(f"{name}: {PARTS[name].measure.__doc__}", flush=True)
        rows = [{key: _rounded(row[key]) for key in row} for row in PARTS[name].measure()]
        for row in rows:
            print("  " + ", ".join(f"{key} {value}" for key, value in row.items()))
        result = {"format_version": 1, "hardware": describe_hardware(False), "rows": rows}
        (options.out / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        plot(PARTS[name], rows, options.out / f"{name}.png")


if __name__ == "__main__":
    main()
