"""What each command does with its words."""

from pathlib import Path

from fedrt.base.errors import InputError
from fedrt.launcher import torchrun
from fedrt.launcher.listing import print_listing
from fedrt.launcher.prepare import load_job
from fedrt.launcher.result import Result
from fedrt.launcher.settings import parse_words, read_source
from fedrt.launcher.start import saved_layers, start
from fedrt.partitions import report
from fedrt.results.folder import RunFolder, save_module


def run_command(words: list[str]) -> None:
    with torchrun.together():
        source, layer = parse_words(words)
        layers = [read_source(source) if source else {}, layer]
    start(layers)


def resume_command(words: list[str]) -> None:
    folder, layer = parse_words(words)
    if folder is None:
        raise InputError("Name the run to go on with: fedrt resume RUN_DIR")
    force = layer.pop("force", "false").lower()
    if force not in ("true", "false"):
        raise InputError(f"force={force} is impossible. Write force=true.")
    layers = saved_layers(Path(folder), layer, shared=True)
    start(layers, None, RunFolder(Path(folder)), force == "true")


def export_command(words: list[str]) -> None:
    folder, layer = parse_words(words)
    word, out = layer.pop("client", ""), Path(layer.pop("out", ""))
    client = int(word) if word.isdecimal() else str(word)
    if folder is None or not word or not out.name:
        raise InputError("Write: fedrt export RUN_DIR client=N out=FILE.safetensors")
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"Cannot write {out}. Set out to a new file in a folder that exists.")
    saved_layers(Path(folder), layer)
    save_module(Result(Path(folder), layer).personal_model(client), out)
    print(f"Saved the model of client {client} as {out}")


def partition_command(words: list[str]) -> None:
    source, layer = parse_words(words)
    plot, save = layer.pop("plot", None), layer.pop("save", None)
    job = load_job([read_source(source) if source else {}, layer])
    print(*job.dataset.notes, report.describe(job.partition, job.labelled), sep="\n")
    if plot:
        report.draw(job.partition, job.labelled, Path(plot))
        print(f"Drew {plot}")
    if save:
        report.save(job.partition, job.dataset, Path(save))
        print(f"Saved. To use it: partition=saved partition.path={save}")


def list_command(words: list[str]) -> None:
    print_listing(words)
