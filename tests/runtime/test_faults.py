"""Ranks are forked from the test's process, so they inherit what a test has patched."""

import errno
import itertools
import json
import math
import os
import signal
import sys
import time

import psutil
import pytest
import torch.distributed as dist

import fedrt
from fedrt import FedAvg, InputError, Mean, RunError
from fedrt.engine.engine import Engine
from fedrt.results.folder import RunFolder
from fedrt.runtime import checkpoints, ranks
from fedrt.runtime.folding import Fold
from fedrt.runtime.store import Store
from tests.support import constant_clients, final, hashes, without_costs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

STATEFUL = {
    "algorithm": "scaffold",
    "model": "linear",
    "rounds": 5,
    "clients": 6,
    "cohort": 4,
    "local": {"epochs": 1, "batch_size": 64},
    "engine": {"stack": 2},
    "checkpoint": {"every": 1},
}
# From a step to the rank that takes it, the function that does, and the call that goes wrong.
STEPS = {
    "start": (2, ranks, "link_tensors", 1),
    "download": (1, ranks, "expect", 6),
    "training": (2, Engine, "train", 5),
    "upload": (1, ranks, "send_buffers", 6),
    "aggregation": (0, Fold, "add", 10),
    "checkpoint": (0, checkpoints, "_write", 3),
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fedrt.run(workers=0, quiet=True, out=tmp_path_factory.mktemp("unbroken"), **STATEFUL)


def sabotage(monkeypatch, step, how, marker):
    """The rank signals itself, once in all attempts if there is a `marker` to remember it."""
    rank, owner, name, call = STEPS[step]
    original, calls = getattr(owner, name), itertools.count(1)

    def broken(*args):
        own = dist.get_rank() if dist.is_initialized() else args[2].meeting.rank
        if own == rank and next(calls) == call and not (marker and marker.exists()):
            if marker:
                marker.touch()
            if step == "checkpoint":
                args[0].write(checkpoints.MAGIC + b"1\nhalf a file")
                args[0].flush()
            os.kill(os.getpid(), how)
        return original(*args)

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize(
    ("step", "how"),
    [
        *((step, signal.SIGKILL) for step in STEPS),
        ("upload", signal.SIGSTOP),
        ("aggregation", signal.SIGSTOP),
    ],
)
def test_a_broken_rank_costs_no_bit(train, unbroken, monkeypatch, tmp_path, capfd, step, how):
    before = set(psutil.Process().children())
    sabotage(monkeypatch, step, how, tmp_path / "broken")
    result = train(workers=2, faults={"timeout": 2 if how == signal.SIGSTOP else 30}, **STATEFUL)
    assert "Restart 1 of 3" in capfd.readouterr().err
    assert hashes(result) == hashes(unbroken)
    assert without_costs(result.rounds) == without_costs(unbroken.rounds)
    assert result.clients == unbroken.clients
    assert set(psutil.Process().children()) <= before
    assert not list(result.folder.rglob("*.partial"))


@pytest.mark.parametrize(("rank", "call"), [(0, "isend"), (0, "irecv"), (2, "broadcast")])
def test_a_broken_transfer_is_not_blamed_on_the_method(train, monkeypatch, tmp_path, rank, call):
    """The transfer may fail before anything else has noticed the lost peer."""
    original, calls, marker = getattr(dist, call), itertools.count(1), tmp_path / "broken"

    def failing(*args, **kwargs):
        if dist.get_rank() == rank and next(calls) == 5 and not marker.exists():
            marker.touch()
            raise RuntimeError("Connection reset by peer")
        return original(*args, **kwargs)

    monkeypatch.setattr(dist, call, failing)
    seen = []
    settings = STATEFUL | {"transfer": "pooled", "checkpoint": {"every": 2}}
    train(workers=2, on_round=lambda record: seen.append(record["round"]), **settings)
    assert marker.exists()
    assert seen == [1, 2, 3, 4, 5]


def test_restarts_are_bounded_and_the_run_can_go_on(train, unbroken, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        sabotage(patch, "start", signal.SIGKILL, None)
        with pytest.raises(RunError, match=r"Rank 2 .* used up. To go on: fedrt resume"):
            train(workers=2, faults={"restarts": 1}, out=tmp_path / "out", **STATEFUL)
    assert hashes(fedrt.resume(tmp_path / "out", workers=0, quiet=True)) == hashes(unbroken)


def test_a_slow_client_is_not_a_dead_one(train):
    class Slow(FedAvg):
        async def train(self, device, model):
            deadline = time.monotonic() + 3
            while time.monotonic() < deadline:
                time.sleep(0.5)
            return await device.train(model)

    faults = {"timeout": 1.5, "restarts": 0}
    assert train(algorithm=Slow, workers=1, faults=faults, **constant_clients(1)).rounds


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_users_code_shows_its_place_and_is_not_retried(train, tmp_path, workers):
    class Failing(FedAvg):
        async def train(self, device, model):
            if (device.round, device.id) == (2, 1):
                with (tmp_path / "tries").open("a") as file:
                    file.write("x")
                raise ZeroDivisionError("my mistake")
            return await device.train(model)

    before = set(psutil.Process().children())
    with pytest.raises(RunError, match="Round 2 failed on client 1") as caught:
        train(algorithm=Failing, workers=workers, **constant_clients(1, 1) | {"rounds": 3})
    assert 'raise ZeroDivisionError("my mistake")' in str(caught.value)
    assert "driver.py" not in str(caught.value)
    assert (tmp_path / "tries").read_text() == "x"
    assert set(psutil.Process().children()) <= before


class Poisoned(FedAvg):
    """Client i adds i + 1. In round 2 the `bad` ones return `poison`."""

    bad: tuple[int, ...]
    poison: str = "nan"

    async def client(self, device, model):
        device.state["visits"] = device.state.get("visits", 0) + 1
        spoilt = device.round == 2 and device.id in self.bad
        amount = float(self.poison) if spoilt else device.id + 1
        return {"update": Mean(model.zeros() + amount * device.state["visits"])}


@pytest.mark.parametrize("poison", ["nan", "inf"])
def test_a_bad_number_stops_the_run_and_the_checkpoint_survives(train, tmp_path, poison):
    settings = constant_clients(1, 1, 1) | {"rounds": 3, "checkpoint": {"every": 1}}
    method, out = Poisoned(bad=(2,), poison=poison), tmp_path / "out"
    with pytest.raises(RunError, match="Client 2 returned NaN or infinity in round 2"):
        train(algorithm=method, out=out, **settings)
    objects = {name: settings[name] for name in ("data", "model")} | {"algorithm": Poisoned}
    result = fedrt.resume(out, faults={"nonfinite": "drop"}, quiet=True, **objects)
    # Round 3 is only the second visit of client 2, whose state was dropped with its update.
    assert final(result).item() == pytest.approx(2 + (2 + 4) / 2 + (3 + 6 + 6) / 3)
    assert [record.get("dropped") for record in result.rounds] == [None, [2], None]


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
def test_a_round_without_contributors_changes_nothing(train, transfer):
    settings = constant_clients(1, 1) | {"rounds": 2, "faults": {"nonfinite": "drop"}}
    result = train(algorithm=Poisoned(bad=(0, 1)), transfer=transfer, **settings)
    assert final(result).item() == 1.5
    assert (result.rounds[1]["train_loss"], result.rounds[1]["dropped"]) == (None, [0, 1])


def test_result_files_are_valid_json_when_the_loss_overflows(train):
    class Exploding(FedAvg):
        def server(self, fed):
            fed.model += 1e38
            fed.record(odd=[math.nan])

    def refuse(constant):
        raise AssertionError(constant)

    folder = train(algorithm=Exploding, **constant_clients(1)).folder
    record = json.loads((folder / "rounds.jsonl").read_text(), parse_constant=refuse)
    summary = json.loads((folder / "summary.json").read_text(), parse_constant=refuse)
    assert (record["test_loss"], record["odd"], summary["final_loss"]) == (None, [None], None)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (checkpoints, "_write", 4),
        (RunFolder, "append", 3),
        (RunFolder, "write_summary", 1),
        (Store, "_write_to_disk", 30),
    ],
)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_is_named_and_nothing_is_lost(
    train, unbroken, monkeypatch, tmp_path, owner, name, call, code
):
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*args):
        if next(calls) >= call:
            raise OSError(code, os.strerror(code))
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises(RunError, match=f"^Cannot write to .*{os.strerror(code)}.*fedrt resume"):
            train(out=tmp_path / "out", state={"cache_mb": 0}, **STATEFUL)
    result = fedrt.resume(tmp_path / "out", quiet=True)
    assert hashes(result) == hashes(unbroken)
    assert without_costs(result.rounds) == without_costs(unbroken.rounds)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_refused(train):
    folder = train(**STATEFUL | {"rounds": 1}).folder
    (folder / ".lock").unlink(missing_ok=True)
    folder.chmod(0o555)
    with pytest.raises(InputError, match="Make it writable"):
        fedrt.resume(folder, rounds=2)
    folder.chmod(0o755)
    assert len(fedrt.resume(folder, rounds=2, quiet=True).rounds) == 2
