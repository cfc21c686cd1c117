import json
import os

import numpy as np
import pytest

import fedrt
from fedrt.studies.progress import Progress, Task, UnderWay

TINY = {"model": "linear", "clients": 4, "rounds": 2, "workers": 0, "engine": "sequential"}
TINY |= {"local.epochs": 1, "local.steps": 4}
WORDS = [f"{key}={value}" for key, value in TINY.items()]
METHOD = """
import os
from pathlib import Path

import fedrt


class Fragile(fedrt.FedAvg):
    def server(self, fed):
        with Path("visits").open("a") as file:
            print(fed.round, os.getppid(), file=file)
        if fed.round == 2 and Path("trouble").exists():
            raise (KeyboardInterrupt if Path("trouble").read_text() else ValueError)("on purpose")
        super().server(fed)
"""


@pytest.fixture
def fragile(tmp_path):
    (tmp_path / "fragile.py").write_text(METHOD)
    return "fragile.py:Fragile"


def visits(tmp_path):
    return [
        tuple(map(int, line.split())) for line in (tmp_path / "visits").read_text().splitlines()
    ]


def test_methods_under_one_seed_share_partition_initial_model_and_cohorts(runs):
    settings = TINY | {"partition": "dirichlet", "cohort": 2, "rounds": 3, "local.lr": 0}
    methods = ["fedavg", "fedprox", "ditto"]
    report = fedrt.sweep(algorithm=methods, seed=[0, 1], out=runs, quiet=True, **settings)
    seen = {0: set(), 1: set()}
    for record in report.runs:
        result = fedrt.load(record["folder"])
        # With a learning rate of 0, the final model is the initial one.
        traits = (
            result.summary["model_sha256"],
            str([client["class_counts"] for client in result.clients]),
            str([round["clients"] for round in result.rounds]),
        )
        seen[record["seed"]].add(traits)
    assert len(report.runs) == 6
    (first,), (second,) = seen.values()
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_a_sweep_gives_the_same_run_as_fedrt_run_and_both_rows_of_fine_tuning(runs, tmp_path):
    report = fedrt.sweep(algorithm=["fedavg", "fedavg+ft"], out=runs, quiet=True, **TINY)
    rows = {record["method"]: record for record in report.runs}
    assert rows["FedAvg"]["folder"] == rows["FedAvg+FT"]["folder"]
    for method, epochs in (("FedAvg", 0), ("FedAvg+FT", 1)):
        alone = fedrt.run(out=tmp_path / method, finetune={"epochs": epochs}, quiet=True, **TINY)
        for figure in ("personalized_accuracy", "fairness_std"):
            assert rows[method][figure] == pytest.approx(alone.summary[figure], abs=1e-9)


def test_finished_runs_are_skipped_as_the_grid_grows(fedrt_command, fragile, tmp_path):
    assert fedrt_command("sweep", f"algorithm={fragile}", *WORDS)[0] == 0
    status, out, _ = fedrt_command("sweep", f"algorithm={fragile}", "local.lr=0.1,0.2", *WORDS)
    assert status == 0
    assert "1 finished, 1 to go" in out
    assert [round for round, _ in visits(tmp_path)] == [1, 2, 1, 2]

    (tmp_path / "fragile.py").write_text(METHOD + "# An edit\n")
    status, _, error = fedrt_command("sweep", f"algorithm={fragile}", *WORDS)
    assert (status, "the code in fragile.py" in error) == (2, True)
    assert fedrt_command("sweep", f"algorithm={fragile}", "force=true", *WORDS)[0] == 0


def test_a_run_that_was_extended_does_not_stand_for_its_old_length(fedrt_command, tmp_path):
    assert fedrt_command("sweep", "out=s", *WORDS)[0] == 0
    (folder,) = tmp_path.glob("s/fedavg*")
    fedrt.resume(folder, rounds=3, quiet=True)
    status, _, error = fedrt_command("sweep", "out=s", *WORDS)
    assert (status, "has rounds=3, not 2" in error) == (2, True)


