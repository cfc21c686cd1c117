"""Reruns FedZoo-Bench and FedBench as resumable sweeps, and writes docs/reproduction.md.

Stop it at any time: the same command goes on. Each finished run updates its study's file in
benchmarks/results/ and the page. A dataset that is in no --data folder is downloaded, except that
traffic and time are measured on random data where FEMNIST or Sent140 is missing.
"""

import argparse
import dataclasses
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

from reproduction import document, results, sources
from reproduction.studies import DEFAULT, STUDIES

from fedrt.base.errors import InputError, RunError, unknown
from fedrt.launcher.settings import under
from fedrt.studies.grid import Axes, Grid, split_values
from fedrt.studies.keys import INCIDENTAL, show
from fedrt.studies.plan import Point

HERE = Path(__file__).parent
# These choose among a study's runs, as does a part of any of its axes. Any other setting makes it
# another study, which counts as cut down.
NARROWING = ("algorithm", "seed")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="STUDY | key=value")
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        default=[],
        help="a folder with cifar10.npz, mnist.npz, cifar100-sample.npz or plays.txt; may repeat",
    )
    parser.add_argument("--list", action="store_true", help="show the studies and run nothing")
    parser.add_argument("--document", action="store_true", help="only write the page")
    parser.add_argument(
        "--again", action="store_true", help="discard these runs first, as after mending a method"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs", "reproduction"))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "reproduction.md")
    options = parser.parse_intermixed_args(arguments)

    names = [word for word in options.words if "=" not in word]
    pairs = (word.split("=", 1) for word in options.words if "=" in word)
    given: Axes = {key: split_values(key, word) for key, word in pairs}
    if strange := [name for name in names if name not in STUDIES]:
        raise unknown("study", strange[0], STUDIES)
    if missing := [folder for folder in options.data if not folder.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Check --data.")
    if options.again and not names:
        raise InputError("--again discards runs, so name the studies that it is for.")
    if options.document:
        write_page(options)
        return 0
    names = names or list(STUDIES if options.list else DEFAULT)
    return int(sum(run_study(name, given, options) for name in names) > 0)


def run_study(name: str, given: Axes, options: argparse.Namespace) -> int:
    """Returns the number of runs that failed, other than by diverging."""
    from reproduction import collect

    from fedrt.studies.running import Sweep

    study = STUDIES[name]
    own: Axes = {k: v if isinstance(v, list) else [v] for k, v in study.settings.items()}
    source = sources.find(study, options.data, options.runs / ".data")
    fixed = {key: [value] for key, value in (source.settings | {"preset": study.preset}).items()}
    sweep = Sweep.of(study.sweep, fixed | own | given, options.runs)
    when = "" if name in DEFAULT else ", only when named"
    print(f"{name} ({source.label}{when}): {sweep.describe().splitlines()[-1]}", flush=True)
    if options.list:
        return 0

    axes = Grid.of(study.sweep, fixed | own).axes
    altered = {
        key: values
        for key, values in given.items()
        if key not in NARROWING
        and not under(key, INCIDENTAL)
        and not {*map(show, values)} <= {*map(show, axes.get(key, []))}
    }
    shown = {k: v for k, v in (own | altered).items() if not under(k, INCIDENTAL)}
    head = {
        "study": name,
        "table": study.table,
        "preset": study.preset,
        "variant": study.variant,
        "scale": "random" if not source.real else "cut" if altered else study.scale,
        "data": source.label,
        "changes": [f"{key}={','.join(map(show, values))}" for key, values in shown.items()],
    }
    path = results.path_of(options.results, name)
    saved: dict[str, Any] = head | {"planned": 0, "machines": [], "failures": {}, "records": []}
    if path.exists():
        saved = results.read_study(path)
        if any(saved[key] != value for key, value in head.items()):
            raise InputError(f"{path} is from other settings. Delete it, or set --results.")

    # Of the whole study, however this call narrows it.
    planned = len(Sweep.of(study.sweep, fixed | own | altered, options.runs).points)

    def save() -> None:
        finished = len({record["run"] for record in saved["records"]})
        saved["planned"] = max(planned, finished)
        results.write_study(path, saved)
        write_page(options)

    def add(point: Point, records: list[results.Record]) -> None:
        fresh = [record | {"run": point.digest()} for record in records]
        replaced = {_identity(record) for record in fresh}
        saved["records"] = [r for r in saved["records"] if _identity(r) not in replaced] + fresh
        saved["failures"].pop(point.label, None)

    def keep(folder: Path) -> None:
        add(sweep.points[folder], collect.records_of(folder, study.table))
        saved["machines"] = sorted({*saved["machines"], collect.machine_of(folder)})
        save()

    if options.again:
        digests = {point.digest() for point in sweep.points.values()}
        saved["records"] = [record for record in saved["records"] if record["run"] not in digests]
        for folder in filter(Path.exists, sweep.points):
            shutil.rmtree(folder)
        save()
    # Studies share runs, and a stop can fall between a run's end and its record.
    recorded = {record["run"] for record in saved["records"]}
    for folder, point in sweep.points.items():
        if (folder / "summary.json").exists() and point.digest() not in recorded:
            keep(folder)
    # A run whose record is kept and whose folder is gone, as on another machine, is not repeated.
    recorded = {record["run"] for record in saved["records"]}
    open_points = {f: p for f, p in sweep.points.items() if p.digest() not in recorded}
    failures = dataclasses.replace(sweep, points=open_points).run(on_finish=keep)
    broken = {}
    for run, cause in failures.items():
        folder = sweep.out / run
        if records := collect.records_of_failure(folder, study.table):
            add(sweep.points[folder], records)
        else:
            broken[sweep.points[folder].label] = cause.splitlines()[-1].replace(str(folder), "RUN")
    saved["failures"] |= broken
    save()
    return len(broken)


def write_page(options: argparse.Namespace) -> None:
    options.page.write_text(document.render(results.read_all(options.results)), "utf-8")


def _identity(record: results.Record) -> tuple[Any, ...]:
    return tuple(map(record.get, ("method", "seed", "partition", "level", "epochs", "sample_rate")))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (InputError, RunError, KeyboardInterrupt) as error:
        print(f"reproduce: {str(error) or 'Interrupted.'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
