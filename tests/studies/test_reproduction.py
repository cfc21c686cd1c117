"""The results here are made up, or are the published ones, and go only into temporary folders."""

import importlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedrt import InputError
from fedrt.studies.comparison import average_ranks

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def tool():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        names = ("claims", "document", "results", "sources", "studies")
        modules = {name: importlib.import_module(f"reproduction.{name}") for name in names}
        yield SimpleNamespace(main=importlib.import_module("reproduce").main, **modules)


def statuses(tool, records, **shared):
    records = [{"scale": "full", "variant": "definition"} | shared | own for own in records]
    verdicts = tool.claims.judge(tool.results.Results(records))
    return {number: verdict.status for number, verdict in enumerate(verdicts, 1)}


def study(name, records, **head):
    return {
        "study": name,
        "table": "main",
        "preset": "gfl1",
        "variant": "definition",
        "scale": "full",
        "data": "made up",
        "changes": [],
        "planned": 9,
        "machines": ["an abacus"],
        "failures": {},
        "records": [own | {"run": str(number)} for number, own in enumerate(records)],
    } | head


def test_the_rank_rule_gives_all_98_published_ranks(tool):
    paper, checked = tool.results.published(), 0
    for row in paper.records:
        if "average_rank" in row:
            own = paper.where(
                table=row["table"], **({"preset": row["preset"]} if row["preset"] else {})
            )
            columns = {}
            for cell in own.records:
                federated = cell["method"] not in tool.claims.BASELINES
                if (
                    cell["preset"].startswith("fb_")
                    and federated
                    and "personalized_accuracy" in cell
                ):
                    column = columns.setdefault((cell["preset"], cell["level"]), {})
                    column[cell["method"]] = cell["personalized_accuracy"]
            assert (
                average_ranks(list(map(tool.claims.ranks, columns.values())))[row["method"]]
                == row["average_rank"]
            )
            checked += 1
    assert checked == 98


def test_the_published_tables_bear_out_the_claims_that_rest_on_them(tool):
    records = tool.results.published().records
    tabled = {8, 9, 10, 11, 12, 13, 16, 17, 18, 19}
    assert statuses(tool, records) == {
        n: "held" if n in tabled else "not run" for n in range(1, 20)
    }
    figures = ("global_accuracy", "personalized_accuracy", "fairness_std", "traffic_params")
    upside_down = [
        own | {k: -own[k] for k in (*figures, "newcomer_accuracy") if k in own} for own in records
    ]
    assert {n for n, own in statuses(tool, upside_down).items() if own == "not held"} == tabled


def test_half_a_claim_can_fail_it_but_not_hold_it(tool):
    first = tool.results.published().where(preset="gfl1").records
    assert statuses(tool, first)[8] == "not run"
    weaker = [
        own | {"global_accuracy": 47} if own["method"] == "SCAFFOLD" else own for own in first
    ]
    assert statuses(tool, weaker)[8] == "not held"
    assert statuses(tool, weaker, scale="cut")[8] == "not run"
    assert statuses(tool, weaker, variant="code")[8] == "not run"


def test_a_method_that_always_diverged_is_beaten_and_one_that_never_ran_is_not(tool):
    rest = [own for own in tool.results.published().records if own["method"] != "pFedMe"]
    assert statuses(tool, rest)[9] == "not run"
    failed = {"table": "main", "method": "pFedMe", "diverged": 1}
    diverged = [failed | {"preset": preset} for preset in ("pfl1", "pfl2")]
    assert statuses(tool, rest + diverged)[9] == "held"


