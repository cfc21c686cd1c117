import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt import InputError
from fedrt.studies.grid import SWEEPS, Grid, split_values
from fedrt.studies.plan import plan
from fedrt.studies.running import Sweep

NOWHERE = Path("no such folder")


def configs(*words, source=None):
    axes = {key: split_values(key, value) for key, value in (w.split("=", 1) for w in words)}
    return [point.config for point in plan(Grid.of(source, axes), NOWHERE).points]


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("0.1,1e-2", ["0.1", "1e-2"]),
        ("0..2,7", ["0", "1", "2", "7"]),
        ("[1,8,8],[64]", ["[1,8,8]", "[64]"]),
        ("'a,b',c", ["'a,b'", "c"]),
        ("../data", ["../data"]),
    ],
)
def test_commas_part_values(word, values):
    assert split_values("key", word) == values


@given(st.lists(st.lists(st.integers(0, 99), min_size=1).map(str), min_size=1))
def test_lists_stay_whole(lists):
    assert split_values("key", ",".join(lists)) == lists


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("local.lr=0,01", "decimals with a point"),
        ("data.mean=0.5,0.5,0.5", "brackets"),
        ("seed=0,,1", "empty value"),
        ("seed=3..1", "count upward"),
        ("seed=0..999999999999", "at most"),
        ("seeds=0,1", "Did you mean 'seed'"),
        ("algorithm=fedavg,fedprx", "Did you mean 'fedprox'"),
        ("algorithm.mu=0.1,1", "algorithm.mu"),
        ("rounds=1,0", "rounds=0 is impossible"),
    ],
)
def test_bad_words_are_refused(word, message):
    with pytest.raises(InputError, match=message):
        configs(word)


def test_a_huge_grid_is_refused_before_it_is_built():
    with pytest.raises(InputError, match="1,000,000 runs"):
        configs("seed=1..1000", "rounds=1..1000")


def test_every_method_gets_its_first_seed_first():
    found = [(c.seed, c.algorithm.name) for c in configs("algorithm=fedavg,local", "seed=0,1")]
    assert found == [(0, "fedavg"), (0, "local"), (1, "fedavg"), (1, "local")]


@pytest.mark.parametrize("key", ["algorithm.mu", "methods.fedprox.algorithm.mu"])
def test_an_option_goes_to_the_parts_that_have_it(key):
    found = configs("algorithm=fedavg,FedProx", f"{key}=0.1,1")
    assert [(c.algorithm.name, getattr(c.algorithm, "mu", None)) for c in found] == [
        ("fedavg", None),
        ("fedprox", 0.1),
        ("fedprox", 1),
    ]


def test_a_fine_tuned_run_stands_for_its_base_run():
    found = configs("algorithm=fedavg,fedavg+ft,ditto", "local.epochs=3")
    assert [(c.algorithm.name, c.finetune.epochs) for c in found] == [("fedavg", 3), ("ditto", 0)]
    assert [c.finetune.epochs for c in configs("finetune.epochs=0,1,2")] == [1, 2]


def test_workers_tell_runs_apart_only_as_an_axis():
    def digests(values):
        return [own.digest() for own in plan(Grid.of(None, {"workers": values}), NOWHERE).points]

    assert digests([0]) == digests([2])
    assert len(set(digests([0, 2]))) == 2


FILE = """format_version = 1
preset = "gfl1"
rounds = 7

[grid]
algorithm = [{ name = "fedprox", mu = 0.25 }, "local"]
local.lr = [0.1, 0.2]

[[cases]]
clients = 10
cohort = 5

[[cases]]
clients = 20
cohort = 2
"""


@pytest.mark.parametrize(
    "data",
    [FILE.encode(), codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(), FILE.encode("utf-16")],
    ids=["plain", "windows", "wide"],
)
def test_a_file_crosses_its_grid_with_its_cases(tmp_path, data):
    (path := tmp_path / "study.toml").write_bytes(data)
    found = configs(source=path)
    assert len(found) == 8
    assert {(c.clients, c.cohort) for c in found} == {(10, 5), (20, 2)}
    assert {(c.rounds, c.model.name) for c in found} == {(7, "lenet5")}
    assert {c.algorithm.mu for c in found if c.algorithm.name == "fedprox"} == {0.25}
    assert {c.local.lr for c in configs("local.lr=0.5", source=path)} == {0.5}


def test_one_methods_option_does_not_leak_into_another(tmp_path):
    (path := tmp_path / "config.toml").write_text('[algorithm]\nname = "fedprox"\nmu = 0.25\n')
    found = configs("algorithm=fedprox,moon", source=path)
    assert [c.algorithm.mu for c in found] == [0.25, 1.0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 2", "Upgrade"),
        ("seed = [0, 1]", r"under \[grid\]"),
        ("[grid]\nseed = []", "no values"),
        ("grid = 3", r"write \[grid\]"),
        ("[cases]\nseed = 1", "double brackets"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, message):
    (path := tmp_path / "study.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        configs(source=path)


def test_objects_that_share_a_name_are_refused():
    with pytest.raises(InputError, match="same name"):
        plan(Grid.of(None, {"loss": [lambda a, b: a, lambda a, b: b]}), NOWHERE)


# Runs under one seed, counted by hand from the papers' grids.
SIZES = {
    "fz_global": 2 * 6,
    "fz_personalized": 2 * 12,
    "fz_fairness": 2 * 12,
    "fz_newcomers": 2 * 10,
    "fz_metric": 2,
    "fz_dirichlet": 8 * 4 * 2,
    "fz_label_skew": 9 * 4 * 2,
    "fz_sample_rate": 2 * 7 * 4,
    "fb_accuracy": 5 * 12,
    "fb_traffic": 5 * 10,
    "fb_time": 5 * 10,
    "fb_lr_search": 5 * 12 * 8,
    "fb_clients": 2 * 4 * 12,
    "fb_data_ratio": 2 * 4 * 12,
    "fb_alpha": 2 * 4 * 12,
}


@pytest.mark.parametrize("name", SWEEPS)
def test_named_sweeps_have_the_papers_sizes(name):
    assert len(Sweep.of(name, {"seed": [0]}).points) == SIZES[name]


def test_named_sweeps_keep_the_presets_settings_for_each_method():
    found = {
        c.algorithm.name: c for c in configs("preset=fb_mnist", "seed=42", source="fb_accuracy")
    }
    tuned = {name for name, config in found.items() if config.finetune.epochs == 2}
    assert tuned == {"fedavg", "fedprox", "hypcluster", "fedme", "centralized"}
    assert found["ditto"].local.lr == 0.001
    study = configs("partition=iid", "local.epochs=5", "seed=0", source="fz_dirichlet")
    assert [(c.rounds, c.sample_rate, c.finetune.epochs) for c in study] == [
        (100, 0.1, 5),
        (10, 1, 0),
    ]


def test_a_dry_run_needs_no_data_and_writes_nothing(fedrt_command, tmp_path):
    status, out, _ = fedrt_command("sweep", "fz_global", "dry_run=true")
    assert status == 0
    assert "36 runs of 3,600 rounds in all" in out
    assert not list(tmp_path.iterdir())
