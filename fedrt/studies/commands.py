"""What `fedrt sweep`, `report` and `advise` do with their words. Only training imports torch."""

import os
import shlex
import sys
from pathlib import Path

from fedrt.base.errors import InputError, RunError, unknown
from fedrt.base.toml import Layer
from fedrt.launcher.settings import parse_words
from fedrt.studies.grid import descriptions, split_values
from fedrt.studies.keys import counted, printable

REPORT_KEYS = ("out", "format", "metric", "target", "select", "baseline")


def sweep_command(words: list[str]) -> None:
    if not words:
        print("Give a grid, such as algorithm=fedavg,fedprox seed=0..2, a file, or one of these:")
        print(*(f"  {name}: {text}" for name, text in descriptions().items()), sep="\n")
        return
    from fedrt.studies.running import Sweep

    source, layer = _parse(words)
    dry_run, force, quiet = (_flag(layer, key) for key in ("dry_run", "force", "quiet"))
    out, select = layer.pop("out", None), _listed(layer, "select")
    metric = layer.pop("metric", None)
    pace = layer.pop("parallel", None), layer.pop("shard", "0/1")
    axes = {key: _axis(key, word) for key, word in layer.items()}
    sweep = Sweep.of(source, axes, out, select, *pace, metric)
    if dry_run:
        print(sweep.describe())
        return
    failures = sweep.run(force, quiet)
    command = f"fedrt report {shlex.quote(str(sweep.out))} out=report.html"
    command += f" metric={shlex.quote(sweep.metric)}" if sweep.metric else ""
    report = sweep.report() if sweep.shard.count == 1 else None
    if report and not quiet:
        print()
        report.show()
        print(f"For plots and more: {command}")
    elif not quiet:
        print(f"Once every shard has ended: {command}")
    if failures:
        raise RunError(
            f"{counted(len(failures), 'run')} failed; {sweep.out / 'sweep.json'} has the causes. "
            "The same command tries again."
        )


def report_command(words: list[str]) -> None:
    from fedrt.studies.reporting import SUFFIXES, destinations, report

    folders = [w for w in words if Path(w).is_dir() or not ("=" in w or w.startswith("-"))]
    _, layer = _parse([word for word in words if word not in folders])
    if strange := [key for key in layer if key not in REPORT_KEYS]:
        raise unknown("key", strange[0], REPORT_KEYS)
    printed = [name for name in SUFFIXES if name != "pdf"]
    if (format := layer.get("format", "terminal").lower()) not in ("terminal", *printed):
        raise unknown("format", format, ["terminal", *printed])
    outs = _listed(layer, "out")
    for out in outs:
        destinations(out)
    metric, target, baseline = map(layer.get, ("metric", "target", "baseline"))
    select = _listed(layer, "select")
    made = report(*folders, metric=metric, target=target, select=select, baseline=baseline)
    if format == "terminal":
        made.show()
    else:
        sys.stdout.buffer.write(made.render(format))
        sys.stdout.flush()
        for warning in made.warnings if format == "csv" else ():
            print(f"Warning: {printable(warning)}", file=sys.stderr)
    for file in made.save(*outs):
        print(f"Wrote {file}", file=sys.stdout if format == "terminal" else sys.stderr)


def advise_command(words: list[str]) -> None:
    from fedrt.studies import advice

    source, layer = _parse(words)
    if _flag(layer, "measure"):
        print(advice.from_runs(source, layer))
        return
    answer = advice.from_tables(source, layer)
    print(answer)
    if answer.outside or answer.approach is None:
        print("To find out by training FedAvg, FedAvg+FT and Local, add measure=true.")


def _parse(words: list[str]) -> tuple[str | None, Layer]:
    if split := next((word for word in words[:-1] if word.endswith(",")), None):
        raise InputError(f"'{split}' ends in a comma. Write a,b,c without spaces.")
    source, layer = parse_words(words)
    return source, {key if "." in key else key.lower(): word for key, word in layer.items()}


def _axis(key: str, word: str) -> list[object]:
    """A path that exists is one value, whatever it holds."""
    return [word] if "," in word and os.access(word, os.F_OK) else list(split_values(key, word))


def _listed(layer: Layer, key: str) -> list[str]:
    return [str(word) for word in split_values(key, layer.pop(key))] if key in layer else []


def _flag(layer: Layer, key: str) -> bool:
    if (word := layer.pop(key, "false").lower()) not in ("true", "false"):
        raise InputError(f"{key}={word} is impossible. Write {key}=true.")
    return bool(word == "true")
