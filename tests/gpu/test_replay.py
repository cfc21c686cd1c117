"""Replayed steps against the same steps without graphs, and against the CPU's plain loop."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedrt
from fedrt import Pull, Rule
from fedrt.algorithms.apfl import Mix
from fedrt.algorithms.fedem import Responsible
from fedrt.algorithms.fml import Mutual
from fedrt.algorithms.moon import Contrast
from fedrt.algorithms.perfedavg import HessianFree
from fedrt.engine import feed, graphs, replay
from fedrt.engine.replay import Bench, round_up
from tests.engine.zoo import STACKABLE, assert_same, images, make_engine, trainings
from tests.support import hashes

pytestmark = pytest.mark.filterwarnings(f"error:{graphs.FAILED}")
SGD = {"momentum": 0.9}
RULES = {
    "pull": lambda model: Pull(model, 0.1, outside=True),
    "mix": lambda model: Mix(model * 0.9, model.flat.new_tensor(0.5), model, True, False),
    "mutual": lambda model: Mutual(model * 0.9),
    "contrast": lambda model: Contrast(model, model * 0.9, 1.0, 0.5),
}
CASES = {
    **{name: (name, None, SGD) for name in STACKABLE},
    **{name: ("batch norm 2d", rule, {}) for name, rule in RULES.items()},
    "hessian free": ("batch norm 1d", lambda model: HessianFree(model, 0.01, 0.001), {"epochs": 4}),
    "adamw": ("mlp", None, {"optimizer": "adamw", "clip": 0.5, "weight_decay": 0.1}),
}
# Other clients, fewer of them, and another learning rate.
STACKS = [((9, 5, 6), 0.05), ((4, 13, 7), 0.05), ((6, 5), 0.02)]


def engines(model="mlp", **options):
    """On the CPU one by one, and on the GPU without graphs and with them."""
    dataset = None if model == "tied embedding" else images(crop_padding=1, flip=True)
    ways = [("sequential", "cpu", False), ("stacked", "cuda", False), ("stacked", "cuda", True)]
    return [
        make_engine(
            STACKABLE[model], name, dataset, device=device, graphs=on, **{"stack": 3} | options
        )
        for name, device, on in ways
    ]


def assert_alike(engines, make):
    plain, eager, replayed = results = [engine.train(make(engine)) for engine in engines]
    for expected, same, got in zip(plain, eager, replayed, strict=True):
        assert_same(got.weights, same.weights, 0)
        assert_same(got.weights, expected.weights, 1e-6)
        assert got.loss == same.loss == pytest.approx(expected.loss)
    return results


@pytest.mark.parametrize("case", CASES)
def test_graphs_change_no_bit_and_serve_later_stacks(gpu, case):
    model, rule, local = CASES[case]
    three = engines(model)
    for sizes, lr in STACKS:
        assert_alike(three, lambda e, sizes=sizes, lr=lr: trainings(e, sizes, rule, lr=lr, **local))
    assert [len(engine.replay.graphs.captured) for engine in three[1:]] == [0, 1]


def test_a_client_is_taken_out_when_it_is_done_though_its_slot_steps_on(gpu):
    """Nine clients take ten slots."""
    three, sizes = engines("batch norm 1d", stack=10), (12, 8, 7, 6, 5, 5, 5, 5, 5, 2)
    for _ in range(2):
        assert_alike(three, lambda e: trainings(e, sizes, weight_decay=0.1, **SGD))


def test_a_slot_that_blows_up_after_its_client_is_done_spoils_nothing(gpu):
    def make(engine):
        *others, short = trainings(engine, (*[6] * 9, 2), lambda model: Pull(model, 0.1))
        far = Pull(short.model * 1e306, 0.1)
        once = replace(short, rule=far, local=short.local.replace(steps=1))
        return [*others, once]

    assert_alike(engines(stack=10), make)


def test_results_outlive_the_next_stack_and_momentum_can_be_resumed(gpu):
    ends = []
    for engine in engines():
        works = trainings(engine, (9, 5, 6), **SGD)
        for _ in range(3):
            done = engine.train(works)
            engine.train([replace(work, key=(1,)) for work in works])
            works = [
                replace(work, model=own.weights, resume=own.progress)
                for work, own in zip(works, done, strict=True)
            ]
        ends.append(works[1].model)
    assert_same(ends[2], ends[0])


def test_a_replay_reads_each_stack_s_own_extras_labels_and_rows(gpu, monkeypatch):
    monkeypatch.setattr(feed, "RESIDENT_SHARE", 0)
    three = engines()
    assert not three[2].training_data.resident

    def make(engine, sizes):
        return [
            replace(work, rule=Responsible(), extras=torch.tensor(work.rows / 9), flip_labels=True)
            for work in trainings(engine, sizes)
        ]

    for sizes, _ in STACKS:
        assert_alike(three, lambda engine, sizes=sizes: make(engine, sizes))


def test_old_graphs_go_before_new_ones_are_captured(gpu, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BENCHES", 2)
    three = engines()
    for momentum in (0.1, 0.2, 0.3, 0.1, 0.3):
        assert_alike(three, lambda e, m=momentum: trainings(e, (13, 9), momentum=m))
    assert len(three[2].replay.graphs.captured) == 2


def test_a_failed_capture_costs_only_that_kind_its_graphs(gpu, monkeypatch):
    three, step = engines(), Bench.step

    def waits_for_the_host(bench, shape):
        step(bench, shape)
        if isinstance(bench.first.rule, Pull):
            bench.loss_sums.sum().item()

    monkeypatch.setattr(Bench, "step", waits_for_the_host)
    assert_alike(three, lambda engine: trainings(engine, (13, 9)))
    with pytest.warns(UserWarning, match=graphs.FAILED):
        assert_alike(three, lambda engine: trainings(engine, (13, 9), RULES["pull"]))
    assert torch.rand(3, device="cuda").is_cuda
    for rule in (None, RULES["pull"]):
        assert_alike(three, lambda engine, rule=rule: trainings(engine, (13, 9), rule))
    assert len(three[2].replay.graphs.captured) == len(three[2].replay.graphs.refused) == 1


def test_a_kind_without_room_goes_without_graphs_and_evicts_none(machine):
    machine.memory = 8 * 40_000
    three = engines()
    for _ in range(3):
        for rule in (None, RULES["pull"]):
            assert_alike(three, lambda engine, rule=rule: trainings(engine, (13, 9), rule))
    assert machine.captures == 3


def test_graphs_give_their_memory_back_when_it_runs_out(gpu, monkeypatch):
    three, step = engines(), Bench.step

    def needs_it_all(bench, shape):
        if isinstance(bench.first.rule, Pull) and bench.engine.replay.graphs.captured:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        step(bench, shape)

    monkeypatch.setattr(Bench, "step", needs_it_all)
    for rule in (None, RULES["pull"], None):
        assert_alike(three, lambda engine, rule=rule: trainings(engine, (13, 9), rule))


@given(st.integers(1, 10**6))
def test_padding_adds_at_most_a_quarter(count):
    assert count <= round_up(count) == round_up(round_up(count)) <= count * 1.25


class WarmUp(Rule):
    def step(self, batch, model):
        self.done = getattr(self, "done", 0) + 1
        model -= min(self.done / 10, 1) * batch.lr * self.gradient(batch, model)


class Rising(float):
    """A number of the user's, in a rule of ours."""

    calls = itertools.count()

    def __rmul__(self, other):
        return other * next(self.calls) / 100


