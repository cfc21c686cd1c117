"""Several runs at once, and several commands on one sweep."""

import json
import os
import signal

import psutil
import pytest

import fedrt
from fedrt.launcher.placement import Host
from fedrt.studies.division import Demand, divide
from tests import pretend
from tests.support import alive, command, hashes, until

pytestmark = pytest.mark.skipif(Host.here("cpu").quota < 2, reason="Needs two cores.")
SMALL = {"model": "mlp_bn", "partition": "dirichlet", "clients": 6, "rounds": 2, "local.steps": 3}
WORDS = [f"{key}={value}" for key, value in SMALL.items()]
METHOD = """
import json, os, signal, time
from pathlib import Path

import fedrt


class Watched(fedrt.FedAvg):
    def server(self, fed):
        place = [sorted(os.sched_getaffinity(0)), os.environ["CUDA_VISIBLE_DEVICES"]]
        Path(f"at-{os.getpid()}").write_text(json.dumps(place))
        while fed.round == 2 and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            time.sleep(0.01)
        if fed.round == 2 and Path("crash").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        super().server(fed)
"""


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "watched.py").write_text(METHOD)
    return ["sweep", "algorithm=watched.py:Watched", "seed=0..1", "checkpoint.every=1", *WORDS]


def bits(folder):
    return {run.name: hashes(fedrt.load(run)) for run in folder.glob("*-*")}


def places(folder):
    return sorted(json.loads(file.read_text()) for file in folder.glob("at-*"))


@pytest.mark.parametrize(
    "settings", [{}, {"workers": 0}, {"transfer": "pooled"}], ids=["default", "threads", "pooled"]
)
def test_the_bits_are_a_serial_sweep_s(tmp_path, monkeypatch, settings):
    monkeypatch.delenv("OMP_NUM_THREADS")

    class Mine(fedrt.FedAvg):
        pass

    for parallel in (1, 2):
        grid = {"algorithm": [Mine, "scaffold"], "seed": [0, 1]} | SMALL | settings
        fedrt.sweep(out=tmp_path / str(parallel), parallel=parallel, quiet=True, **grid)
    assert len(bits(tmp_path / "1")) == 4
    assert bits(tmp_path / "1") == bits(tmp_path / "2")


def test_seconds_from_a_shared_machine_are_in_no_report(runs):
    fedrt.sweep(algorithm=["fedavg", "ditto"], seed=0, out=runs, quiet=True, workers=0, **SMALL)

    class Diverges(fedrt.FedAvg):
        def server(self, fed):
            fed.model *= float("nan") if fed.round == 2 else 1
            super().server(fed)

    grid = {"algorithm": ["fedavg", "fedprox", Diverges], "seed": [0, 1]}
    fedrt.sweep(**grid, out=runs, quiet=True, parallel=2, workers=0, **SMALL)
    report = fedrt.report(runs, target=1)
    timed = {(run["method"], run["seed"]) for run in report.runs if run.get("seconds")}
    assert timed == {("FedAvg", 0), ("Ditto", 0)}
    assert {(r["method"], r["seed"]) for r in report.rounds if "seconds_total" in r} == timed
    (row,) = (row for row in report.rows if row["method"] == "FedProx")
    assert {row[key] for key in row if key.startswith("seconds")} == {None}
    assert any("shared a machine: FedAvg, FedProx" in warning for warning in report.warnings)
    assert report.render("html")


def test_a_killed_sweep_leaves_no_process_and_goes_on(fedrt_command, watched, tmp_path):
    (tmp_path / "hold").touch()
    with command(*watched, "parallel=auto", "out=s", cwd=tmp_path) as sweep:
        try:
            until(lambda: len(list(tmp_path.glob("held-*"))) == 2)
            lanes = psutil.Process(sweep.pid).children(recursive=True)
        finally:
            os.kill(sweep.pid, signal.SIGKILL)
    until(lambda: not any(map(alive, lanes)))
    (first, _), (second, _) = places(tmp_path)
    assert set(first).isdisjoint(second)
    (tmp_path / "hold").unlink()
    assert fedrt_command(*watched, "out=s")[0] == fedrt_command(*watched, "out=serial")[0] == 0
    assert bits(tmp_path / "s") == bits(tmp_path / "serial")
    # Their first rounds were timed side by side.
    assert all(fedrt.load(run).summary["shared_machine"] for run in tmp_path.glob("s/*-*"))


