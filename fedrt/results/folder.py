"""The files of one run."""

import csv
import hashlib
import io
import itertools
import json
import secrets
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import tomli_w
from torch import nn

from fedrt.base import locks
from fedrt.base.errors import InputError
from fedrt.base.options import Options
from fedrt.results.files import atomic, finite, guard_cell, to_json
from fedrt.results.metrics import CLIENT_COLUMNS, METRIC_COLUMNS
from fedrt.results.stored import DIVERGED, StoredRun, resume_command
from fedrt.results.versions import FORMAT_VERSION

RUNS = Path("runs")
LOCK, SECRET, STOP = ".lock", "privacy.secret", "stop.json"
LOCK_FILES = {LOCK, LOCK + locks.LEASE}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def create(out: Path | None, label: str) -> "RunFolder":
        """Never takes a folder that holds anything."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
        names = (RUNS / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        for path in [out.expanduser()] if out else names:
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                if not out or not path.is_dir() or {f.name for f in path.iterdir()} - LOCK_FILES:
                    continue
            except OSError as error:
                raise InputError(
                    f"Cannot make {path}: {error.strerror}. Set out=FOLDER."
                ) from error
            return RunFolder(path)
        command = RunFolder(path).resume_command
        hint = f", or go on with: {command}" if (path / "config.toml").exists() else "."
        raise InputError(f"{out} exists, and is never overwritten. Set out to a new folder{hint}")

    @property
    def resume_command(self) -> str:
        return resume_command(self.path)

    def lock(self, part: str = "", seconds: float = 0) -> AbstractContextManager[object]:
        return locks.hold(self.path / f"{LOCK}{part}", f"writing {self.path}", seconds)

    def keep_to_owner(self) -> None:
        try:
            self.path.chmod(0o700)
        except OSError as error:
            raise InputError(
                f"A private run's folder must be its owner's alone, and {self.path} cannot be "
                f"made so: {error.strerror}. Set out to a folder of your own."
            ) from error

    def secret(self, done: int) -> bytes:
        """That of a private run's rounds after `done`. It is made at the first call."""
        stored = StoredRun(self.path)
        with stored.reading(SECRET) as path:
            fresh = {"after_round": max(done, len(stored.rounds)), "secret": secrets.token_hex(32)}
            kept: Any = json.loads(path.read_bytes()) if path.exists() else fresh
            lost, secret = kept["after_round"] > done, bytes.fromhex(kept["secret"])
        if lost:
            raise InputError(
                f"{self.path} has no checkpoint of round {kept['after_round']}, and the secret "
                "behind its noise is deleted. Training those rounds again would spend their "
                "budget twice, so start a new run."
            )
        with atomic(path) as file:
            Path(file.name).chmod(0o600)
            file.write(to_json(kept))
        return secret

    def write_config(self, config: Options) -> None:
        settings = config.model_dump(mode="json")
        with atomic(self.path / "config.toml") as file:
            tomli_w.dump(_for_toml(config, settings), file)

    def begin(self, config: Options, records: Iterable[dict[str, Any]]) -> None:
        """Takes the folder back to a checkpoint's records. Without a summary it is unfinished."""
        for name in ("summary.json", DIVERGED):
            (self.path / name).unlink(missing_ok=True)
        self.write_config(config)
        with atomic(self.path / "rounds.jsonl") as file:
            file.writelines(map(to_json, records))

    def append(self, record: dict[str, Any]) -> None:
        locks.require_held()
        with (self.path / "rounds.jsonl").open("ab", buffering=0) as file:
            line, length = to_json(record), file.tell()
            if file.write(line) < len(line):
                file.truncate(length)
                raise OSError(0, "No space left on device")

    def write_divergence(self, round: int) -> None:
        with atomic(self.path / DIVERGED) as file:
            file.write(to_json({"round": round}))

    def request_stop(self, round: int) -> None:
        """It outlasts a restart, even of a whole script, which would otherwise train on."""
        with atomic(self.path / STOP) as file:
            file.write(to_json({"round": round}))

    def stop_request(self) -> int | None:
        with StoredRun(self.path).reading(STOP) as path:
            return int(json.loads(path.read_bytes())["round"]) if path.exists() else None

    def withdraw_stop(self) -> None:
        """Once it has been carried out."""
        if StoredRun(self.path).finished:
            (self.path / STOP).unlink()

    def write_transform(self, transform: dict[str, Any]) -> None:
        with atomic(self.path / "transform.json") as file:
            file.write(to_json({"format_version": FORMAT_VERSION} | transform, indent=2))

    def write_model(self, module: nn.Module) -> str:
        """Returns the file's SHA-256."""
        return save_module(module, self.path / "model.safetensors")

    def write_clients(self, metrics: Iterable[str], rows: Iterable[dict[str, Any]]) -> None:
        further = (pattern.format(name) for name in metrics for pattern in METRIC_COLUMNS)
        columns = list(dict.fromkeys([*CLIENT_COLUMNS, *further]))
        with atomic(self.path / "clients.csv") as file:
            text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
            writer = csv.DictWriter(text, columns)
            writer.writeheader()
            for row in map(finite, rows):
                lists = {key: json.dumps(own) for key, own in row.items() if isinstance(own, list)}
                writer.writerow(row | lists | {"name": guard_cell(row["name"])})
            text.detach()

    def write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        """This ends the run, and nothing may then tell its noise."""
        (self.path / SECRET).unlink(missing_ok=True)
        written: dict[str, Any] = finite({"format_version": FORMAT_VERSION} | summary)
        with atomic(self.path / "summary.json") as file:
            file.write(to_json(written, indent=2))
        return written


def serialize(module: nn.Module) -> bytes:
    # Copies, because safetensors refuses tied weights.
    tensors = {name: t.cpu().contiguous().clone() for name, t in module.state_dict().items()}
    return safetensors.torch.save(tensors)


def save_module(module: nn.Module, path: Path) -> str:
    data = serialize(module)
    with atomic(path) as file:
        file.write(data)
    return hashlib.sha256(data).hexdigest()


def _for_toml(options: Options, settings: dict[str, Any], top: bool = True) -> dict[str, Any]:
    """TOML has no null: it is left out, or written as "none" where it overrides something."""
    table: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(section := getattr(options, key), Options):
            table[key] = _for_toml(section, value, top=False)
        elif value is not None:
            table[key] = value
        elif not top and key in options.model_fields_set:
            table[key] = "none"
    return table