def plotted(tool):
    """Results as the papers describe their plots."""
    for epochs in (1, 10):
        for partition, levels in (tool.claims.LEVELS | {"iid": [None]}).items():
            shared = 49 if (epochs, partition) == (10, "label_skew") else 46 if epochs == 10 else 50
            edge = 8 if partition == "label_skew" else 0.3 if epochs == 1 else 0.5
            for level in levels:
                own = {
                    "table": "thresholds",
                    "partition": partition,
                    "level": level,
                    "epochs": epochs,
                }
                tuned = 60 + epochs if level and level < edge else 40
                yield own | {"method": "FedAvg", "global_accuracy": shared}
                yield own | {"method": "FedAvg+FT", "personalized_accuracy": tuned}
                yield own | {"method": "Local", "personalized_accuracy": tuned - 2}
    for partition in tool.claims.LEVELS:
        for rate, value in zip(tool.claims.RATES, (20, 30, 36, 42, 45), strict=True):
            own = {
                "partition": partition,
                "epochs": 1,
                "sample_rate": rate,
                "global_accuracy": value,
            }
            yield own | {"table": "sample_rate", "method": "FedAvg"}
    own = {"table": "metric", "partial_test": [42, 40]}
    yield own | {"method": "FedAvg", "last_rounds": [40] * 8 + [37, 44]}
    yield own | {"method": "FedAvg+FT"}
    for preset in tool.studies.FEDBENCH:
        for method, rounds in (("FedAvg", 10), ("Ditto", 12), ("FedMe", 40)):
            own = {"method": method, "rounds_to_settle": rounds, "largest_fall": 1}
            yield own | {"table": "main", "preset": preset}
        for method in tool.results.published().where(table="cost").distinct("method"):
            seconds = {"FedMe": 3, "Ditto": 2, "pFedMe": 5}.get(method, 1)
            yield {"table": "cost", "preset": preset, "method": method, "seconds": seconds}


def test_the_claims_that_rest_on_plots(tool):
    plots, records = {1, 2, 3, 4, 5, 6, 7, 14, 15}, list(plotted(tool))
    assert statuses(tool, records) == {n: "held" if n in plots else "not run" for n in range(1, 20)}
    flat = {"last_rounds": [40] * 10, "partial_test": [40, 40], "rounds_to_settle": 5, "seconds": 1}
    flat |= {"global_accuracy": 50, "personalized_accuracy": 30}
    dull = [own | {key: value for key, value in flat.items() if key in own} for own in records]
    for own in dull:
        if own["table"] == "sample_rate":
            own["global_accuracy"] = 30
    assert {n for n, own in statuses(tool, dull).items() if own == "not held"} == plots


def test_a_level_that_diverged_is_left_out_and_one_that_never_ran_is_missed(tool):
    case = {"table": "thresholds", "partition": "dirichlet", "level": 1.0, "epochs": 10}
    rest = [own for own in plotted(tool) if not case.items() <= own.items()]
    diverged = [case | {"method": "FedAvg", "diverged": 36}]
    for records, status in ((rest, "not run"), (rest + diverged, "held")):
        assert {statuses(tool, records)[claim] for claim in (3, 4, 5, 6)} == {status}


def test_the_page_sets_ours_beside_the_published(tool, tmp_path, monkeypatch):
    found = {"main.pfl1.Ditto": "It died"}
    monkeypatch.setitem(tool.document.DEPARTURES, "found", found)

    def runs(**scores):
        return [
            {"method": method, "seed": seed, "global_accuracy": score}
            for method, own in scores.items()
            for seed, score in enumerate(own)
        ]

    failed = [{"method": method, "diverged": 7} for method in ("FedAvg", "FedProx")]
    cut = [{"method": "Ditto", "personalized_accuracy": 80}]
    cost = [{"method": "FedAvg", "traffic_params": 442944, "seconds": 1.5}]
    thresholds = [own for own in plotted(tool) if own["table"] in ("thresholds", "sample_rate")]
    for own in (
        study("a", runs(FedAvg=[45, 47], MOON=[55], SCAFFOLD=[47], FedDF=[44]) + failed),
        study("b", runs(SCAFFOLD=[56]), variant="code", failures={"seed=1": "A disk is full."}),
        study("g", [{"method": "MOON", "traffic_params": 12345}], preset="gfl2", table="one_round"),
        study("c", cut, preset="fb_mnist", scale="cut"),
        study("d", cost, preset="fb_sent140", table="cost", scale="random"),
        study("e", [{"method": "CFL", "personalized_accuracy": 60}], preset="pfl1"),
        study("h", cut, preset="pfl1"),
        study(
            "i", [{"method": "Ditto", "newcomer_accuracy": 70}], preset="pfl1", table="newcomers"
        ),
        study("f", thresholds, preset="pfl1"),
    ):
        tool.results.write_study(tool.results.path_of(tmp_path, own["study"]), own)
    assert tool.main(["--document", f"--results={tmp_path}", f"--page={tmp_path / 'page.md'}"]) == 0
    page = (tmp_path / "page.md").read_text("utf-8")
    for text in (
        "| FedAvg | 44.89 ± 0.20 | 46.00 ± 1.00 (1 diverged) | 3 | +1.11 |  |  |",
        "| FedProx | 46.01 ± 0.46 | diverged | 1 |  |  | Unexplained.",
        "| gfl2 | MOON | 12,345 |",
        "| FedNova | 44.59 ± 0.60 | not run |",
        "| MOON | 45.60 ± 0.31 | 55.00 | 1 | +9.40 |  | Unexplained. |",
        "| -9.85 | 56.00 | Within 3 points as its code.",
        "| +16.57 |  | Unexplained. The benchmark's code differs",
        "| +43.17 | No target",
        "| +9.03 | It died. |",
        "| +7.45 | Unexplained. |",
        "`fb_mnist`, **cut down**",
        "| Ditto | 99.22 ± 0.06 | 80.00 | 1 |\n",
        "`fb_sent140`, on **random data**",
        "| FedAvg | 161,344 | 442,944 | +281,600 | 1.50 |",
        "| label_skew | 8 | 1 | threshold | global | 50.00 | 40.00 | 38.00 |",
        "| dirichlet | 1 | FedAvg | 20.00 | 30.00 |",
        "| b | seed=1 | A disk is full. |",
        "5 held, 0 not held, 14 not run",
        "Morafah, Wang and Lin",
    ):
        assert text in page


