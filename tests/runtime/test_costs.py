"""Arithmetic, simulated time and the traffic that lies outside the rounds."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fedrt
from fedrt import FedAvg, Mean, Rule, Weights
from fedrt.engine.effort import Effort, Pass
from fedrt.runtime import outliers
from fedrt.runtime.outliers import Sent
from tests.support import Vector, constant_clients

# 64 -> 8 -> 10: a product of m by n takes 2mn, and the first layer's input needs no gradient.
FIRST, SECOND = 2 * 64 * 8, 2 * 8 * 10
FORWARD, BACKWARD = FIRST + SECOND, FIRST + 2 * SECOND
STEP, BYTES, ROWS = FORWARD + BACKWARD, 4 * (65 * 8 + 9 * 10), 1433


def small():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))


SETTINGS = {"model": small, "partition": "dirichlet", "clients": 4, "rounds": 2, "local.epochs": 1}
ENGINES = [{"name": "sequential"}, {"kernel": "torch"}, {"name": "auto"}]


class OwnLoop(FedAvg):
    async def client(self, device, model):
        module = device.module(model)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for inputs, labels in device.batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
        return {"update": Mean(Weights.of(module, model.layout) - model)}


@pytest.mark.parametrize("engine", ENGINES, ids=["sequential", "torch", "auto"])
@pytest.mark.parametrize(
    ("method", "a_row"),
    [
        ({"algorithm": "fedavg"}, STEP),
        ({"algorithm": "ditto"}, 2 * STEP),
        ({"algorithm": "apfl"}, 2 * STEP),
        ({"algorithm": "moon", "model.projection": None}, STEP + 2 * FORWARD),
        ({"algorithm": "ifca", "algorithm.clusters": 3}, STEP + 3 * FORWARD),
        ({"algorithm": "pfedme", "algorithm.inner_steps": 3}, 3 * STEP),
        # The head alone needs one product backward; the body one through the head and its own.
        ({"algorithm": "fedrep"}, (FORWARD + SECOND) + (FORWARD + SECOND + FIRST)),
        ({"algorithm": OwnLoop}, STEP),
    ],
    ids=["fedavg", "ditto", "apfl", "moon", "ifca", "pfedme", "fedrep", "own loop"],
)
def test_flops_are_those_of_the_real_rows_on_every_engine(train, method, a_row, engine):
    result = train(engine=engine, **SETTINGS | method)
    assert [record["client_flops"] for record in result.rounds] == [ROWS * a_row] * 2
    assert (result.summary["client_flops"], result.summary["server_flops"]) == (2 * ROWS * a_row, 0)


def test_a_servers_own_training_is_not_the_clients(train):
    summary = train(algorithm="centralized", **SETTINGS).summary
    assert (summary["client_flops"], summary["server_flops"]) == (0, 2 * ROWS * STEP)


class Mixing(nn.Module):
    """Its cost grows with the square of the batch."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 10)

    def forward(self, inputs):
        rows = inputs.flatten(1)
        return self.out((rows @ rows.T).softmax(1) @ rows)


def convolutional():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


@pytest.mark.parametrize("model", [convolutional, Mixing])
def test_flops_equal_torchs_own_count_of_a_plain_loop(train, model):
    result = train(model=model, clients=1, rounds=1, local={"epochs": 1, "batch_size": 500})
    with FlopCounterMode(display=False) as counter:
        for rows in (500, 500, 433):
            model()(torch.zeros(rows, 1, 8, 8)).sum().backward()
    assert result.summary["client_flops"] == counter.get_total_flops()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTM(8, 5, batch_first=True), nn.Linear(5, 10)

    def forward(self, inputs):
        return self.out(self.cell(inputs[:, 0])[0][:, -1])


def test_a_fused_recurrence_is_not_free(train):
    engine = train(model=Recurrent, rounds=1, local={"steps": 1})._job.engine(torch.device("cpu"))
    effort = Effort()
    effort.add(Pass("", training=False), [7])
    assert engine.flops.of(effort) == 7 * (8 * 2 * 20 * (8 + 5) + 2 * 5 * 10)


class Twice(Rule):
    def step(self, batch, model):
        batch.predict(model)
        super().step(batch, model)
        super().step(batch, model)


