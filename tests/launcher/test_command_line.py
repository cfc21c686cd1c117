import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import fedrt
from fedrt.launcher import start
from tests.support import alive, command, hashes, until

ENDLESS = ["run", "model=linear", "workers=2", "rounds=100000", "checkpoint.every=1", "quiet=true"]


def test_help_does_not_import_torch():
    words = [sys.executable, "-X", "importtime", "-m", "fedrt", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "fedrt run" in done.stdout
    assert "fedrt.launcher.cli" in done.stderr
    assert " torch" not in done.stderr


def test_with_no_options_it_learns_the_digits_across_processes(tmp_path):
    process = command("run", cwd=tmp_path)
    printed, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["global_accuracy"] > 90
    for expected in ("rank 1: worker", "round 30/30", "accuracy: global", "traffic: ", "seconds: "):
        assert expected in printed
    assert not {"\r", "\x1b"} & set(printed)
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("rnu", "Did you mean 'run'"),
        ("run algorithm=fedporx", "Did you mean 'fedprox'"),
        ("run data.path=missing.npz", "missing.npz"),
        ("run model=missing.py:Net", "missing.py"),
        ("run loss=hinge", "Unknown loss"),
        ("run cohort=11", "cohort=11 is more than the 10 clients"),
        ("run clients=100000000", "partition=resample"),
        ("run algorithm=fedbn model=mlp", "has none"),
        ("run devices=missing.csv", "missing.csv"),
        ("run out=/dev/null/run", "Cannot make"),
        ("resume nowhere", "not a run folder"),
        ("list method", "Did you mean 'methods'"),
    ],
)
def test_bad_input_exits_with_2_before_any_worker(
    fedrt_command, monkeypatch, tmp_path, words, complaint
):
    monkeypatch.setattr(start, "launch", lambda *_: pytest.fail("workers were started"))
    status, _, errors = fedrt_command(*words.split())
    assert (status, errors.count("\n")) == (2, 1)
    assert complaint in errors
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_never_overwritten(fedrt_command, tmp_path):
    words = ["run", "model=linear", "rounds=1", "workers=0", "out=my run"]
    assert fedrt_command(*words)[0] == 0
    before = (tmp_path / "my run" / "summary.json").read_bytes()
    status, _, errors = fedrt_command(*words)
    assert status == 2
    assert "fedrt resume 'my run'" in errors
    assert (tmp_path / "my run" / "summary.json").read_bytes() == before


def test_a_users_own_model_loss_and_method_from_files(fedrt_command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, fedrt\n"
        "def Net(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
        "def loss(logits, labels): return torch.nn.functional.cross_entropy(logits, labels)\n"
        "class Broken(fedrt.FedAvg):\n"
        "    async def train(self, device, model): return {}['key']\n"
    )
    words = ["run", "model=mine.py:Net", "loss=mine.py:loss", "rounds=3", "workers=0"]
    assert fedrt_command(*words, "out=good")[0] == 0
    assert fedrt.load("good").summary["final_accuracy"] > 80
    status, _, errors = fedrt_command(*words, "algorithm=mine.py:Broken")
    assert status == 1
    assert 'mine.py", line 5' in errors


def test_the_listing_shows_parts_with_their_options(fedrt_command):
    status, printed, _ = fedrt_command("list")
    assert status == 0
    for expected in (
        "algorithm.mu=0.001",
        "Li et al.",
        "partition.alpha",
        "compression=topk",
        "gfl1",
    ):
        assert expected in printed
    assert "local.lr=0.1" in fedrt_command("list", "options")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="uses process groups")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_every_process_and_the_run_goes_on(train, tmp_path, how):
    out = tmp_path / "out"
    process = command(*ENDLESS, f"out={out}")
    try:
        until(lambda: (out / "rounds.jsonl").exists() and len(fedrt.load(out).rounds) > 1)
        ranks = psutil.Process(process.pid).children()
        assert len(ranks) == 3
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
        errors = process.communicate(timeout=20)[1]
        until(lambda: not any(map(alive, ranks)), seconds=10)
    finally:
        process.kill()
    if how != signal.SIGKILL:
        assert process.returncode == 130
        assert errors == f"fedrt: Interrupted. To go on: fedrt resume {out}\n"
    rounds = len(fedrt.load(out).rounds) + 1
    resumed = fedrt.resume(out, rounds=rounds, workers=0, quiet=True)
    assert hashes(resumed) == hashes(train(out / "config.toml"))
