"""Stored runs whose data this release would read or normalise otherwise."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

import fedrt
from fedrt import InputError
from fedrt.data import source
from fedrt.data.raw import Raw, Rows
from fedrt.studies.checking import check
from fedrt.studies.grid import Grid
from fedrt.studies.plan import plan
from fedrt.studies.running import Sweep

TESTS = Path(__file__).parents[1]


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def pages(tmp_path):
    ink = np.random.default_rng(0).random((40, 28, 28)) < 0.04
    np.savez(tmp_path / "pages.npz", x=np.float32(~ink), y=np.arange(40) % 2)
    return tmp_path / "pages.npz"


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(TESTS / "runtime/formats/v1", tmp_path / "old")


@pytest.fixture
def other_digits(monkeypatch, tmp_path):
    """From here on, the same set decodes to other examples."""
    rows = Rows(np.random.default_rng(0).random((90, 64)), np.arange(90) % 3)
    monkeypatch.setattr(source, "_digits", lambda: Raw(rows))
    monkeypatch.setenv("FEDRT_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("lines", "mean", "std"),
    [
        ("", 0.1307, 0.3081),
        ("mean = 'none'\nstd = 'none'", 0.1307, 0.3081),
        ("mean = 0.5", 0.5, 0.3081),
    ],
)
def test_femnist_of_format_1_keeps_mnists_normalisation(train, pages, lines, mean, std):
    settings = pages.with_name("settings.toml")
    settings.write_text(f"format_version = 1\n[data]\nname = 'femnist'\npath = '{pages}'\n{lines}")
    first = train(settings, rounds=1, model="linear")
    for result in (first, fedrt.resume(first.folder, rounds=2, quiet=True)):
        assert (result.transform["mean"], result.transform["std"]) == ([mean], [std])


def test_a_sweep_takes_an_old_femnist_run_only_for_the_old_normalisation(tmp_path):
    def digest(**settings):
        axes = {"data": ["femnist"], "algorithm": ["fedavg"], "seed": [0]} | settings
        return plan(Grid.of(None, axes), tmp_path).points[0].digest()

    # What the release of format 1 called this run.
    assert digest(**{"data.mean": [0.1307], "data.std": [0.3081]}) == "c5a31831d5" != digest()


def test_a_resume_says_that_the_normalisation_has_changed(train):
    folder = train(data={"mean": 0.25}, rounds=1, model="linear").folder
    replace_in(folder / "config.toml", "0.25", "0.5")
    with pytest.raises(InputError, match=r"changed: the normalisation of the inputs\..*change\.$"):
        fedrt.resume(folder, rounds=2, quiet=True)


def test_so_does_one_of_format_1(released):
    replace_in(released / "config.toml", "flip = false", "flip = false\nmean = 0.5")
    with pytest.raises(InputError, match=r"changed: the normalisation.*CHANGELOG\.md"):
        fedrt.resume(released, rounds=3, quiet=True)


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_resume_says_that_a_release_may_read_otherwise(released, other_digits, checkpoints):
    if not checkpoints:
        shutil.rmtree(released / "checkpoints")
    with pytest.raises(InputError, match=r"changed: the data\..*files otherwise.*CHANGELOG\.md"):
        fedrt.resume(released, rounds=3, quiet=True)
    assert len(fedrt.load(released).rounds) == fedrt.load(released).summary["rounds"] == 2


def test_so_does_a_sweep(other_digits, tmp_path):
    runs = shutil.copytree(TESTS / "studies/formats/v1", tmp_path / "runs")
    axes = {"model": ["linear"], "clients": [3], "rounds": [2], "algorithm": ["fedavg+ft"]}
    sweep = Sweep.of(None, axes | {"partition": ["iid"]}, runs)
    with pytest.raises(InputError, match=r"changed: the data\..*files otherwise.*CHANGELOG\.md"):
        check(sweep.points, [], force=False)


def test_a_model_of_another_size_cannot_be_forced_to_go_on(train, tmp_path):
    data = tmp_path / "data.npz"
    np.savez(data, x=np.ones((60, 4)), y=np.arange(60) % 3)
    folder = train(data={"path": data}, rounds=1, model="linear").folder
    np.savez(data, x=np.ones((60, 4)), y=np.arange(60) % 2)
    with pytest.raises(InputError, match="hold 15 weights, but the model now has 10"):
        fedrt.resume(folder, rounds=2, force=True, quiet=True)
    assert fedrt.load(folder).finished


def as_format_1(folder, setting):
    """As the release would have left it, which read the data that way unasked."""
    config = tomllib.loads((folder / "config.toml").read_text())
    del config["data"][setting]
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    transform = json.loads((folder / "transform.json").read_text()) | {"format_version": 1}
    released = {key: own for key, own in transform.items() if key not in ("given", "shape")}
    (folder / "transform.json").write_text(json.dumps(released))


def test_a_run_with_the_classes_minus_one_to_one_goes_on(train, tmp_path):
    np.savez(path := tmp_path / "data.npz", x=np.arange(60) % 3 / 2, y=np.arange(60) % 3 - 1)
    data = {"path": path, "classes": [-1, 0, 1]}
    whole, stopped = (train(data=data, rounds=rounds, model="linear") for rounds in (2, 1))
    as_format_1(stopped.folder, "classes")
    resumed = fedrt.resume(stopped.folder, rounds=2, quiet=True)
    assert resumed.summary["model_sha256"] == whole.summary["model_sha256"]


def test_a_model_with_a_class_for_every_number_still_opens(train, tmp_path):
    np.savez(path := tmp_path / "data.npz", x=np.ones((60, 2)), y=np.tile([0, 1, 99], 20))
    folder = train(
        data={"path": path, "classes": list(range(100))}, rounds=1, model="linear"
    ).folder
    as_format_1(folder, "classes")
    assert fedrt.load(folder).model()(torch.ones(1, 2)).shape == (1, 100)
    with pytest.raises(InputError, match="changed: the data"):
        fedrt.resume(folder, rounds=2, quiet=True)
    np.savez(path, x=np.ones((60, 3)), y=np.tile([0, 1, 99], 20))
    with pytest.raises(InputError, match=r"does not fit the model.*CHANGELOG"):
        fedrt.load(folder).model()


@pytest.mark.parametrize("cell", ["{}", "it is a {} film"])
def test_a_model_opens_though_its_table_now_reads_otherwise(train, tmp_path, cell):
    def write(*words):
        rows = (f"{cell.format(word)},{i % 2}\n" for i, word in enumerate(words * 10))
        (tmp_path / "a.csv").write_text("".join(["a,y\n", *rows]))

    write("fine", "dull")
    result = train(data={"path": tmp_path / "a.csv"}, rounds=1, clients=2)
    expected = result.model().state_dict()
    write("fine", "dull", "long", "short")
    torch.testing.assert_close(fedrt.load(result.folder).model().state_dict(), expected)
    with pytest.raises(InputError, match=r"changed: the data.*Put it back\.$"):
        fedrt.resume(result.folder, rounds=2, quiet=True)


def test_a_refusal_of_a_released_runs_data_points_to_the_changelog(released, monkeypatch, tmp_path):
    monkeypatch.setattr(
        source, "_digits", lambda: Raw(Rows(np.ones((9, 64)), np.ones(9, int) * 11))
    )
    monkeypatch.setenv("FEDRT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"nothing to learn.*CHANGELOG\.md"):
        fedrt.resume(released, rounds=3, quiet=True)


def test_a_released_run_has_every_data_option_that_a_new_one_has(train, released):
    """Otherwise a report would set the two apart."""
    old, new = (fedrt.load(folder).config["data"] for folder in (released, train(rounds=1).folder))
    assert old == new


def test_a_private_run_does_not_tell_that_its_pages_are_dark(train, tmp_path):
    np.savez(path := tmp_path / "dark.npz", x=np.zeros((40, 28, 28), np.uint8), y=np.arange(40) % 2)
    settings = {
        "privacy": {"name": "gaussian", "noise_multiplier": 1},
        "rounds": 1,
        "model": "linear",
    }
    with pytest.raises(InputError, match="images are dark"):
        train(data={"name": "femnist", "path": path}, **settings)
    assert train(data={"name": "femnist", "path": path, "mean": 0, "std": 1}, **settings).finished
