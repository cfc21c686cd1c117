import csv
import hashlib
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedrt
from fedrt.algorithms.fedprox import FedProx
from fedrt.launcher.prepare import load_job
from fedrt.launcher.shipping import Shipment
from fedrt.results.versions import migrate_record
from tests.support import constant_clients


def test_own_objects_across_processes_and_the_files_they_leave(train):
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))

    inputs = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(1) > 0).long()
    data = TensorDataset(inputs[:300], labels[:300]), TensorDataset(inputs[300:], labels[300:])
    result = train(algorithm=FedProx(mu=0.1), model=Net, data=data, rounds=5, clients=3, workers=2)

    module = Net()
    module.load_state_dict(safetensors.torch.load_file(result.folder / "model.safetensors"))
    hits = int((module(inputs[300:]).argmax(1) == labels[300:]).sum())
    assert hits == result.rounds[-1]["accuracy"] > 90
    digest = hashlib.sha256((result.folder / "model.safetensors").read_bytes()).hexdigest()
    assert (result.summary["model_sha256"], result.config["algorithm"]["mu"]) == (digest, 0.1)
    assert [record["round"] for record in result.rounds] == [1, 2, 3, 4, 5]
    assert [(row["train_size"], row["rounds"]) for row in result.clients] == [(100, 5)] * 3
    with pytest.raises(fedrt.InputError, match="was passed from Python"):
        fedrt.resume(result.folder)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_callers_process_is_left_as_it_was(train, workers):
    def snapshot():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            (torch.tensor(1e-40) * 1).item(),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            threading.active_count(),
        )

    before = snapshot()
    train(algorithm="ditto", model="linear", rounds=1, workers=workers, engine={"threads": 2})
    assert snapshot() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_on_round_runs_in_the_callers_process(train, workers):
    seen = []
    result = train(on_round=seen.append, workers=workers, **constant_clients(1, 1) | {"rounds": 3})
    assert seen == result.rounds


def test_a_clients_name_stays_text_in_the_table(train):
    inputs, labels = np.zeros((20, 2), np.float32), np.arange(20) % 2
    names = np.repeat(["=1+1", 'a,"b"'], 10)
    result = train(data={"x_train": inputs, "y_train": labels, "client_train": names}, rounds=1)
    with (result.folder / "clients.csv").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=1+1", 'a,"b"']


SCRIPT = """
import numpy as np, torch, fedrt
from fedrt.launcher import processes

class Halved(fedrt.Rule):
    def loss(self, batch, output):
        return output.loss / 2

class Mine(fedrt.FedAvg):
    scale: float = 1.0
    async def train(self, device, model):
        return await device.train(model * self.scale, Halved())

print("started")
inputs = np.random.default_rng(0).normal(size=(4000, 8)).astype("float32")
settings = dict(algorithm=Mine(scale=0.9), model=lambda: torch.nn.Linear(8, 2), loss="own.py:loss")
settings |= dict(data=(inputs, inputs[:, 0] > 0), rounds=1, quiet=True, engine={"threads": 1})
processes.ready_to_fork = lambda threads: False
for workers in (0, 1):
    summary = fedrt.run(workers=workers, **settings).summary
    print(summary["state_sha256"], summary["identity"])
"""


def test_ranks_that_are_not_forked_get_a_scripts_objects_without_running_it_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "own.py").write_text("from torch.nn.functional import cross_entropy as loss")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    started, alone, spawned = printed.splitlines()
    assert (started, alone) == ("started", spawned)
    assert "code:Mine" in spawned


def test_a_method_from_a_file_reaches_a_new_process_and_a_lock_is_refused(tmp_path):
    method = f"{Path(__file__).parents[2] / 'examples' / 'feddyn.py'}:FedDyn"
    shipment = pickle.dumps(Shipment.of(load_job([{"algorithm": method}])))
    opening = "import pickle, sys; print(pickle.load(sys.stdin.buffer).open().config.algorithm)"
    assert b"alpha=0.01" in subprocess.check_output([sys.executable, "-c", opening], input=shipment)
    lock = threading.Lock()
    with pytest.raises(fedrt.InputError, match="cannot reach the workers"):
        Shipment.of(load_job([{"loss": lambda outputs, labels: lock and outputs.mean()}]))


