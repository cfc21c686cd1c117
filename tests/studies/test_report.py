import json
import subprocess
import sys

import pytest

import fedrt
from fedrt.studies.comparison import average_ranks
from fedrt.studies.figures import RELEASED, measures_of
from fedrt.studies.tables import number


def rows(*folders, **options):
    return {row["method"]: row for row in fedrt.report(*folders, **options).rows}


def warnings(runs):
    return "\n".join(fedrt.report(runs).warnings)


def test_figures_are_means_and_population_spreads_over_seeds(make_run, runs):
    setup = {"setup": {"bytes": {"payload_up": 500}, "seconds": {"total": 4}}, "epsilon": 2.5}
    make_run(seed=0, clients=(40, 60), curve=(30, 50, 70), summary=setup, simulated=10)
    make_run(seed=1, clients=(50, 90), curve=(55, 40, 80), summary=setup, simulated=20)
    row = rows(runs, target=50)["FedAvg"]
    expected = {
        "global_accuracy": (75, 5),
        "personalized_accuracy": (60, 10),
        "fairness_std": (15, 5),
        "worst_tenth": (45, 5),
        "epsilon": (2.5, 0),
        "bytes": (3500, 0),
        "bytes_per_client_round": (500, 0),
        "seconds": (10, 0),
        "seconds_per_round": (2, 0),
        "simulated_seconds": (45, 15),
        "rounds_to_target": (1.5, 0.5),
        "bytes_to_target": (2000, 500),
        "seconds_to_target": (7, 1),
        "simulated_seconds_to_target": (20, 0),
    }
    assert {name: (row[name], row[f"{name}_spread"]) for name in expected} == expected
    assert "Privacy epsilon" in str(fedrt.report(runs))


def test_a_target_that_some_seed_misses_has_no_mean(make_run, runs):
    make_run(seed=0, curve=(30, 70))
    make_run(seed=1, curve=(30, 80))
    make_run("fedprox", curve=(10, 20))
    assert rows(runs, target=75)["FedAvg"]["rounds_to_target"] is None
    text = str(fedrt.report(runs, target=75))
    assert ("in 1 of 2 seeds" in text, "not reached" in text) == (True, True)
    assert rows(runs)["FedAvg"]["target"] == 67


def test_ranks_that_every_seed_agrees_on_follow_fedbench(make_run, runs):
    scores = {"ditto": (80, 50), "apfl": (80, 70), "fedavg": (60, 60), "local": (99, 99)}
    for method, both in scores.items():
        for alpha, score in zip((0.1, 0.5), both, strict=True):
            for seed in range(2):
                make_run(method, seed, clients=(score + seed, score), partition__alpha=alpha)
    found = [
        (r["setting"], r["method"], r["rank"], r["average_rank"]) for r in fedrt.report(runs).rows
    ]
    assert found == [
        ("partition.alpha=0.1", "APFL", 1, 1.0),
        ("partition.alpha=0.1", "Ditto", 1, 2.0),
        ("partition.alpha=0.1", "FedAvg", 3, 2.5),
        ("partition.alpha=0.1", "Local", None, None),
        ("partition.alpha=0.5", "APFL", 1, 1.0),
        ("partition.alpha=0.5", "FedAvg", 2, 2.5),
        ("partition.alpha=0.5", "Ditto", 3, 2.0),
        ("partition.alpha=0.5", "Local", None, None),
    ]


def test_average_ranks_round_half_up_and_need_every_setting():
    columns = [{"a": 1, "b": 2}, {"a": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}]
    assert average_ranks(columns) == {"a": 1.3}


def test_global_methods_are_ranked_by_global_accuracy(make_run, runs):
    def order(**options):
        return [(name, row["rank"]) for name, row in rows(runs, **options).items()]

    for seed in range(2):
        make_run("fedavg", seed, clients=(90, 90), curve=(20,))
        make_run("fedprox", seed, clients=(20, 20), curve=(50,))
    assert order() == [("FedProx", 1), ("FedAvg", 2)]
    assert order(metric="personalized") == [("FedAvg", 1), ("FedProx", 2)]
    for seed in range(2):
        make_run("ditto", seed, clients=(15, 15), curve=(99,))
    assert order() == [("FedAvg", 1), ("FedProx", 2), ("Ditto", 3)]


