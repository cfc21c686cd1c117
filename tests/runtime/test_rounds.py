import itertools
import os
import random

import pytest
import torch
from torch import nn

import fedrt
from fedrt import Algorithm, Each, FedAvg, Mean, RunError, Sum
from tests.support import Add, Vector, constant_clients, final, hashes

SMALL = {"model": "linear", "rounds": 3, "clients": 7, "cohort": 5}


@pytest.mark.parametrize("amounts", list(itertools.permutations([1.0, 2.0, -1.0])))
def test_three_equal_clients_average_to_five_thirds(train, amounts):
    class Adding(FedAvg):
        async def train(self, device, model):
            return await device.train(model, Add(torch.tensor(amounts[device.id])), epochs=1)

    settings = constant_clients(4, 4, 4) | {"model": lambda: Vector(1, 1.0)}
    assert final(train(algorithm=Adding, **settings)).item() == pytest.approx(5 / 3)


@pytest.mark.parametrize("engine", ["stacked", "sequential"])
def test_no_weights_or_momentum_leak_between_clients_or_rounds(train, engine):
    # Loss (w - 1)², lr 0.1, momentum 0.5. Two steps take 1 - w to 0.8 and then to 0.54 of itself.
    local = {"epochs": 2, "lr": 0.1, "momentum": 0.5}
    settings = constant_clients(1, 1, 1) | {"rounds": 2, "engine": {"name": engine, "stack": 2}}
    assert final(train(local=local, **settings)).item() == pytest.approx(1 - 0.54**2)


class Counting(Algorithm):
    def server(self, fed):
        reply = fed.ask(self.client, fed.sample())
        fed.record(visits=reply["visits"], processes=reply["process"])

    async def client(self, device):
        device.state["visits"] = device.state.get("visits", 0) + 1
        return {"visits": device.state["visits"], "process": str(os.getpid())}


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
def test_a_clients_state_follows_it_between_workers_and_through_the_disk(train, transfer):
    settings = constant_clients(*[1] * 6) | {"rounds": 12, "cohort": 3, "state": {"cache_mb": 0}}
    result = train(algorithm=Counting, workers=3, transfer=transfer, **settings)
    seen, homes = dict.fromkeys(range(6), 0), {client: set() for client in range(6)}
    for record in result.rounds:
        for client in record["clients"]:
            seen[client] += 1
            homes[client].add(record["processes"][str(client)])
            assert record["visits"][str(client)] == seen[client]
    assert max(map(len, homes.values())) > 1
    assert [row["rounds"] for row in result.clients] == list(seen.values())
    assert not (result.folder / "state.spill").exists()


def test_a_factory_that_ignores_the_seed_starts_every_client_alike(train):
    def factory():
        module = Vector(1, random.SystemRandom().random())
        module.frozen = nn.Parameter(torch.tensor(random.SystemRandom().random()), False)
        return module

    class Showing(Algorithm):
        def server(self, fed):
            fed.record(starts=[*fed.ask(self.client, fed.sample())["start"].values()])
            fed.record(server=fed.model.flat.item())

        async def client(self, device):
            module = device.module(device.initial)
            return {"start": [module.w.item(), module.frozen.item()]}

    settings = constant_clients(1, 1, 1, 1) | {"model": factory}
    (record,) = train(algorithm=Showing, workers=2, **settings).rounds
    assert record["starts"] == [[record["server"], record["starts"][0][1]]] * 4


@pytest.mark.parametrize("algorithm", ["scaffold", "ditto"])
def test_a_saved_configuration_gives_the_same_bits_on_any_worker_count(train, algorithm):
    first = train(algorithm=algorithm, partition="dirichlet", workers=3, **SMALL)
    saved = first.folder / "config.toml"
    assert hashes(train(saved, workers=0)) == hashes(train(saved, workers=1)) == hashes(first)
    assert not set(hashes(train(saved, seed=1))) & set(hashes(first))


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
def test_receiving_ahead_changes_no_bit(train, monkeypatch, transfer):
    settings = SMALL | {"algorithm": "scaffold", "engine.stack": 1, "transfer": transfer}
    plain = train(workers=2, **settings)
    monkeypatch.setattr("fedrt.runtime.placement.Placement.depth", 2)
    assert hashes(train(workers=2, **settings)) == hashes(plain)


class Everything(Algorithm):
    """Client i uploads i in every way, and a keyed sum that only some workers will hold."""

    def server(self, fed):
        reply = fed.ask(self.client, fed.sample(), model=fed.model, own=Each(lambda i: i))
        fed.model = reply["weights"]
        fed.record(found={name: reply[name] for name in reply.values if name != "weights"})

    async def client(self, device, model, own):
        return {
            "weights": Mean(model + own),
            "uniform": Mean(torch.tensor([own, 1.0]), 1),
            "count": Sum(1),
            "mask": Sum(torch.tensor([own > 0, False])),
            "alone": own * 10,
            **({"last": Mean(torch.tensor(7.0))} if own == 3 else {}),
        }


@pytest.mark.parametrize(
    ("transfer", "workers"), [("per_client", 0), ("pooled", 0), ("pooled", 1), ("pooled", 3)]
)
def test_every_kind_of_upload_in_each_transfer_mode(train, transfer, workers):
    settings = constant_clients(1, 1, 2, 4) | {"engine.stack": 1}
    result = train(algorithm=Everything, transfer=transfer, workers=workers, **settings)
    assert final(result).item() == (0 + 1 + 2 * 2 + 4 * 3) / 8
    assert result.rounds[0]["found"] == {
        "uniform": [1.5, 1],
        "count": 4,
        "mask": [3, 0],
        "alone": {"0": 0, "1": 10, "2": 20, "3": 30},
        "last": 7,
    }


@pytest.mark.parametrize(
    ("upload", "complaint"),
    [
        (lambda device, model: model, "returned a Weights"),
        (lambda device, model: {7: Mean(model)}, "a key that is not a string"),
        (lambda device, model: {"update": Mean("text")}, "takes Weights, a tensor or a number"),
        (lambda device, model: {"update": object()}, "cannot be sent or kept"),
        (lambda device, model: {"update": (Mean, Sum)[device.id](model)}, "Mean from some"),
    ],
)
def test_a_wrong_upload_is_explained(train, upload, complaint):
    class Wrong(FedAvg):
        async def client(self, device, model):
            return upload(device, model)

    with pytest.raises(RunError, match=complaint):
        train(algorithm=Wrong, **constant_clients(1, 1))


def test_augmented_assignment_moves_a_rules_model_and_fields(train):
    class Halving(fedrt.Rule):
        size: fedrt.Weights

        def step(self, batch, model):
            model -= self.size
            self.size /= 2

    class Mine(FedAvg):
        async def train(self, device, model):
            return await device.train(model, Halving(model + 1), epochs=3)

    assert final(train(algorithm=Mine, **constant_clients(1, 1))).item() == -1.75


def test_every_thread_flushes_denormals_during_a_run(train):
    tiny, before, seen = torch.full((2**17,), 1e-40), torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        assert (tiny * 1).view(torch.int32).all()
        settings = constant_clients(1) | {"engine.threads": 2}
        train(on_round=lambda _: seen.append((tiny * 1).view(torch.int32).any()), **settings)
        assert (tiny * 1).view(torch.int32).all()
    finally:
        torch.set_num_threads(before)
    assert seen == [False]