def test_a_run_that_is_refused_in_round_1_leaves_no_folder(train, tmp_path):
    with pytest.raises(fedrt.InputError, match="aggregation=median"):
        train(algorithm="feddf", aggregation="median", model="linear", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_default_models_options_are_accepted(train):
    tokens = np.arange(240).reshape(40, 6) % 5
    settings = {"rounds": 1, "data.vocabulary": 5, "model.embedding_width": 3}
    result = train(data={"x_train": tokens, "y_train": tokens[:, 0] % 2}, **settings)
    assert next(result.model().parameters()).shape == (5, 3)


def test_a_method_cannot_overwrite_a_recorded_figure(train):
    class Boasting(fedrt.FedAvg):
        def server(self, fed):
            fed.record(accuracy=100)

    with pytest.raises(fedrt.RunError, match="cannot set 'accuracy'"):
        train(algorithm=Boasting, **constant_clients(1))


def test_a_method_of_format_1_may_record_metrics(train):
    class Recording(fedrt.FedAvg):
        def server(self, fed):
            fed.record(metrics={"accuracy": -1})

    (new,) = train(algorithm=Recording, rounds=1, model="linear").rounds
    old = migrate_record({"accuracy": new["accuracy"], "test_loss": 1, "metrics": {"accuracy": -1}})
    for record in (new, old):
        assert record["metrics"] == {"accuracy": new["accuracy"]}
        assert record["recorded_metrics"] == {"accuracy": -1}


@pytest.mark.parametrize("name", ["train_size", "evaluation", "validation_auc"])
def test_a_metric_cannot_take_the_place_of_another_figure(train, name):
    def metric(outputs, labels):
        return 1

    metric.__name__ = metric.__qualname__ = name
    with pytest.raises(fedrt.InputError, match=f"use '{name}' already"):
        train(eval={"metrics": [metric, "auc"]})


CELL = """
RATE = {rate}
def scaled(update):
    return update {operator} RATE if "a" in {{"a", "b"}} else None
class Mine(fedrt.FedAvg):
    def server(self, fed):
        fed.model += scaled(fed.ask(self.client, fed.sample(), model=fed.model)["update"])
"""


def test_an_edit_in_a_notebook_is_noticed_and_running_a_cell_again_is_none(train, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)

    def define(before="", rate=1, operator="*"):
        names = {"__name__": "__main__", "fedrt": fedrt}
        exec(before + CELL.format(rate=rate, operator=operator), names)
        return names["Mine"]

    folder = train(algorithm=define(), model="linear", rounds=1).folder
    for edited in (define(rate=2), define(operator="/")):
        with pytest.raises(fedrt.InputError, match="changed: the code in Mine"):
            fedrt.resume(folder, algorithm=edited, rounds=2)
    again = fedrt.resume(folder, algorithm=define("# moved\n"), rounds=2, quiet=True)
    assert len(again.rounds) == 2


def test_natural_clients_go_by_their_names(train):
    inputs, names = np.ones((40, 1), np.float32), np.repeat(["North", "South"], 20)
    data = {"x_train": inputs, "y_train": (names == "South").astype(int), "client_train": names}
    result = train(algorithm="local", data=data, model="linear", rounds=3, local={"lr": 1})
    guesses = [result.personal_model(own)(torch.ones(1, 1)).argmax() for own in ("North", "South")]
    assert guesses == [0, 1]
    with pytest.raises(fedrt.InputError, match="Did you mean 'North'"):
        result.personal_model("north")
    assert "| South | 4 | 100.00 |" in fedrt.report(result.folder).render("markdown").decode()


def test_a_first_run_with_its_imports_leaves_the_callers_random_state(tmp_path):
    script = (
        "import random, torch, fedrt\nbefore = random.getstate()\n"
        "fedrt.run(model='linear', rounds=1, workers=0, quiet=True)\n"
        "assert random.getstate() == before"
    )
    cold = os.environ | {"FEDRT_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=cold, check=True)