def test_the_committed_page_is_made_from_the_committed_results(tool):
    made = tool.document.render(tool.results.read_all(ROOT / "benchmarks" / "results"))
    assert (ROOT / "docs" / "reproduction.md").read_text("utf-8") == made


def test_a_study_keeps_its_results_as_they_come_and_is_not_repeated(tool, tmp_path, monkeypatch):
    settings = {"data": "digits", "model": "linear", "model.init": "default", "clients": 3}
    settings |= {"cohort": 3, "rounds": 2, "local.epochs": 1, "local.steps": 3, "seed": 0}
    tiny = tool.studies.Study("fz_metric", "pfl1", "metric", settings, "cut")
    monkeypatch.setitem(tool.studies.STUDIES, "tiny", tiny)
    places = [f"--{name}={tmp_path / name}" for name in ("runs", "results", "page")]
    words = [*places, "tiny", "workers=0", "engine=sequential"]
    assert tool.main(words) == 0
    saved = (path := tool.results.path_of(tmp_path / "results", "tiny")).read_text()
    base, tuned = json.loads(saved)["records"]
    assert base["partial_test"][-1] == base["last_rounds"][-1]
    assert tuned["partial_test"][-1] == tuned["personalized_accuracy"]
    assert "| tiny | cut down |" in (tmp_path / "page").read_text("utf-8")

    shutil.rmtree(tmp_path / "runs")
    assert tool.main(words) == 0
    assert path.read_text() == saved
    assert not list((tmp_path / "runs").glob("*/config.toml"))
    assert tool.main([*words, "rounds=2"]) == 0
    with pytest.raises(InputError, match="other settings"):
        tool.main([*words, "rounds=3"])
    with pytest.raises(InputError, match="other settings"):
        tool.main([*words, "algorithm.weights=uniform"])


def test_a_run_that_diverges_is_a_result(tool, tmp_path, monkeypatch):
    settings = {"data": "digits", "model": "mlp", "model.init": "default", "clients": 3}
    settings |= {"cohort": 3, "algorithm": "fedavg+ft", "local.lr": 1e30, "seed": 0}
    monkeypatch.setitem(
        tool.studies.STUDIES, "wild", tool.studies.Study("fz_global", "gfl1", "main", settings)
    )
    places = [f"--{name}={tmp_path / name}" for name in ("runs", "results", "page")]
    assert tool.main([*places, "wild", "workers=0", "engine=sequential"]) == 0
    (saved,) = tool.results.read_all(tmp_path / "results")
    assert {own["method"]: own["diverged"] for own in saved["records"]} == {
        "FedAvg": 1,
        "FedAvg+FT": 1,
    }
    assert not saved["failures"]