def user_s(rule):
    class Method(fedrt.FedAvg):
        async def client(self, device, model):
            Rising.calls = itertools.count()
            return {"update": fedrt.Mean((await device.train(model, rule(model))).update)}

        def server(self, fed):
            fed.model += fed.ask(self.client, fed.sample(), model=fed.model)["update"]

    return Method


def per_example(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


@pytest.mark.parametrize(
    "theirs",
    [
        {"algorithm": user_s(lambda model: WarmUp())},
        {"algorithm": user_s(lambda model: Pull(model, Rising(), outside=True))},
        {"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))},
        {"loss": per_example},
    ],
    ids=["rule", "field", "model", "loss"],
)
def test_users_code_is_never_replayed(machine, train, theirs):
    random = np.random.default_rng(0)
    rows = {"x_train": random.normal(size=(96, 64)), "y_train": random.integers(0, 10, 96)}
    settings = {"model": "linear", "data": rows, "clients": 1, "rounds": 2, "local.batch_size": 8}
    settings |= {"data.target": "classes"} | theirs
    settings |= {"engine.kernel": "torch"}
    cpu, gpu = (train(device=device, **settings).model() for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict())
    assert machine.captures == 0


def test_gfl1_takes_45_operators_a_step_and_captures_only_at_the_start(machine, train):
    random, rounds = np.random.default_rng(0), []
    data = {
        f"{name}_{split}": random.integers(0, top, (size, *shape), np.uint8)
        for split, size in (("train", 400), ("test", 300))
        for name, top, shape in (("x", 256, (3, 32, 32)), ("y", 10, ()))
    }

    def note(record):
        rounds.append((machine.captures, machine.replays, machine.launched + machine.replayed))

    settings = {"data": data, "clients": 8, "cohort": 3, "rounds": 4, "local.epochs": 2}
    train("gfl1", device="cuda", on_round=note, **settings, **{"local.schedule": "cosine"})
    (captures, before, earlier), *_, (in_the_end, steps, operators) = rounds
    assert captures == in_the_end == 3
    operators -= earlier
    # Two convolutions for each step, and for each round's single test batch.
    assert operators["convolution"] == 2 * (steps - before + 3)
    # What runs once a round weighs little in the real gfl1, which has 255 steps.
    assert sum(count // (steps - before) for count in operators.values()) <= 45


def test_training_does_not_wait_for_the_device_between_steps(machine):
    waits = []
    for epochs in (5, 10):
        engine = engines()[2]
        works, machine.waits = trainings(engine, (9, 5), epochs=epochs), 0
        engine.train(works)
        waits.append(machine.waits)
    assert waits[0] == waits[1]


def test_the_option_switches_graphs_off(machine, train):
    settings = {"device": "cuda", "model": "mlp_bn", "clients": 3, "rounds": 2, "local.steps": 3}
    without = train(**settings, engine={"graphs": False})
    assert machine.captures == 0
    assert hashes(train(**settings)) == hashes(without)
    assert machine.replays
