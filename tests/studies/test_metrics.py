"""Reports and sweeps on any metric, in either direction."""

import csv
import itertools
import json
import math

import numpy as np
import pytest
import tomli_w

import fedrt
from fedrt.results.disclosure import released
from fedrt.studies.checking import check
from fedrt.studies.grid import split_values
from fedrt.studies.running import Sweep
from tests.studies.conftest import CONFIG

HIGHER = {"accuracy": True, "auc": True, "f1": True, "mae": False, "loss": False, "margin": None}


@pytest.fixture
def write(runs):
    """Writes a run by hand. A metric is given as its clients' scores, whose mean is global."""
    numbers = itertools.count()

    def write(
        method="fedavg", seed=0, curve=(), valid=(), recorded=(), config=(), more=(), **tests
    ):
        (folder := runs / f"run{next(numbers)}").mkdir(parents=True)
        tests = tests | {"loss": tests.get("loss", (1.0, 1.0))}
        means = {k: float(np.mean([v for v in own if v is not None])) for k, own in tests.items()}
        lead = next(iter(tests))
        records = [
            {"round": n, "clients": [0], "metrics": means | {lead: value}, "test_loss": 1.0}
            | {"client_flops": None}
            | dict(recorded)
            for n, value in enumerate(curve or [means[lead]], 1)
        ]
        settings = CONFIG | {"format_version": 2, "algorithm.name": method, "seed": seed}
        settings |= {"rounds": len(records)} | dict(config)
        lines = (tomli_w.dumps({"_": v}).replace("_", k, 1) for k, v in settings.items())
        (folder / "config.toml").write_text("".join(lines))
        (folder / "rounds.jsonl").write_text("".join(json.dumps(own) + "\n" for own in records))
        rows = [
            {"client": c, "train_size": 9, "test_size": 5, "rounds": 1, "newcomer": 0}
            | {name: own[c] for name, own in tests.items()}
            | {f"validation_{name}": own for name, own in dict(valid).items()}
            for c in range(2)
        ]
        with (folder / "clients.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        summary = {"format_version": 2, "rounds": len(records), "personalizes": False}
        summary["scored"] = {
            n: {"higher": HIGHER[n], "unit": "%" * (n == "accuracy")} for n in tests
        }
        summary |= {f"{k}_{name}": own for name, own in means.items() for k in ("global", "final")}
        (folder / "summary.json").write_text(json.dumps(summary | dict(more)))

    return write


def table(runs, *columns, **options):
    rows = fedrt.report(runs, **options).rows
    return [(row["method"], *(row[column] for column in columns)) for row in rows]


def warnings(runs, **options):
    return "\n".join(fedrt.report(runs, **options).warnings)


def test_everything_follows_a_metric_of_which_less_is_better(write, runs):
    for seed in range(2):
        write("fedavg", seed, (9, 6, 5), mae=(4, 6), auc=(0.75, 0.75))
        write("fedprox", seed, (3.5, 2.25, 2), mae=(1, 3), auc=(0.5, 0.75))
    columns = "rank", "difference", "worst_tenth", "fairness_std", "target", "rounds_to_target"
    assert table(runs, *columns) == [
        ("FedProx", 1, -3, 3, 1, 2.2, 3),
        ("FedAvg", 2, 0, 6, 1, 2.2, None),
    ]
    assert table(runs, "rounds_to_target", target=6) == [("FedProx", 1), ("FedAvg", 2)]
    assert table(runs, "rank", "worst_tenth", "global_mae", "ranked_by", metric="auc") == [
        ("FedAvg", 1, 0.75, 5, "global_auc"),
        ("FedProx", 2, 0.5, 2, "global_auc"),
    ]
    text = fedrt.report(runs).render("markdown").decode()
    assert "| FedProx | 2 | 1 | **2.000 ± 0.000** |" in text
    assert "| 0.6250 ± 0.0000 |" in text


def test_each_task_is_ranked_by_its_own_lead(write, runs):
    for method, score in (("fedavg", 0.25), ("fedprox", 0.5)):
        write(method, auc=(score, score), config={"data.name": "a"})
        write(method, mae=(score, score), config={"data.name": "b"})
    assert table(runs, "ranked_by") == [
        ("FedProx", "global_auc"),
        ("FedAvg", "global_auc"),
        ("FedAvg", "global_mae"),
        ("FedProx", "global_mae"),
    ]
    assert str(fedrt.report(runs)).count("in each setting") == 2


def test_a_direction_is_never_guessed(write, runs):
    write("fedavg", margin=(1, 1), auc=(0.5, 0.5), recorded={"=<drift>": 7})
    write("fedprox", margin=(2, 2), auc=(0.25, 0.25), recorded={"=<drift>": 8})
    assert table(runs, "ranked_by")[0] == ("FedAvg", "global_auc")
    assert "metric=max:margin" in warnings(runs)
    for name in ("margin", "=<drift>"):
        with pytest.raises(fedrt.InputError, match=f"metric=max:{name} or"):
            fedrt.report(runs, metric=name)
        assert table(runs, metric=f"max:{name}")[0] == ("FedProx",)
        assert table(runs, metric=f"min:{name}")[0] == ("FedAvg",)
    report = fedrt.report(runs, metric="min:=<drift>")
    assert report.rows[0]["recorded_=<drift>"] == report.rounds[0]["recorded_=<drift>"] == 7
    page = report.render("html").decode()
    assert ("Recorded =&lt;drift&gt;" in page, "<drift>" in page) == (True, False)


def test_what_is_missing_is_said_and_never_counts_as_zero(write, runs):
    write("fedavg", f1=(0.5, 0.5))
    write("fedprox", auc=(None, 0.75), f1=(0.25, 0.25), config={"eval.metrics": ["auc"]})
    assert table(runs, "ranked_by", "setting") == [
        (m, "global_f1", "") for m in ("FedAvg", "FedProx")
    ]
    assert table(runs, "rank", "personalized_auc", metric="auc") == [
        ("FedProx", 1, 0.75),
        ("FedAvg", None, None),
    ]
    text = warnings(runs, metric="auc")
    assert "Runs of FedAvg were not scored by auc" in text
    assert "run0 'eval.metrics=[auc]'" in text
    assert "leave them out: up to 1 under FedProx" in text
    assert "Not comparable" not in text
    assert "not scored" in fedrt.report(runs).render("markdown").decode().split("## Scores")[1]


def test_a_seed_collapses_by_the_metric_that_ranks(write, runs):
    chance = {"chance_auc": 0.5}
    for seed, auc in enumerate((0.505, 0.515, 0.25)):
        write(seed=seed, auc=(auc, auc), f1=(0, 0), more=chance)
    assert table(runs, "failed_seeds", "global_auc") == [("FedAvg", 2, 0.515)]
    assert table(runs, "failed_seeds", metric="f1") == [("FedAvg", 0)]


def test_a_loss_that_favours_a_rare_class_does_not_collapse_by_accuracy(write, runs):
    chance = {"chance_accuracy": 95, "chance_auc": 0.5}
    write("fedavg", accuracy=(80, 80), more=chance)
    write("fedprox", accuracy=(95, 95), auc=(0.9, 0.9), more=chance)
    write("moon", accuracy=(95, 95), auc=(0.5, 0.5), more=chance)
    assert table(runs, "failed_seeds") == [("FedProx", 0), ("FedAvg", 0), ("MOON", 1)]


def test_spelling_out_a_default_makes_no_other_setting(write, runs):
    spellings = [{"loss": "auto"}, {"loss": "mse", "data.lazy": False}, {"loss": "mae"}]
    for seed, config in enumerate(spellings):
        write(seed=seed, mae=(1, 1), config=config, more={"task": "values"})
    assert table(runs, "setting", "seeds") == [
        ("FedAvg", "loss=auto", 2),
        ("FedAvg", "loss=mae", 1),
    ]


def test_select_chooses_between_stopping_and_not(write, runs):
    write(auc=(1, 1), valid={"auc": 0.5})
    write(auc=(0.5, 0.5), valid={"auc": 1}, config={"stop.patience": 2, "stop.metric": "auc"})
    assert table(runs, "global_auc", select="stop.patience") == [("FedAvg", 0.5)]


def test_select_goes_by_validation_or_a_recorded_figure(write, runs):
    for rate, auc, mae, drift, test in (
        (1, 0.9, 3, 2, 0.1),
        (2, 0.7, 1, 3, 0.2),
        (3, 0.8, 2, 1, 1),
    ):
        valid, scores = {"auc": auc, "mae": mae}, {"auc": (test, test), "mae": (0, 0)}
        write(valid=valid, recorded={"drift": drift}, config={"local.lr": rate}, **scores)

    def chosen(*select):
        (run,) = fedrt.report(runs, select=select).runs
        return run["local.lr"]

    assert chosen("local.lr") == chosen("auc") == 1
    assert chosen("mae") == chosen("local.lr", "validation_mae") == chosen("max:drift") == 2
    assert chosen("local.lr", "min:drift") == 3
    for word in ("global_auc", "max:personalized_auc", "min:test_loss"):
        with pytest.raises(fedrt.InputError, match="never on test data"):
            chosen(word)
    for words, message in ((["acu"], "Did you mean 'auc'"), (["auc", "mae"], "one figure")):
        with pytest.raises(fedrt.InputError, match=message):
            chosen(*words)


def test_runs_that_stopped_early_are_finished(write, runs):
    limit = {"rounds": 9, "stop.patience": 1}
    write(seed=0, curve=(0.5, 1.0), auc=(1, 1), config=limit)
    write(seed=1, curve=(0.25, 0.5, 0.75, 1.0), auc=(1, 1), config=limit)
    assert table(runs, "seeds", "rounds_to_target") == [("FedAvg", 2, 3)]
    (plots,) = fedrt.report(runs)._plots()
    assert list(plots[0].figure.axes[0].lines[0].get_ydata()) == [0.375, 0.75]


def names(runs, **axes):
    axes = {key: split_values(key, word) for key, word in ({"rounds": "3"} | axes).items()}
    return [path.name.rpartition("-")[2] for path in Sweep.of(None, axes, runs).points]


def test_runs_keep_the_names_that_format_1_gave_them(runs):
    same = {"loss": "cross_entropy", "task": "auto", "task.recode": "true", "data.lazy": "false"}
    for axes in ({}, *({k: v} for k, v in same.items()), {"eval.metrics": "[auc,f1]"}):
        assert names(runs, **axes) == ["c15daf846a"]
    patience = {"algorithm.patience": "1,2", "partition.validation": "0.2"}
    assert names(runs, algorithm="centralized,fedavg", **patience) == [
        "f12ad96820",
        "4aca89b8fb",
        "faec5b506b",
    ]
    assert len(names(runs, **{"task.recode": "true,false", "data.lazy": "none,false"})) == 4
    with pytest.raises(fedrt.InputError, match=r"eval.metrics=\[auc,f1\]"):
        names(runs, **{"eval.metrics": "auc,f1"})


def worst_error(outputs, targets):
    return float((outputs - targets).abs().max())


def test_a_regression_is_swept_with_objects_from_python(runs):
    inputs = np.linspace(-1, 1, 200, dtype="float32")[:, None]
    settings = {"data": (inputs, 3 * inputs[:, 0]), "model": "linear", "clients": 2, "rounds": 2}
    settings |= {
        "workers": 0,
        "partition.validation": 0.2,
        "task": fedrt.tasks.Values(name="values"),
    }
    settings |= {"local": {"lr": [0.001, 0.01], "optimizer": "adam", "betas": [0.5, 0.9]}}
    settings |= {"out": runs, "quiet": True, "eval.metrics": [worst_error, "rmse"]}
    with pytest.raises(fedrt.InputError, match=r"select=min:worst_error\. Nothing was run"):
        fedrt.sweep(select="worst_error", **settings)
    report = fedrt.sweep(select="min:worst_error", **settings)
    (run,) = report.runs
    assert (run["local.lr"], report.rows[0]["ranked_by"]) == (0.01, "global_worst_error")
    assert math.isclose(run["global_mae"], fedrt.load(run["folder"]).summary["global_mae"])
    assert fedrt.report(runs).rows == report.rows


def test_a_sweep_says_which_metric_a_stored_run_lacks(runs):
    axes = {"model": ["linear"], "rounds": [1], "clients": [2], "workers": [0]}
    Sweep.of(None, axes, runs).run(quiet=True)
    points = Sweep.of(None, axes | {"eval.metrics": [["f1", "accuracy"]]}, runs).points
    with pytest.raises(fedrt.InputError, match=r"by f1\. .* 'eval.metrics=\[f1,accuracy\]'"):
        check(points, [], force=False)
    fedrt.resume(*points, quiet=True, eval={"metrics": ["f1", "accuracy"]})
    assert check(points, [], force=False) == ({}, {})
    assert table(runs, "ranked_by", metric="personalized") == [("FedAvg", "personalized_f1")]
    assert "FedAvg got f1 on a resume" in warnings(runs)


def test_a_private_run_shows_only_the_global_models_scores_on_a_public_test_set():
    public = {"scored": {"auc": {}}, "metrics": {"auc": 0.5}, "global_auc": 0.5}
    public |= {"final_auc": 0.5, "chance_auc": 0.5}
    private = {"personalized_auc": 1, "validation_auc": 1, "newcomer_auc": 1, "fairness": {}}
    private |= {"undefined": ["3 clients"], "notes": ["3"], "final_evaluation": {"bytes": 3}}
    assert released(public | private, public_test=True) == public
    assert released(public | private, public_test=False) == {}
