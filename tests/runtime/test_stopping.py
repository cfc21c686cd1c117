import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import fedrt
from fedrt import Algorithm, FedAvg, InputError, RunError
from fedrt.algorithms.centralized import Centralized
from fedrt.launcher.configure import configure
from fedrt.launcher.prepare import load_job
from fedrt.launcher.settings import read_source
from fedrt.runtime.snapshot import Snapshot
from fedrt.runtime.store import Key, Store
from fedrt.transport.packing import Packet
from tests.methods.harness import Run, half_square, make_data, mlp, one_weight
from tests.runtime.test_checkpoints import stop_after
from tests.support import hashes, without_costs

HELD_OUT = {"partition.validation": 0.3}
# A rate so high that the validation loss goes up and down.
NOISY = HELD_OUT | {"data": make_data(), "model": mlp, "rounds": 7, "cohort": 2, "local.lr": 3}


class Scripted(Algorithm):
    """The one weight takes these values. Every target is 0, so the loss is half its square."""

    values: list[float]

    def server(self, fed):
        fed.model = fed.model.zeros()
        fed.model.flat.add_(self.values[fed.round - 1])


def scripted(*values, **settings):
    own = one_weight([0, 0], [4, 6], half_square) | HELD_OUT | {"rounds": len(values)}
    return own | {"algorithm": Scripted(values=values)} | settings


def resume(result, settings, **changes):
    given = {key: settings.get(key, "") for key in ("algorithm", "data", "model", "loss")}
    objects = {key: own for key, own in given.items() if not isinstance(own, str)}
    return fedrt.resume(getattr(result, "folder", result), quiet=True, **objects, **changes)


def weight(result):
    return result.model().weight.item()


def ending(result):
    return tuple(result.summary[key] for key in ("rounds", "stopped_by", "best_round"))


def height(outputs, labels):
    """Undefined below 0."""
    return outputs.mean() if outputs.mean() >= 0 else math.nan


def depth(outputs, labels):
    return -outputs.mean()


height.higher_is_better = True


@pytest.mark.parametrize(("keep", "kept"), [("last", 4), ("best", 1)])
def test_patience_counts_rounds_in_a_row_and_a_tie_is_no_gain(train, keep, kept):
    settings = scripted(3, 2, 5, 1, -1, 4, 0, 0, keep=keep, stop={"patience": 2})
    result = train(eval={"every": 0, "window": 1}, **settings)
    assert ending(result) == (6, "patience", 4)
    assert [own["validation"]["loss"] for own in result.rounds] == [4.5, 2, 12.5, 0.5, 0.5, 8]
    assert weight(result) == result.predictions(1).outputs[0].item() == kept
    losses = [result.summary[f"{kind}_loss"] for kind in ("final", "global", "personalized")]
    assert losses == [kept**2 / 2] * 3


@pytest.mark.parametrize(("every", "mean"), [(1, (2 + 4.5 + 8) / 3), (0, 8)])
def test_the_window_ends_where_the_run_stopped(train, every, mean):
    settings = scripted(1, 2, 3, 4, 0, 0, 0, 0, stop={"patience": 3})
    summary = train(eval={"every": every, "window": 3}, **settings).summary
    assert summary["global_loss"] == pytest.approx(mean)
    assert any("only 1 of the 3 rounds" in note for note in summary["notes"]) == (not every)


def test_a_stopped_run_goes_on_only_with_more_patience(train):
    settings = scripted(1, 2, 3, 4, 0.5, 6, keep="best", stop={"patience": 1})
    first = train(**settings)
    assert ending(resume(first, settings)) == (2, "patience", 1)
    assert ending(resume(first, settings, stop={"patience": 2})) == (3, "patience", 1)
    cleared = resume(first, settings, stop={"patience": None})
    assert (ending(cleared), weight(cleared)) == ((6, "rounds", 5), 0.5)


def test_the_first_listed_metric_with_a_direction_decides_once_it_is_defined(train):
    settings = scripted(-1, -1, -1, 2, 3, -1, 1, 9, keep="best", stop={"patience": 2})
    result = train(eval={"metrics": [depth, height]}, **settings)
    assert (ending(result), result.summary["stop_metric"]) == ((7, "patience", 5), "height")


