import csv
import hashlib
import random
import signal
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedrt
from fedrt.algorithms.fedprox import FedProx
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