def test_a_sweep_goes_past_a_failure_and_later_resumes_it(fedrt_command, fragile, tmp_path):
    words = ["sweep", f"algorithm={fragile},fedavg", "checkpoint.every=1", "out=s", *WORDS]
    (tmp_path / "trouble").write_text("")
    status, out, error = fedrt_command(*words)
    assert (status, "1 run failed" in error) == (1, True)
    assert "on purpose" in out
    report = fedrt.report("s")
    assert [row["method"] for row in report.rows] == ["FedAvg"]
    assert "on purpose" in report.warnings[0]

    (tmp_path / "trouble").write_text("interrupt")
    status, _, error = fedrt_command(*words)
    assert (status, "The same command goes on" in error) == (130, True)

    (tmp_path / "trouble").unlink()
    assert fedrt_command(*words)[0] == 0
    assert [round for round, _ in visits(tmp_path)] == [1, 2, 2, 2]
    hashes = {fedrt.load(run["folder"]).summary["model_sha256"] for run in fedrt.report("s").runs}
    assert len(hashes) == 1
    assert json.loads((tmp_path / "s" / "sweep.json").read_text())["failures"] == {}


def test_ranks_are_forked_from_the_sweeps_own_process(fragile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = os.getpid()

    # A class that exists only here reaches no fresh interpreter.
    class Here(fedrt.FedAvg):
        def server(self, fed):
            assert os.getppid() == parent
            super().server(fed)

    report = fedrt.sweep(algorithm=Here, seed=range(2), quiet=True, **TINY | {"workers": 1})
    assert [(row["method"], row["seeds"]) for row in report.rows] == [("Here", 2)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cohort=2,5"], "cohort=5 is more than"),
        (["model=linear,lenet5"], "model=lenet5"),
        (["local.lr=0.1,0.2", "select=local.lr"], "partition.validation=0.2"),
        (["local.lr=0.1,0.2", "select=lr"], "Choose from: local.lr"),
        (["seed=0,", "1"], "without spaces"),
    ],
)
def test_the_whole_grid_is_checked_before_the_first_run(fedrt_command, tmp_path, words, message):
    status, _, error = fedrt_command("sweep", *WORDS, *words)
    assert (status, message in error) == (2, True), error
    assert not list(tmp_path.iterdir())


def test_a_search_goes_by_validation_data_even_when_the_test_data_disagrees(tmp_path, capsys):
    # The test labels are the opposite of the training labels, so learning nothing tests best.
    inputs = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
    labels = (inputs[:, 0] > 0).astype(int)
    np.savez(tmp_path / "d.npz", x_train=inputs, y_train=labels, x_test=inputs, y_test=1 - labels)
    settings = TINY | {"data.path": tmp_path / "d.npz", "partition.validation": 0.3}
    out = tmp_path / "s"
    report = fedrt.sweep(local={"lr": [0.0, 1.0]}, select="local.lr", out=out, **settings)
    (tried,) = report.comparison.settings[0].searches
    idle, learning = (row.spread("global_accuracy").mean for row in tried.candidates)
    assert idle > learning
    assert [run["local.lr"] for run in report.runs] == [1.0]
    assert [run["local.lr"] for run in fedrt.report(out).runs] == [1.0]
    assert "global" not in capsys.readouterr().out


def test_time_left_goes_by_each_methods_own_pace():
    methods = ("slow", "quick", "slow", "new")
    tasks = {place: Task("", method, 10, 0, 1.0) for place, method in enumerate(methods)}
    for lanes in (1, 2):
        progress = Progress(tasks, True, lanes)
        assert progress.seconds_left(0) is None
        progress.seconds["quick"], progress.costs["quick"] = 10, 10
        progress.running[0] = UnderWay(began=0, spent=5)
        # Half of a slow run took 20 s: 20 s more, then 10 and 40, and 10 rounds at 30 s in 15.
        assert progress.seconds_left(20) == pytest.approx((20 + 10 + 40 + 20) / lanes)