def test_a_run_whose_process_dies_fails_alone(fedrt_command, watched, tmp_path):
    (tmp_path / "crash").touch()
    words = ["algorithm=watched.py:Watched,fedavg", "seed=0", "workers=0", "faults.restarts=1"]
    status, out, _ = fedrt_command(*watched, *words, "parallel=2", "out=s")
    assert (status, "Its process ended with SIGKILL" in out) == (1, True)
    assert len(places(tmp_path)) == 2
    assert [row["method"] for row in fedrt.report("s").rows] == ["FedAvg"]


def test_each_run_has_its_own_gpu_and_the_bits_of_one_on_both(watched, tmp_path):
    for parallel in (2, 1):
        words = *watched, f"parallel={parallel}", f"out={parallel}"
        sweep = command(*words, cwd=tmp_path, env=os.environ | pretend.environment(2))
        assert (sweep.communicate()[1], sweep.returncode) == ("", 0)
        if parallel == 2:
            assert sorted(gpus for _, gpus in places(tmp_path)) == pretend.visible(2).split(",")
    assert bits(tmp_path / "1") == bits(tmp_path / "2")


@pytest.mark.parametrize("indices", [(0, 1, 2), (1, 2, 3)])
def test_shards_make_up_the_sweep_however_they_are_counted(fedrt_command, tmp_path, indices):
    words = ["sweep", "algorithm=fedavg,fedprox", "seed=0..1", "workers=0", *WORDS]
    counts = []
    for index in indices:
        assert fedrt_command(*words, f"shard={index}/3", "out=s")[0] == 0
        counts.append(len(bits(tmp_path / "s")))
    assert counts == ([2, 3, 4] if indices[0] == 0 else [1, 2, 4])
    assert fedrt_command(*words, "out=whole")[0] == 0
    assert bits(tmp_path / "s") == bits(tmp_path / "whole")


def test_a_shard_reports_nothing_until_the_sweep_has_ended(runs):
    settings = SMALL | {"seed": [0, 1], "workers": 0, "out": runs, "quiet": True}
    empty, first, last = (fedrt.sweep(shard=f"{own}/3", **settings) for own in (2, 0, 1))
    assert (empty, first, last.rows[0]["seeds"]) == (None, None, 2)


def test_a_fixed_port_keeps_runs_apart():
    runs = [(Demand(1, {}, 1, None, 0, port=9100), 1.0)] * 4
    assert len(divide(None, runs)) == 1
    with pytest.raises(fedrt.InputError, match=r"metrics\.port=9100"):
        divide(2, runs)


def test_shards_run_at_once_but_none_twice(fedrt_command, watched, tmp_path):
    (tmp_path / "hold").touch()
    words = *watched, "workers=0", "out=s"
    shards = [command(*words, f"shard={index}/2", cwd=tmp_path) for index in (1, 2)]
    try:
        until(lambda: len(list(tmp_path.glob("held-*"))) == 2)
        others = [fedrt_command(*words, f"shard={own}") for own in ("0/2", "1/3", "1/1")]
    finally:
        (tmp_path / "hold").unlink()
    assert {(status, "Another process" in error) for status, _, error in others} == {(2, True)}
    assert [(shard.communicate()[1], shard.returncode) for shard in shards] == [("", 0)] * 2
    assert fedrt.report("s").rows[0]["seeds"] == 2


@pytest.mark.parametrize(
    "word", ["parallel=0", "parallel=all", "shard=3/2", "shard=1", "shard=0/0"]
)
def test_impossible_words_are_refused(fedrt_command, word):
    status, _, error = fedrt_command("sweep", "seed=0..1", word)
    assert (status, f"{word} is impossible" in error) == (2, True)


@pytest.mark.parametrize(
    ("runs", "stacks", "lanes", "gpus"), [(20, 1, 7, 1), (8, 8, 8, 1), (3, 8, 3, 2), (9, 1, 5, 1)]
)
def test_auto_takes_the_fewest_lanes_that_finish_soonest(monkeypatch, runs, stacks, lanes, gpus):
    """Twenty runs take three turns on seven GPUs as on eight."""
    monkeypatch.setattr(Host, "here", lambda _: Host("a", range(16), 16, 8))
    found = divide(None, [(Demand(1, {}, stacks, None, 1), 1.0)] * runs)
    assert (len(found), len(found[0].gpus)) == (lanes, gpus)
    assert len({gpu for lane in found for gpu in lane.gpus}) == lanes * gpus


def test_a_run_never_loses_the_gpus_that_its_bits_need(monkeypatch):
    monkeypatch.setattr(Host, "here", lambda _: Host("a", range(16), 16, 4))
    runs = [(Demand(1, {}, 4, workers=1, gpus=2), 1.0)] * 4
    assert len(divide(None, runs)) == 2
    with pytest.raises(fedrt.InputError, match=r"a run takes 2\. Set parallel=2"):
        divide(4, runs)