def test_a_fine_tuned_run_gives_two_rows(make_run, runs):
    make_run(clients=(80, 90), before=(40, 60))
    found = rows(runs)
    assert [found[m]["personalized_accuracy"] for m in ("FedAvg", "FedAvg+FT")] == [50, 85]
    assert [found[m]["fairness_std"] for m in ("FedAvg", "FedAvg+FT")] == [10, 5]
    make_run(clients=(40, 60))
    assert rows(runs)["FedAvg"]["seeds"] == 1
    assert "repeats" not in warnings(runs)


def test_options_make_rows_and_conditions_make_settings(make_run, runs):
    for data, rate, rounds in (("mnist", 0.1, 2), ("cifar10", 0.01, 3)):
        shared = {"data__name": data, "local__lr": rate}
        make_run("local", curve=(None,), **shared)
        for mu in (0.1, 1.0):
            make_run("fedprox", curve=(50,) * rounds, algorithm__mu=mu, **shared)
    report = fedrt.report(runs)
    assert {(row["setting"], row["method"]) for row in report.rows} == {
        (f"data={data}", method)
        for data in ("mnist", "cifar10")
        for method in ("Local", "FedProx (mu=0.1)", "FedProx (mu=1)")
    }
    assert "Not comparable in rounds: it is 2, but 1 for Local. (In data=mnist.)" in report.warnings


def test_comparable_runs_get_no_warning(make_run, runs):
    for seed in range(3):
        make_run("fedavg", seed, compression__name="none", data__path=f"/host{seed}/d.npz")
        make_run(
            "fedavg", seed, compression__name="topk", compression__ratio=0.1, data__path="/d.npz"
        )
        make_run("ditto", seed, local__lr=0.5, compression__name="none", data__path="/d.npz")
    assert fedrt.report(runs).warnings == []
    assert len(fedrt.report(runs).rows) == 3


@pytest.mark.parametrize(
    ("second", "warning"),
    [
        ({}, "Under three seeds, so a difference may be chance: Ditto, FedAvg."),
        ({"seed": 1}, "different seeds"),
        ({"local__batch_size": 5}, "Not comparable in local.batch_size"),
        ({"summary": {"identity": {"data": "b"}}}, "met other data"),
        ({"workers": 4}, "Seconds are not comparable"),
        ({"summary": {"versions": {"torch": "1"}}}, "different versions"),
        ({"finished": False}, "(3 of 3 rounds)"),
        ({"method": "fedavg"}, "Left out as repeats"),
        ({"method": "fedavg", "local__lr": 0.5}, "Add select=local.lr"),
        ({"summary": {"format_version": 3}}, "a later fedrt"),
    ],
)
def test_warnings(make_run, runs, second, warning):
    make_run()
    make_run(**{"method": "ditto"} | second)
    assert warning in warnings(runs)


def test_a_search_hides_the_other_values_and_passes_over_one_that_failed(make_run, runs):
    for seed in range(2):
        make_run(seed=seed, local__lr=0.01, validation=60, clients=(99, 99))
        make_run(seed=seed, local__lr=0.1, validation=70, clients=(10, 10))
        make_run(seed=seed, local__lr=1.0, validation=90, clients=(99, 99), finished=seed == 0)
    report = fedrt.report(runs, select="local.lr")
    assert [(row["method"], row["personalized_accuracy"]) for row in report.rows] == [
        ("FedAvg", 10)
    ]
    assert "99.00" not in str(report)


def test_a_search_without_validation_data_is_refused(make_run, runs):
    make_run(local__lr=0.1)
    make_run(local__lr=0.2)
    with pytest.raises(fedrt.InputError, match="never on test data"):
        fedrt.report(runs, select="local.lr")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("summary.json", "{"),
        ("summary.json", "[]"),
        ("summary.json", "[" * 100_000),
        ("rounds.jsonl", ""),
        ("rounds.jsonl", "3\n"),
        ("clients.csv", "client;accuracy\n0;40,5\n"),
        ("config.toml", "format_version = 1"),
    ],
    ids=range(7),
)
def test_a_damaged_run_is_named_and_left_out(make_run, runs, name, text):
    make_run()
    (path := make_run("ditto") / name).write_text(text)
    assert list(rows(runs)) == ["FedAvg"]
    assert f"{path} is not as fedrt wrote it" in warnings(runs)


