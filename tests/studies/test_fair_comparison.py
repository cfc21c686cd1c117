"""One experiment a table, seeds in pairs, and no failure inside a mean."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fedrt
from fedrt import FedAvg, InputError
from fedrt.studies.checking import check
from fedrt.studies.pairs import difference
from fedrt.studies.running import Sweep
from tests.studies.test_report import rows, warnings

TINY = {"clients": 3, "rounds": 2, "workers": 0, "quiet": True}
WORDS = [f"{key}={value}" for key, value in TINY.items() if key != "quiet"]


def scored(make_run, method, scores, **settings):
    for seed, score in enumerate(scores):
        make_run(method, seed, clients=(score, score), curve=(score,), **settings)


def test_a_small_steady_lead_counts_and_a_large_unsteady_one_is_a_tie(make_run, runs):
    scored(make_run, "fedavg", [50, 60, 70])
    scored(make_run, "fedprox", [51, 61.5, 71])
    scored(make_run, "ditto", [80, 55, 75])
    found = rows(runs)
    assert {name: row["rank"] for name, row in found.items()} == {
        "Ditto": 1,
        "FedProx": 1,
        "FedAvg": 3,
    }
    # The gaps are 1, 1.5 and 1, with a standard error of 1/6. Student's t at 2 degrees is 4.3027.
    gaps = [found["FedProx"][f"difference{end}"] for end in ("", "_low", "_high")]
    assert gaps == pytest.approx([7 / 6, (7 - 4.3027) / 6, (7 + 4.3027) / 6], abs=1e-4)
    assert "+0.45 to +1.88" in str(fedrt.report(runs))
    assert rows(runs, baseline="ditto")["FedAvg"]["difference"] == -10
    with pytest.raises(InputError, match="Unknown baseline 'dito'"):
        rows(runs, baseline="dito")


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=9))
def test_the_interval_is_scipys(pairs):
    own, other = zip(*pairs, strict=True)
    found = difference(dict(enumerate(own)), dict(enumerate(other)) | {99: 0})
    expected = [own[0] - other[0]] * 2
    if len({a - b for a, b in pairs}) > 1:
        expected = list(stats.ttest_rel(own, other).confidence_interval())
    assert [found.low, found.high] == pytest.approx(expected)


def test_one_seed_tells_nothing_apart(make_run, runs):
    scored(make_run, "fedavg", [50])
    scored(make_run, "ditto", [80])
    row = rows(runs)["Ditto"]
    assert (row["difference"], row["difference_low"], rows(runs)["FedAvg"]["rank"]) == (30, None, 1)


def test_a_failed_seed_is_counted_and_its_method_ranks_behind(make_run, runs):
    chance = {"summary": {"chance_accuracy": 10}}
    scored(make_run, "fedavg", [50, 51, 52], **chance)
    scored(make_run, "fedprox", [90, 10.4, 92], **chance)
    scored(make_run, "ditto", [70, 71], **chance)
    (make_run("ditto", 2, curve=(0,), finished=False) / "diverged.json").write_text('{"round": 1}')
    keys = ("rank", "seeds", "failed_seeds", "personalized_accuracy", "difference")
    assert {name: [row[key] for key in keys] for name, row in rows(runs).items()} == {
        "FedAvg": [1, 3, 0, 51, 0],
        "FedProx": [2, 2, 1, 91, 40],
        "Ditto": [2, 2, 1, 70.5, 20],
    }
    assert "FedProx failed under 1 of 3 seeds: seed 1 collapsed to chance" in warnings(runs)
    assert "seed 2 diverged in round 1" in warnings(runs)


def test_a_dead_global_model_fails_only_personal_models_that_went_with_it(make_run, runs):
    # Client 0 holds one class and client 1 two, so their own constants score 100 and 50.
    for seed, shared in enumerate([60, 10, 62]):
        for method, own in (("ditto", 55), ("apfl", 90)):
            make_run(method, seed, (100, own), (shared,), summary={"chance_accuracy": 10})
    found = {k: (row["failed_seeds"], row["global_accuracy"]) for k, row in rows(runs).items()}
    assert found == {"APFL": (0, None), "Ditto": (1, 61)}


def test_no_rank_is_better_than_that_of_a_higher_mean(make_run, runs):
    scored(make_run, "scaffold", [60, 61, 62])
    scored(make_run, "fedavg", [55, 56, 57])
    scored(make_run, "fedprox", [30, 75, 55])
    assert [row["rank"] for row in fedrt.report(runs).rows] == [1, 2, 2]


def noisy_line(rare):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2000, 2)).astype("float32")
    values = inputs[:, 0] + random.normal(0, 2 if rare else 0.1, 2000).astype("float32")
    return inputs, (values > 3.6).astype(int) if rare else values


def test_a_regression_that_blows_up_has_failed(runs):
    settings = TINY | {"data": noisy_line(rare=False), "model": "linear", "loss": "mse"}
    report = fedrt.sweep(local={"lr": [0.05, 1.2], "steps": 20}, out=runs, **settings)
    assert [(row["failed_seeds"], row["rank"]) for row in report.rows] == [(0, 1), (1, None)]
    assert "diverged" in report.runs[1]["failure"]


def test_a_model_that_learns_a_rare_class_without_ever_answering_it_has_not(runs):
    summary = fedrt.run(data=noisy_line(rare=True), model="linear", out=runs, **TINY).summary
    assert summary["global_accuracy"] == summary["chance_accuracy"]
    assert rows(runs)["FedAvg"]["failed_seeds"] == 0


def test_an_old_runs_traffic_is_unknown_where_personal_models_cost_some(make_run, runs):
    for method in ("fedavg", "ditto", "perfedavg"):
        make_run(method)
    found = {name: row["bytes"] for name, row in rows(runs).items()}
    assert found == {"FedAvg": 3000, "Ditto": 3000, "Per-FedAvg": None}


class Dead(FedAvg):
    """Under some seeds its hidden units all die, so only the last bias can still be tuned."""

    def server(self, fed):
        super().server(fed)
        if fed.random("luck").random() < 0.5:
            fed.model = fed.model.zeros()


class Explodes(FedAvg):
    def server(self, fed):
        fed.model *= float("inf")
        super().server(fed)


def test_real_collapses_and_divergences_survive_a_narrower_sweep(runs):
    settings = TINY | {"partition": "dirichlet", "partition.alpha": 0.1, "clients": 5, "rounds": 1}
    settings |= {"out": runs, "finetune.epochs": 4}
    fedrt.sweep(algorithm=["fedavg", Dead, Explodes], seed=range(4), **settings)
    fedrt.sweep(algorithm="fedavg", seed=0, **settings)
    report = fedrt.report(runs)
    dead = [own for own in report.runs if own["method"] == "Dead+FT" and own["failure"]]
    expected = [own["seed"] for own in report.runs if own["method"] == "Dead" and own["failure"]]
    assert 0 < len(expected) < 4
    assert [own["seed"] for own in dead] == expected
    # Far above a tenth, and still nothing but each client's commonest class.
    assert min(own["personalized_accuracy"] for own in dead) > 25
    found = rows(runs)
    assert (found["FedAvg+FT"]["failed_seeds"], found["Explodes"]["failed_seeds"]) == (0, 4)
    assert found["Explodes"]["rank"] is None
    assert len(json.loads((runs / "sweep.json").read_text())["failures"]) == 4
    assert all(report.render(format) for format in ("html", "latex", "markdown", "csv"))


def test_the_edge_of_every_selected_key_is_named(make_run, runs):
    for rate in (0.01, 0.1, 1.0):
        for momentum in (0.1, 0.5, 0.9):
            score = 50 + 10 * momentum + 5 * (rate == 0.1)
            make_run(local__lr=rate, local__momentum=momentum, validation=score)
    found = fedrt.report(runs, select=["local.lr", "local.momentum"]).warnings
    assert [own for own in found if "an end" in own] == [
        "FedAvg chose local.momentum=0.9, at an end of the values that were tried."
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"model__projection": 256},
        {"partition__unlabelled": 200},
        {"partition__local_test": "matched"},
        {"summary": {"split_sha256": "b"}},
        {"summary": {"split_sha256": "a", "model_code": "b"}},
    ],
)
def test_other_models_or_splits_are_neither_ranked_together_nor_paired(make_run, runs, other):
    scored(make_run, "fedavg", [50, 60], summary={"split_sha256": "a", "model_code": "a"})
    scored(make_run, "fedprox", [51, 61])
    scored(make_run, "moon", [70, 80], **other)
    found = rows(runs)
    assert found["FedAvg"]["setting"] == found["FedProx"]["setting"] != found["MOON"]["setting"]
    assert (found["FedProx"]["rank"], found["MOON"]["difference"]) == (1, None)


def test_no_table_joins_the_two_kinds_of_test(make_run, runs):
    for rule, winner in (("matched", "ditto"), ("by_class", "fedavg")):
        for method in ("fedavg", "ditto"):
            scores = [50 + 10 * (method == winner) + seed for seed in range(2)]
            scored(make_run, method, scores, partition__local_test=rule)
    report = fedrt.report(runs)
    assert all(row["average_rank"] == row["rank"] for row in report.rows)
    lines = report.render("markdown").decode().splitlines()
    assert not any("matched" in line and "by_class" in line for line in lines)


def test_clients_without_test_rows_are_counted(runs):
    settings = {"partition": "dirichlet_client", "clients": 400, "cohort": 20, "model": "linear"}
    result = fedrt.run(out=runs, **TINY | settings)
    count = sum(not client["test_size"] for client in result.clients)
    assert rows(runs)["FedAvg"]["clients_without_test"] == count >= 400 - 364
    assert "Clients without test rows" in str(fedrt.report(runs))


def test_the_spreadsheet_guard_shows_in_csv_files_only(tmp_path, runs):
    names = ["-east", "=west", "'@north"]
    lines = [f"{name},{i % 5},{i % 5 // 3}" for name in names for i in range(20)]
    (tmp_path / "t.csv").write_text("\n".join(["client,x,label", *lines]))
    result = fedrt.run(data={"path": tmp_path / "t.csv"}, out=runs, **TINY)
    assert {own["name"] for own in result.clients} == set(names)
    assert {own["name"] for own in fedrt.report(runs).clients} == set(names)
    assert all(f",'{name}," in (runs / "clients.csv").read_text() for name in names)
    assert "'=west" not in str(fedrt.report(runs))
    assert result.personal_model("=west")


def test_what_one_method_needs_all_get_and_later_ones_too(fedrt_command):
    words = ["sweep", "out=s", "seed=0,1", *WORDS, "rounds=1", "local.steps=9"]
    status, out, _ = fedrt_command(*words, "algorithm=fedavg,moon,feddf,fedbn,fedfomo")
    assert status == 0
    needs = "model.projection=256", "partition.unlabelled=200", "model=mlp_bn", "validation=0.2"
    assert all(need in out.partition("[ 1/10]")[0] for need in needs)
    assert fedrt_command(*words, "algorithm=ditto")[0] == 0
    assert "2 finished, 0 to go" in fedrt_command(*words, "algorithm=fedavg")[1]
    report = fedrt.report("s")
    summaries = [(run["seed"], fedrt.load(run["folder"]).summary) for run in report.runs]
    assert len({(seed, own["split_sha256"], own["parameters"]) for seed, own in summaries}) == 2
    assert (len(summaries), {row["setting"] for row in report.rows}) == (12, {""})


def test_needs_that_conflict_or_come_late_are_refused_with_a_remedy_that_works(fedrt_command):
    status, _, error = fedrt_command("sweep", "algorithm=fedfomo,subfedavg", "dry_run=true")
    assert (status, "add, say, partition.validation=0.2" in error) == (2, True)
    words = ["sweep", "out=s", *WORDS]
    assert fedrt_command(*words)[0] == 0
    status, _, error = fedrt_command(*words, "algorithm=fedavg,moon")
    assert (status, "add model.projection=none" in error) == (2, True)
    status, out, _ = fedrt_command(*words, "algorithm=fedavg,moon", "model.projection=none")
    assert (status, "1 finished, 1 to go" in out, "†" in out) == (0, True, False)


@pytest.mark.parametrize(("source", "pool"), [("gfl1", 5000), ("fz_global", 0)])
def test_only_a_named_sweep_keeps_its_benchmarks_protocol(runs, source, pool):
    sweep = Sweep.of(source, {"algorithm": ["fedavg", "feddf"], "preset": ["gfl1"]}, runs)
    pools = {p.config.algorithm.name: p.config.partition.unlabelled for p in sweep.points.values()}
    assert pools == {"fedavg": pool, "feddf": 5000}
    assert sweep.apart == ([] if pool else ["partition.unlabelled"])


def test_a_row_that_is_meant_to_differ_is_ranked_and_marked(runs):
    own = {"methods.moon.model.projection": 8}
    report = fedrt.sweep(algorithm=["fedavg", "moon"], out=runs, **own, **TINY | {"rounds": 4})
    found = {row["method"]: (row["rank"], row["departures"]) for row in report.rows}
    assert found == {"FedAvg": (1, ""), "MOON": (1, "model.projection=8")}
    assert "MOON †" in str(report)
    assert r"MOON \dag{}" in report.render("latex").decode()


def test_a_sweep_of_format_1_is_reused_only_where_it_means_the_same(runs):
    shutil.copytree(Path(__file__).with_name("formats") / "v1", runs)
    old = rows(runs)
    assert old["FedAvg"]["bytes"] == 2 * 3 * 2 * 650 * 4
    assert old["FedAvg"]["client_flops"] is old["FedAvg+FT"]["bytes"] is None
    assert "unknown" in str(fedrt.report(runs))

    def states(**settings):
        axes = {"model": ["linear"], "clients": [3], "rounds": [2], "algorithm": ["fedavg+ft"]}
        sweep = Sweep.of(None, axes | {"partition": ["iid", "dirichlet"]} | settings, runs)
        return [path not in check(sweep.points, [], force=False)[0] for path in sweep.points]

    assert states() == [True, False]
    assert states(partition=["dirichlet"], **{"partition.local_test": ["by_class"]}) == [True]
