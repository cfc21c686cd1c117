import functools
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

import fedrt
from fedrt import RunError
from fedrt.runtime import checkpoints, coordinator
from fedrt.runtime.steering import takes_run
from tests.runtime.test_faults import STATEFUL
from tests.support import hashes


class Watcher:
    """Keeps each round's weights, does what harm it can, and stops after round 3."""

    def __init__(self):
        self.seen = []

    def __call__(self, record, run):
        for weights in run.model().parameters():
            weights.data.normal_(random.random(), np.random.rand())
        self.seen.append((record["round"], run.model()))
        if record["round"] == 3:
            run.stop()


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    out = tmp_path_factory.mktemp("short")
    return fedrt.run(workers=0, quiet=True, out=out, **STATEFUL | {"rounds": 3})


def assert_stopped(result, watcher, short):
    rounds, models = zip(*watcher.seen, strict=True)
    assert (rounds, hashes(result)) == ((1, 2, 3), hashes(short))
    assert (result.summary["rounds"], result.summary["stopped_by"]) == (3, "on_round")
    assert result.summary["final_accuracy"] == short.summary["final_accuracy"]
    assert not models[-1].training
    torch.testing.assert_close(models[-1].state_dict(), short.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callback_sees_the_model_and_stops_a_run_that_can_go_on(train, short, workers):
    watcher, rare = Watcher(), {"checkpoint": {"every": 100}, "eval.every": 0}
    result = train(on_round=watcher, workers=workers, **STATEFUL | rare)
    assert_stopped(result, watcher, short)
    assert result.personal_model(0) is not None
    later = []
    resumed = fedrt.resume(result.folder, workers=0, quiet=True, on_round=later.append)
    assert ([own["round"] for own in later], resumed.summary["stopped_by"]) == ([4, 5], "rounds")
    assert hashes(resumed) == hashes(train(**STATEFUL))


def test_other_metrics_score_a_stopped_run_and_do_not_train_it_on(train, short):
    folder = train(on_round=Watcher(), **STATEFUL).folder
    scored = fedrt.resume(folder, quiet=True, eval={"metrics": ["f1"]})
    assert (hashes(scored), next(iter(scored.summary["metrics"]))) == (hashes(short), "f1")


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")
@pytest.mark.parametrize(
    ("owner", "name", "due"),
    [
        (coordinator.Stopping, "request", lambda *_: True),
        (checkpoints.Checkpoints, "save", lambda _, store, round: round == 2),
        (coordinator, "conclude", lambda *_: True),
    ],
)
def test_a_restart_loses_no_stop_and_repeats_no_call(
    train, short, monkeypatch, tmp_path, owner, name, due
):
    original, marker = getattr(owner, name), tmp_path / "broken"

    def broken(*args):
        if due(*args) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    monkeypatch.setattr(owner, name, broken)
    watcher = Watcher()
    assert_stopped(train(on_round=watcher, workers=1, **STATEFUL), watcher, short)
    assert marker.exists()


def test_only_a_required_second_argument_gets_the_run():
    def both(record, run): ...

    passing = functools.wraps(both)(lambda *args: both(*args))
    supplying = functools.wraps(both)(lambda record: both(record, None))
    assert takes_run(both)
    assert takes_run(passing)
    released = [print, [].append, lambda record, step=None: True, functools.partial(both, run=1)]
    assert not any(map(takes_run, [*released, supplying]))


def test_a_model_that_is_not_there_and_a_late_stop_are_errors(train):
    settings, kept = STATEFUL | {"algorithm": "local", "rounds": 1}, []
    with pytest.raises(RunError, match=r"on_round failed in round 1.*no global model"):
        train(on_round=lambda record, run: run.model(), **settings)
    train(on_round=lambda record, run: kept.append(run), **settings)
    with pytest.raises(RunError, match="before on_round returns"):
        kept[0].stop()