def test_files_that_passed_through_windows_read_the_same(make_run, runs):
    folder = make_run()
    before = fedrt.report(runs).rows
    for path in folder.iterdir():
        path.write_bytes(
            b"\xef\xbb\xbf" + path.read_text().replace("\n", "\r\n").encode() + b"\r\n"
        )
    assert fedrt.report(runs).rows == before


def test_a_run_that_is_being_written_is_only_unfinished(make_run, runs):
    make_run()
    with (make_run("ditto", finished=False) / "rounds.jsonl").open("a") as file:
        file.write('{"round": 4, "cli')
    assert "unfinished" in warnings(runs)


def test_the_checklist_is_filled_in(make_run, runs):
    setting = {"data__name": "cifar10", "cohort": 10, "local__epochs": 10}
    folder = make_run(clients=(50, 50), **setting)
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("clients = 2", "clients = 100"))
    (folder / "transform.json").write_text(json.dumps({"divide_by": 255, "mean": [0.5]}))
    text = fedrt.report(runs).render("markdown").decode()
    for line in (
        "| The setting rewards global methods | no | This setting rewards personalized methods. |",
        "| Sample rate (C) | yes | 0.1, or 10 clients a round |",
        "| Partition and level | yes | dirichlet, alpha=0.1, local_test=by_class |",
        "as the mean of the last 1 round",
        r"| Preprocessing | yes | divide_by 255, mean \[0.5\] |",
        "| At least three runs | no |",
        "local.lr=0.1",
    ):
        assert line in text


@pytest.mark.parametrize(
    ("figure", "values", "texts"),
    [
        ("global_accuracy", (44.891, 0.2), ["44.89", "0.20"]),
        ("bytes", (44_168_000, 4_416_800), ["44.2", "4.4 MB"]),
        ("bytes", (0,), ["0 B"]),
        ("seconds", (0.01234, 0.0011), ["0.0123", "0.0011"]),
        ("seconds", (12345.6,), ["12,346"]),
        ("rounds_to_target", (7.0,), ["7"]),
    ],
)
def test_numbers(figure, values, texts):
    assert number(measures_of(RELEASED, "accuracy", {})[figure], *values) == texts


def test_records_are_flat_and_pandas_takes_them(make_run, runs):
    make_run(clients=(80, 90), before=(40, 60))
    make_run("ditto")
    report = fedrt.report(runs)
    tables = [report.rows, report.runs, report.rounds, report.clients]
    assert list(map(len, tables)) == [3, 3, 6, 6]
    values = (value for table in tables for record in table for value in record.values())
    assert all(isinstance(value, str | int | float | None) for value in values)
    pandas = pytest.importorskip("pandas")
    means = pandas.DataFrame(report.clients).groupby("method").accuracy.mean()
    assert dict(means) == {"Ditto": 50, "FedAvg": 50, "FedAvg+FT": 85}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the runs"),
        (["missing"], "is not a folder"),
        (["runs", "target=0.8"], "target=80"),
        (["runs", "target=80,5"], "no number"),
        (["runs", "target=nan"], "impossible"),
        (["runs", "metric=best"], "Unknown metric"),
        (["runs", "outt=a.md"], "Did you mean 'out'"),
        (["runs", "out=a.docx"], "Cannot tell a format"),
        (["runs", "out=runs/run0/clients.csv"], "never overwritten"),
    ],
)
def test_bad_words_are_refused(fedrt_command, make_run, words, message):
    make_run()
    status, out, error = fedrt_command("report", *words)
    assert (status, out, message in error) == (2, "", True), error


def test_report_advise_and_help_do_not_import_torch(make_run, runs):
    make_run()
    commands = [["--help"], ["sweep"], ["advise", "gfl1"], ["report", str(runs)]]
    script = (
        "import sys\nfrom fedrt.launcher.cli import main\n"
        f"for sys.argv[1:] in {commands!r}:\n"
        "    main()\n"
        "import fedrt.studies.page\nassert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
