"""Datasets that are read batch by batch."""

import os
import random
import sqlite3
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import fedrt
from fedrt.base.errors import InputError
from fedrt.data import census, objects
from tests import pretend
from tests.support import hashes

X = torch.randn(40, 1, 4, 4, generator=torch.Generator().manual_seed(0))
Y = [row % 2 for row in range(40)]
RUN = {"model": "linear", "clients": 3, "rounds": 2, "local": {"epochs": 2, "batch_size": 4}}


class Pictures:
    def __init__(self, change=lambda x, y: (x, y), targets=Y, size=40):
        self.change, self.size, self.reads = change, size, Counter()
        self.targets = [targets[row % 40] for row in range(size)]

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.reads[row] += 1
        return self.change(X[row % 40], Y[row % 40])


class Seldom:
    def __init__(self, chance):
        self.chance = chance

    def __call__(self, x, y):
        return -x if self.chance() < 0.1 else x, y


def noisy(x, y):
    return x + torch.rand(()) + random.random() + np.random.rand(), y


def flat(result):
    return nn.utils.parameters_to_vector(result.model().parameters())


CHANCES = {
    "python": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand(()),
}


@pytest.mark.parametrize("kind", [*CHANCES, "own"])
def test_seldom_transforms_are_noticed_and_drawn_by_key(load, kind):
    own = np.random.default_rng()
    chance = CHANCES.get(kind, own.random)
    before = random.getstate(), torch.get_rng_state().tolist(), own.bit_generator.state
    dataset = load(name=(Pictures(Seldom(chance)), Pictures()))
    rows = np.zeros(200, np.int64)
    first, again = (dataset.lazy.read(rows, range(200))[0] for _ in range(2))
    assert np.array_equal(first, again)
    assert 5 < sum(np.array_equal(x, -X[0]) for x in first) < 40
    assert before == (random.getstate(), torch.get_rng_state().tolist(), own.bit_generator.state)


def test_a_generator_out_of_reach_is_named(train):
    data = Pictures(lambda x, y: (x + random.SystemRandom().random(), y))
    summary = train(data=data, **RUN).summary
    assert "cannot be repeated" in " ".join(summary["notes"])
    assert "test set has the training data's random transforms" in " ".join(summary["notes"])
    assert not summary["repeatable"]


def test_only_random_or_large_data_is_lazy_by_default(load, monkeypatch):
    assert not load(name=Pictures(Seldom(lambda: 1 + random.random()))).lazy
    assert not load(name=Pictures(noisy), lazy=False).lazy
    monkeypatch.setattr(objects, "memory_bytes", lambda: 3000)
    assert load(name=Pictures()).lazy


@pytest.mark.parametrize("engine", ["stacked", "sequential"])
def test_lazy_and_stored_data_train_alike(train, engine):
    def as_image(x, y):
        return Image.fromarray(np.uint8(x[0].abs() * 50)), "ba"[y]

    options = {"name": Pictures(as_image), "flip": True, "mean": 0.2}
    stored, lazy = (
        train(data=options | {"lazy": lazy}, engine=engine, **RUN) for lazy in (False, True)
    )
    torch.testing.assert_close(flat(lazy), flat(stored))
    assert lazy.summary["global_loss"] == pytest.approx(stored.summary["global_loss"])


def test_augmented_runs_repeat_however_they_are_carried_out(train):
    settings = RUN | {"data": (Pictures(noisy), Pictures()), "engine": {"stack": 2}}
    usual = train(**settings)
    assert hashes(train(**settings, workers=2)) == hashes(usual)
    stopped = train(**settings | {"rounds": 1})
    resumed = fedrt.resume(stopped.folder, rounds=2, data=settings["data"])
    assert hashes(resumed) == hashes(usual)
    torch.testing.assert_close(flat(train(**settings | {"engine": "sequential"})), flat(usual))
    with pretend.gpus(1):
        on_gpu = train(**settings, device="cuda")
    torch.testing.assert_close(flat(on_gpu), flat(usual))


