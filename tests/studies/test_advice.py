import numpy as np
import pytest

import fedrt
from fedrt.launcher.settings import PRESETS, parse_words, read_source
from fedrt.studies.advice import full_situation, plain_situation, verdict


def advise(epochs, **partition):
    name = "dirichlet" if "alpha" in partition else "label_skew"
    return fedrt.advise("pfl1", partition=partition | {"name": name}, local={"epochs": epochs})


@pytest.mark.parametrize(
    ("epochs", "level", "approach"),
    [
        (1, {"alpha": 0.2}, "personalized"),
        (5, {"alpha": 0.3}, "personalized"),
        (5, {"alpha": 0.4}, "global"),
        (10, {"alpha": 0.4}, "personalized"),
        (20, {"alpha": 0.8}, "global"),
        (10, {"classes": 3}, "personalized"),
        (5, {"classes": 8}, "global"),
        (20, {"classes": 8}, "personalized"),
        (20, {"classes": 9}, "global"),
    ],
)
def test_table_one(epochs, level, approach):
    advice = advise(epochs, **level)
    assert (advice.approach, advice.outside) == (approach, ())


def test_it_says_where_the_two_tables_disagree():
    assert "against Table I" in str(advise(10, alpha=0.4))
    assert "against Table I" not in str(advise(5, alpha=0.4))


def test_between_tabulated_epochs_it_answers_only_where_both_agree():
    assert [advise(7, alpha=a).approach for a in (0.1, 0.4, 0.6)] == [
        "personalized",
        None,
        "global",
    ]


@pytest.mark.parametrize(
    ("word", "text"),
    [
        ("clients=50", "20, 100 or 500 clients, not 50"),
        ("cohort=90", "not 0.9"),
        ("local.epochs=2", "local epochs, not 2"),
        ("partition.classes=6", "not 0.6"),
        ("data=mnist", "not mnist"),
        ("partition=shards", "not shards"),
    ],
)
def test_it_says_when_a_setting_lies_outside(fedrt_command, word, text):
    status, out, _ = fedrt_command("advise", "pfl1", word)
    assert (status, text in out, "measure=true" in out) == (0, True, True)


@pytest.mark.parametrize(
    "word", ["partition.classes=10", "partition.alpha=0.1", "cohort=101", "client=5", "clients=x"]
)
def test_impossible_settings_are_refused(fedrt_command, word):
    assert fedrt_command("advise", "pfl1", word)[:2] == (2, "")


@pytest.mark.parametrize(
    "line",
    [
        "",
        "partition=dirichlet",
        "partition=label_skew clients=7 sample_rate=0.3",
        "pfl1 partition=dirichlet cohort=30",
        "pfl2 partition=label_skew partition.classes=30",
        *(name for name in PRESETS if not name.startswith("fb_")),
    ],
)
def test_the_quick_reading_is_the_full_one(line):
    source, layer = parse_words(line.split())
    preset = read_source(source) if source else {}
    assert plain_situation(source, preset, layer) == full_situation([preset, layer])


@pytest.mark.parametrize(
    ("shared", "tuned", "alone", "approach"),
    [
        ((70, 71, 72), (75, 74, 73), (50, 50, 50), "personalized"),
        ((70, 71, 72), (69, 70, 71), (50, 50, 50), "global"),
        ((70, 71, 72), (90, 90, 71), (50, 50, 50), None),
        ((70, 71, 72), (60, 60, 60), (80, 80, 80), "personalized"),
    ],
)
def test_a_measured_answer_needs_the_same_winner_under_every_seed(
    make_run, runs, shared, tuned, alone, approach
):
    for seed in range(3):
        # The test scores point the other way, and must not count.
        for scores, method, epochs in (
            (shared, "fedavg", 0),
            (tuned, "fedavg", 1),
            (alone, "local", 0),
        ):
            tested = (100 - scores[seed],) * 2
            make_run(method, seed, tested, validation=scores[seed], finetune__epochs=epochs)
    (setting,) = fedrt.report(runs).comparison.settings
    advice = verdict({row.label: row for row in setting.rows}, runs)
    assert advice.approach == approach
    assert f"training alone? {'Yes' if alone[0] == 50 else 'No'}" in str(advice)


def test_it_measures_on_a_users_own_data(fedrt_command, tmp_path):
    # Half of the clients hold the opposite labels, so no single model can serve them all.
    inputs, owners = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) % 4
    np.savez(tmp_path / "d.npz", x=inputs, y=(inputs[:, 0] > 0) ^ (owners % 2), client=owners)
    words = ["data.path=d.npz", "model=linear", "rounds=1", "local.lr=1", "engine=sequential"]
    status, out, _ = fedrt_command("advise", *words)
    assert (status, "not natural" in out) == (0, True)
    status, out, _ = fedrt_command("advise", *words, "measure=true", "workers=0", "quiet=true")
    assert (status, out.splitlines()[0]) == (0, "This setting rewards personalized methods.")
    assert len(fedrt.report("runs/advise").runs) == 9


@pytest.mark.parametrize(
    ("rule", "alpha", "approach"),
    [
        ("by_class", 0.8, "global"),
        ("matched", 0.8, None),
        ("matched", 0.3, "personalized"),
        ("whole", 0.1, "global"),
    ],
)
def test_the_tables_answer_for_the_runs_own_test_mix(rule, alpha, approach):
    partition = {"name": "dirichlet", "alpha": alpha, "local_test": rule}
    assert fedrt.advise("pfl1", partition=partition, local={"epochs": 1}).approach == approach


@pytest.mark.parametrize(("rule", "approach"), [("matched", "personalized"), ("whole", "global")])
def test_measuring_answers_for_the_runs_own_test_mix(tmp_path, rule, approach):
    partition = {"name": "dirichlet", "alpha": 0.1, "local_test": rule}
    settings = {"model": "linear", "rounds": 3, "workers": 0, "quiet": True, "out": tmp_path}
    assert fedrt.advise(measure=True, partition=partition, **settings).approach == approach