class Costly(FedAvg):
    async def train(self, device, model):
        return await device.train(model, Twice())


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({}, 10 * 7),
        ({"charge": "steps"}, 10 * 3),
        ({"deadline_seconds": 30, "partial": True}, 4 * 7),
        ({"deadline_seconds": 7, "partial": True, "charge": "steps"}, 2 * 3),
    ],
)
def test_the_clock_charges_every_pass(train, tmp_path, options, seconds):
    (tmp_path / "devices.csv").write_text("step_seconds\n3\n")
    devices = {"name": str(tmp_path / "devices.csv"), **options}
    local = {"epochs": 1, "batch_size": 1}
    (record,) = train(algorithm=Costly, devices=devices, local=local, **constant_clients(10)).rounds
    assert (record["simulated_seconds"], record["discarded"]) == (pytest.approx(seconds), [])


def by_method(result):
    return {row["method"]: row for row in fedrt.report(result.folder).rows}


@pytest.mark.parametrize("evaluated", [4, 2])
def test_fine_tuning_pays_for_its_downloads_and_steps(train, evaluated):
    settings = SETTINGS | {"partition": "iid", "eval.clients": evaluated, "devices": "uniform"}
    rows = by_method(train(finetune={"epochs": 3}, **settings))
    base, tuned = rows["FedAvg"], rows["FedAvg+FT"]
    assert (base["bytes"], base["client_flops"]) == (16 * BYTES, 2 * ROWS * STEP)
    assert tuned["bytes"] == 20 * BYTES
    assert tuned["client_flops"] == pytest.approx(
        5 * ROWS * STEP, rel=0 if evaluated == 4 else 0.01
    )
    assert tuned["seconds"] > base["seconds"]
    # 3 epochs of 23 steps, the download at 50 Mbit/s, and the latency twice.
    extra = 69 * 0.02 + BYTES * 8 / 50e6 + 0.05
    assert tuned["simulated_seconds"] - base["simulated_seconds"] == pytest.approx(extra)


def test_training_inside_personal_is_paid_for_once(train):
    result = train(algorithm="perfedavg", finetune={"epochs": 1}, **SETTINGS)
    rows, rounds = by_method(result), result.summary["client_flops"]
    assert rows["Per-FedAvg"]["client_flops"] == rounds + 4 * 16 * STEP
    assert rows["Per-FedAvg+FT"]["client_flops"] == rounds + (4 * 16 + ROWS) * STEP
    assert rows["Per-FedAvg"]["bytes"] == rows["Per-FedAvg+FT"]["bytes"] == 20 * BYTES


@pytest.mark.parametrize(("code", "size"), [("none", 4000), ("fp16", 2000)])
def test_downloads_in_flight_at_the_end_are_booked(train, code, size):
    settings = constant_clients(*[1] * 8) | {"model": lambda: Vector(1000), "rounds": 3}
    settings |= {"algorithm": {"name": "fedbuff", "buffer": 2, "concurrency": 5}}
    compression = {"name": code} | ({"direction": "down"} if code != "none" else {})
    result = train(compression=compression, **settings)
    # Five start, and each of the six arrivals but the last is replaced.
    assert [own["bytes"]["payload_down"] for own in result.rounds] == [6 * size, 2 * size, 2 * size]
    assert sum(own["payload_down"] for own in result.clients) == 10 * size
    assert result.summary["bytes"]["payload_up"] == 6 * 4000


def test_a_running_job_warns_of_an_update_far_past_the_usual(train, capsys):
    attack = {"name": "sign_flip", "fraction": 0.1, "scale": 50}
    result = train(model="linear", rounds=1, attack=attack, quiet=False)
    (found,) = result.rounds[0]["outliers"]
    assert found["times"] == pytest.approx(50, rel=0.2)
    assert f"client {found['client']}'s update is {found['times']} times" in capsys.readouterr().out
    assert not any("outliers" in own for own in train(partition="quantity", rounds=5).rounds)


def test_the_usual_norm_allows_for_steps_small_rounds_and_convergence():
    rounds = [[(1, 5)], [(2, 5)], [(3, 5)], [(0.01, 5)] * 3, [(19, 5)], [(21, 5)], [(100, 50)]]
    memory, found = None, []
    for uploads in rounds:
        own, memory = outliers.find([Sent(0, *upload) for upload in uploads], memory)
        found.append([outlier["times"] for outlier in own])
    assert found == [[], [], [], [], [], [10], []]