def test_a_metric_that_is_never_defined_decides_nothing_and_says_so(train, capsys):
    settings = scripted(-1, -2, -3, keep="best", stop={"patience": 1})
    result = train(eval={"metrics": [height]}, quiet=False, **settings)
    assert (ending(result), weight(result)) == ((3, "rounds", None), -3)
    assert "undefined: The validation height has had no value" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"partition.validation": 0}, "keep=best needs validation data. Set partition.validation"),
        ({"eval.metrics": [depth]}, "depth.higher_is_better = True"),
        ({"stop.metric": "per_class_accuracy"}, "several numbers"),
        ({"stop.metric": "mine"}, "must be in eval.metrics"),
        ({"privacy": "gaussian", "privacy.noise_multiplier": 1}, "rows without noise"),
    ],
)
def test_what_cannot_be_ranked_is_refused(train, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        train(**NOISY | {"keep": "best"} | settings)


def test_a_resume_with_other_metrics_keeps_the_one_that_decides(train):
    settings = NOISY | {"keep": "best", "eval.metrics": ["auc"]}
    changed = resume(train(**settings | {"rounds": 3}), settings, rounds=7, eval={"metrics": "f1"})
    unbroken = train(**settings)
    assert (changed.summary["stop_metric"], hashes(changed)) == ("auc", hashes(unbroken))
    assert list(changed.summary["metrics"]) == ["f1", "auc", "accuracy"]


def test_a_best_value_is_not_compared_with_those_of_an_edited_metric(train, tmp_path):
    file = tmp_path / "own.py"
    text = "def score(outputs, labels): return {}\nscore.higher_is_better = True\n"
    file.write_text(text.format("outputs.mean()"))
    settings = scripted(9, 2, 3, 1, keep="best", rounds=2, eval={"metrics": [f"{file}:score"]})
    first = train(**settings)
    file.write_text(text.format("outputs.mean() / 100"))
    with pytest.raises(InputError, match=r"best by score \(code .*force=true"):
        resume(first, settings, rounds=4)
    assert weight(resume(first, settings, rounds=4, force=True)) == 3


@pytest.mark.parametrize("method", ["fedavg", "ditto"])
def test_the_figure_is_the_pooled_loss_or_the_mean_of_the_members_own(method):
    run = Run(method, **HELD_OUT, **{"stop.metric": "loss", "eval.newcomers": 0.25})
    examples = [run.examples(client, "validation") for client in range(3)]
    losses = [
        functional.cross_entropy(run.personal(client)(inputs), labels, reduction="none")
        for client, (inputs, labels) in enumerate(examples)
    ]
    parts = losses if method == "fedavg" else [own.mean()[None] for own in losses]
    assert run.rounds[-1]["validation"]["loss"] == pytest.approx(torch.cat(parts).mean().item())


@pytest.mark.parametrize(
    "own",
    [
        {"algorithm": "scaffold", "finetune.epochs": 1, "eval.newcomers": 0.25},
        {"algorithm": "ditto", "state.cache_mb": 0, "cohort": 1, "eval.every": 0},
        {"algorithm": "local", "checkpoint.every": 2},
        {"algorithm": "fedbuff", "rounds": 5},
    ],
    ids=lambda own: own["algorithm"],
)
def test_the_best_round_is_the_result_of_a_run_that_ends_there(train, own):
    best = train(keep="best", **NOISY | own)
    losses = [record["validation"]["loss"] for record in best.rounds]
    assert best.summary["best_round"] == np.argmin(losses) + 1 < len(losses)
    short = train(**NOISY | own | {"rounds": best.summary["best_round"], "eval.window": 1})
    assert hashes(best) == hashes(short)
    kinds = ("global_", "final_a", "final_l", "metrics", "personalized_", "newcomer_", "fairness")
    scores = [key for key in short.summary if key.startswith(kinds)]
    assert [best.summary[key] for key in scores] == [short.summary[key] for key in scores]
    assert [row["loss"] for row in best.clients] == [row["loss"] for row in short.clients]
    assert torch.equal(best.predictions(2).outputs, short.predictions(2).outputs)
    assert best.summary["client_flops"] > short.summary["client_flops"]


def test_validation_changes_only_the_costs_of_evaluation(train):
    plain = train(algorithm="ditto", **NOISY)
    validated = train(algorithm="ditto", stop={"patience": 9}, **NOISY)
    assert hashes(validated) == hashes(plain)
    before, after = plain.summary["bytes"], validated.summary["bytes"]
    assert [kind for kind in before if before[kind] != after[kind]] == ["evaluation"]


@pytest.mark.parametrize("method", ["fedavg", "ditto"])
def test_neither_test_labels_nor_workers_change_a_decision(train, method):
    settings = NOISY | {"algorithm": method, "keep": "best", "stop.patience": 2}
    settings |= {"eval.batch_size": 4, "engine.stack": 2}
    data = settings["data"]
    other = replace(data, test=replace(data.test, labels=(data.test.labels + 1) % 3))
    first, second = train(**settings), train(**settings | {"data": other, "workers": 2})
    assert [own["validation"] for own in first.rounds] == [r["validation"] for r in second.rounds]
    assert (hashes(first), ending(first)) == (hashes(second), ending(second))


@pytest.mark.parametrize(("every", "broken"), [(0, 5), (1, 2), (3, 5)])
def test_the_best_round_survives_an_interruption_and_an_extension(train, tmp_path, every, broken):
    settings = NOISY | {"algorithm": "ditto", "keep": "best", "checkpoint.every": every}
    with pytest.raises(RunError):
        train(out=tmp_path / "out", on_round=stop_after(broken), **settings | {"rounds": 6})
    resumed, unbroken = resume(resume(tmp_path / "out", NOISY), NOISY, rounds=7), train(**settings)
    assert (hashes(resumed), ending(resumed)) == (hashes(unbroken), ending(unbroken))
    assert without_costs(resumed.rounds) == without_costs(unbroken.rounds)


def test_a_million_clients_are_validated_by_a_sample():
    settings = {"partition": "resample", "clients": 10**6, "cohort": 2, "eval.clients": 7}
    assert len(load_job([settings | HELD_OUT]).pooled_validation_rows) == 7 * 30


def test_a_snapshot_holds_only_what_has_changed_since(tmp_path):
    store = Store(tmp_path / "spill", 10**9)

    def put(value, *clients):
        for client in clients:
            store.put(Key("client", client), Packet(value, torch.zeros(10, dtype=torch.uint8)))
        return sum(store.get(key).size for key in store.keys()) // 10  # noqa: SIM118

    assert put("first", 0, 1, 2) == 3
    snapshot = Snapshot(store)
    assert (put("second", 0), put("third", 0)) == (4, 4)
    snapshot.retake()
    assert (put("none"), put("fourth", 1, 3)) == (3, 5)
    snapshot.roll_back()
    assert list(store.notes("client")) == ["third", "first", "first"]


def test_epsilon_counts_the_rounds_that_ran(train):
    private = NOISY | {"privacy": "gaussian", "privacy.noise_multiplier": 1, "privacy.seed": 0}
    stopped = train(keep="best", stop={"patience": 1}, **private).summary
    assert stopped["best_round"] < stopped["rounds"] < 7
    assert stopped["epsilon"] == train(**private | {"rounds": stopped["rounds"]}).summary["epsilon"]


class Patient(FedAvg):
    patience: int = 1


class Pooled(Centralized):
    pass


def test_only_centralized_has_given_up_its_patience(train):
    def patience(*layers):
        return configure(layers).stop.patience

    released = {"algorithm": "centralized", "algorithm.patience": 3}
    assert patience(released) == patience(released | {"algorithm": Pooled}) == 3
    assert patience(read_source("fb_mnist"), released) == 3
    assert patience(released, {"stop.patience": 5}) == 5
    assert patience(released, {"algorithm": "fedavg"}) is None
    own = train(algorithm=Patient(patience=3), **NOISY | {"rounds": 1}).config
    assert (own["algorithm"]["patience"], own.get("stop")) == (3, None)
    assert train(algorithm=Centralized(patience=1), **NOISY).summary["stopped_by"] == "patience"


@pytest.mark.parametrize("name", ["waiting", "stopped"])
def test_centralized_of_format_1_goes_on_with_the_patience_that_it_had_left(tmp_path, name):
    """Its best round is 5, and its patience 3. Never make these again."""
    fixtures = Path(__file__).parent / "formats" / "patience"
    expected = fedrt.load(fixtures / "stopped").model().state_dict()
    folder = shutil.copytree(fixtures / name, tmp_path / "old")
    resumed = fedrt.resume(folder, rounds=30, quiet=True, eval={"metrics": ["auc"]})
    fresh = fedrt.run(fixtures / name / "config.toml", out=tmp_path / "fresh", quiet=True)
    assert ending(resumed)[1:] == ending(fresh)[1:] == ("patience", 5)
    for result in (resumed, fresh):
        torch.testing.assert_close(result.model().state_dict(), expected)