def test_each_step_has_a_new_draw_which_its_passes_share(train):
    seen, threads = [], set()

    class Twice(fedrt.Rule):
        def step(self, batch, model):
            first, second = (batch.predict(model).logits for _ in range(2))
            assert torch.equal(first, second)
            seen.extend(first[:, 0].tolist())

    class Looking(fedrt.FedAvg):
        async def train(self, device, model):
            return await device.train(model, Twice())

    def watched(x, y):
        threads.add(threading.current_thread().name)
        return noisy(x, y)

    settings = RUN | {"data": (Pictures(watched), Pictures()), "clients": 2}
    train(**settings, algorithm=Looking)
    assert len(set(seen)) == len(seen) == 40 * 2 * 2
    # A user's rule may draw numbers too, so only ours are overlapped with reading.
    assert len(threads) == 1
    train(**settings)
    assert len(threads) == 2


def test_listed_labels_spare_reading_unless_they_are_wrong(load):
    whole = Pictures(size=2000)
    held = ConcatDataset([Subset(whole, range(1, 900)), Subset(whole, range(1000, 2000))])
    dataset = load(name=(held, Pictures()), lazy=True)
    assert dataset.train.labels.tolist() == [row % 2 for row in (*range(1, 900), *range(1000))]
    assert len(whole.reads) < 40
    wrong = Pictures(targets=[1 - label for label in Y])
    assert load(name=(wrong, wrong), lazy=True).train.labels.tolist() == Y


def test_a_batch_has_the_classes_of_its_own_draw(train):
    def turned(x, y):
        turn = random.choice([3, 7])
        return x * 0 + turn - 5, turn

    result = train(data=Pictures(turned), **RUN | {"rounds": 4})
    assert result.summary["final_accuracy"] == 100


@pytest.mark.parametrize("room", [0, 1 << 25], ids=["outlined", "whole"])
def test_masks_follow_their_inputs(train, load, monkeypatch, room):
    def mirrored(x, y):
        x = x.flip(-1) if random.random() < 0.5 else x
        return x, (x[0] > 0).long() + (x[0] > 1)

    def loss(outputs, masks):
        assert torch.equal(masks, (outputs[:, 3] > 0).long() + (outputs[:, 3] > 1))
        return nn.functional.cross_entropy(outputs[:, :3], masks)

    class Showing(nn.Conv2d):
        def forward(self, x):
            return torch.cat([super().forward(x), x], 1)

    monkeypatch.setattr(census, "LARGEST_BYTES", room)
    dataset = load(name=Pictures(mirrored))
    assert (dataset.outlined, dataset.target_shape) == (not room, (4, 4))
    settings = {"model": Showing(1, 3, 1), "loss": loss, "partition": "shards"}
    result = train(
        data=Pictures(mirrored), task={"name": "positions", "axis": "first"}, **RUN | settings
    )
    assert result.predictions().labels.shape == (8, 4, 4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_ranks_do_not_move_each_others_files(load, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(40)))
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        pictures = Pictures()
        pictures.file = file
        dataset = load(name=pictures, lazy=True)
        file.seek(3)
        if not (child := os.fork()):
            os._exit(file.read(10)[0])
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == file.read(1)[0] == 3
        assert dataset.lazy


def test_a_dataset_that_serves_one_thread_is_read_there(train):
    connection = sqlite3.connect(":memory:")

    def queried(x, y):
        connection.execute("select 1")
        return noisy(x, y)

    found, usual = (train(data=Pictures(change), **RUN) for change in (queried, noisy))
    connection.close()
    assert torch.equal(flat(found), flat(usual))


def test_a_rare_token_counts_although_the_labels_are_listed(load):
    def tokens(x, y):
        return torch.tensor([random.randrange(3), 90 if torch.equal(x, X[4]) else 3]), y

    assert load(name=Pictures(tokens)).vocabulary == 91


def test_one_augmented_example_among_many_is_found(load):
    dataset = load(name=Pictures(lambda x, y: noisy(x, y) if torch.equal(x, X[4]) else (x, y)))
    assert dataset.lazy.random

    def idle(x, y):
        return x + 0 * random.random() if torch.equal(x, X[4]) else x, y

    assert not load(name=Pictures(idle)).lazy


def test_an_example_that_fails_in_training_is_reported(train):
    class Broken(Pictures):
        def __getitem__(self, row):
            return super().__getitem__(row) if row != 2 else 1 / 0

    with pytest.raises(InputError, match="ZeroDivisionError"):
        train(data=(Broken(noisy, size=400), Pictures()), **RUN)
    assert not any("fedrt-reader" in own.name for own in threading.enumerate())
