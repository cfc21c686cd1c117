"""The exported suite on every method, and on broken methods that each check must catch."""

import functools
import math
import os

import pytest

from fedrt import FedAvg, Rule
from fedrt.launcher.methods import BUILT_IN
from fedrt.testing import CHECKS, Suite, main

# The suite's network in float32 bytes: BatchNorm, the head, the trainable part and the whole.
NORM, HEAD = 4 * (4 * 16 + 1), 4 * (16 * 10 + 10)
TRAINABLE = 4 * (64 * 16 + 2 * 16) + HEAD
P = 4 * 64 * 16 + NORM + HEAD
PROJECTED = P - HEAD + 4 * (17 * 16 + 17 * 256 + 257 * 10)
NUMBER = 8

# One client's bytes down and up in the last round.
PAYLOADS = {
    **dict.fromkeys(("fedavg", "fedprox", "feddf", "fedavgm", "fedadagrad", "fedadam"), (P, P)),
    **dict.fromkeys(("fedyogi", "perfedavg", "ditto", "apfl", "pfedme", "fml"), (P, P)),
    **dict.fromkeys(("cfl", "pacfl", "fedbuff", "fedasync"), (P, P)),
    **dict.fromkeys(("fedper", "fedrep"), (P - HEAD, P - HEAD)),
    **dict.fromkeys(("ifca", "hypcluster"), (2 * P, P + NUMBER)),
    **dict.fromkeys(("local", "centralized"), (0, 0)),
    "mtl": (P + NUMBER, P),
    "fednova": (P, P + NUMBER),
    "scaffold": (P + TRAINABLE, P + TRAINABLE),
    "moon": (PROJECTED, PROJECTED),
    "fedbn": (P - NORM, P - NORM),
    "lgfedavg": (HEAD, HEAD),
    "fedem": (3 * P, 3 * P),
    "fedfomo": (2 * P, P + 2 * NUMBER),
    "fedme": (3 * P, 2 * P + NUMBER),
    "subfedavg": (P, P + math.ceil(P / 4 / 8)),
}
UPLOADS_A_ROUND = {"fedbuff": 10, "fedasync": 1}
# Options under which the sizes above are exact.
STEADY = {
    "fedfomo": {"algorithm.downloads": 2},
    "lgfedavg": {"algorithm.warmup_rounds": 0},
    "subfedavg": {"algorithm.target": 0},
}
# Options under which a method reaches its later stages within three rounds.
EVENTFUL = {
    "cfl": {"algorithm.min_round": 0, "algorithm.split_every": 2}
    | {"algorithm.eps1": 100, "algorithm.eps2": 0},
    "fedme": {"algorithm.cluster_rounds": [2], "partition.unlabelled": 50},
    "lgfedavg": {"algorithm.warmup_rounds": 1},
    "subfedavg": {"algorithm.min_accuracy": 0},
}


@functools.cache
def plain(name):
    return Suite(name, STEADY.get(name))


@functools.cache
def eventful(name):
    return Suite(name, EVENTFUL[name]) if name in EVENTFUL else plain(name)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_method(name, check):
    check(Suite(name) if check is Suite.learns else eventful(name))


@pytest.mark.parametrize("name", BUILT_IN)
def test_payload(name):
    last, uploads = plain(name).small.rounds[-1], UPLOADS_A_ROUND.get(name, 4)
    measured = last["bytes"]["payload_down"], last["bytes"]["payload_up"]
    assert measured == tuple(uploads * size for size in PAYLOADS[name])


def test_the_small_run_has_unequal_repeated_and_unseen_clients():
    clients = plain("fedavg").small.clients
    assert {0, 2} <= {row["rounds"] for row in clients}
    assert len({-(-row["train_size"] // 128) for row in clients}) > 1


class Idle(FedAvg):
    async def train(self, device, model):
        return await device.train(model, epochs=0)


class WithoutBuffers(FedAvg):
    async def client(self, device, model):
        return {"update": self.mean((await device.train(model)).update.parameters)}


class Overshooting(FedAvg):
    def server(self, fed):
        update = fed.ask(self.client, fed.sample(), model=fed.model)["update"]
        fed.model += update | 20 * update.buffers * (fed.round == 3)


class BatchWide(Rule):
    def loss(self, batch, output):
        return output.loss / output.loss.mean().detach()


class Mixing(FedAvg):
    async def train(self, device, model):
        return await device.train(model, BatchWide())


class ProcessBound(FedAvg):
    async def train(self, device, model):
        return await device.train(model, role=str(os.getpid()))


class Forgetful(FedAvg):
    """Counts rounds on the federation itself, which is not saved."""

    def server(self, fed):
        fed.count = getattr(fed, "count", 0) + 1
        fed.model += fed.ask(self.client, fed.sample(), model=fed.model)["update"] / fed.count


@pytest.mark.parametrize(
    ("broken", "check", "complaint"),
    [
        (Idle, Suite.learns, "The clients reached"),
        (WithoutBuffers, Suite.handles_batch_norm, "never moved"),
        (Overshooting, Suite.handles_batch_norm, "not positive"),
        (Mixing, Suite.engines_agree, "the two engines"),
        (ProcessBound, Suite.workers_agree, "on two workers"),
        (Forgetful, Suite.resumes, "stopped and resumed"),
    ],
)
def test_a_check_catches_its_fault(broken, check, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(Suite(f"{__file__}:{broken.__name__}"))


def test_the_command_reports_failures_and_refusals(capsys):
    assert main([f"{__file__}:Forgetful", "local.steps=5"]) == 1
    assert "FAIL  resumes" in capsys.readouterr().out
    assert main(["fedprox", "algorithm.mu=-1"]) == main([]) == 2
    assert "algorithm.mu=-1 is impossible" in capsys.readouterr().err
