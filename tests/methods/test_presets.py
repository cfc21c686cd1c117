import itertools
import math
import re
from pathlib import Path

import pytest

from fedrt.launcher.configure import configure
from fedrt.launcher.methods import BUILT_IN
from fedrt.launcher.settings import PRESETS, parse_words, read_source

FEDBENCH = ["fb_femnist", "fb_shakespeare", "fb_sent140", "fb_mnist", "fb_cifar10"]
# The learning rates that FedBench chose, as powers of ten, in the order of FEDBENCH.
RATES = {
    "fedavg": [-2, -1, -1, -2.5, -2],
    "fedprox": [-2, -0.5, -1, -2.5, -2],
    "hypcluster": [-1.5, -3, -1.5, -2.5, -2],
    "fml": [-2, -0.5, -0.5, -2.5, -2],
    "fedme": [-2, -1.5, -2.5, -3, -2],
    "lgfedavg": [-3, -0.5, -2.5, -2, -2],
    "fedper": [-1.5, -1.5, -2, -2.5, -2],
    "fedrep": [-1.5, -1, -1, -2.5, -2.5],
    "ditto": [-2, -0.5, -2.5, -3, -1.5],
    "pfedme": [-2, -1, -1.5, -2, -2.5],
    "local": [-2.5, -0.5, -2, -2.5, -2],
    "centralized": [-2.5, -1, -2, -3, -2],
}


def config(preset, method, **settings):
    return configure([read_source(preset), {"algorithm": method} | settings])


@pytest.mark.parametrize("preset", ["gfl1", "gfl2", "pfl1", "pfl2", *FEDBENCH])
def test_every_method_is_valid_under_a_preset(preset):
    assert PRESETS[preset].read_text("utf-8").startswith("# Fed")
    tables = {key.split(".")[1] for key in read_source(preset) if key.startswith("methods.")}
    assert tables <= set(BUILT_IN)
    plain = config(preset, "fedavg")
    for method in BUILT_IN:
        own = config(preset, method)
        assert (own.data, own.clients) == (plain.data, plain.clients)
        assert (own.model.name, own.partition.name) == (plain.model.name, plain.partition.name)


@pytest.mark.parametrize("method", RATES)
def test_fedbench_learning_rates(method):
    rates = [math.log10(config(preset, method).local.lr) for preset in FEDBENCH]
    assert rates == pytest.approx(RATES[method], abs=1e-5)


@pytest.mark.parametrize(
    ("preset", "method", "epochs"),
    [
        ("gfl1", "local", 50),
        ("pfl1", "local", 100),
        ("pfl2", "local", 200),
        ("gfl2", "centralized", 100),
        ("fb_cifar10", "local", 100),
        ("fb_mnist", "centralized", 200),
    ],
)
def test_the_baselines_budgets(preset, method, epochs):
    own = config(preset, method)
    assert own.rounds * own.local.epochs == epochs
    assert method == "centralized" or own.sample_rate in (None, 1)


def test_a_preset_beats_a_methods_defaults_and_the_user_beats_both():
    assert config("fb_mnist", "moon").model.projection == 256
    assert config("gfl1", "moon").model.projection is None
    own = config("fb_mnist", "ditto", **{"local.lr": 0.5, "algorithm.lam": 2})
    assert (own.local.lr, own.algorithm.lam, own.algorithm.term) == (0.5, 2, "outside")


def test_the_documented_keys_that_follow_a_benchmarks_code_change_something():
    page = (Path(__file__).parents[2] / "docs" / "presets.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| (`.*?`) \| `(\S+=.*?)` \|", page)
    assert len(rows) > 10
    for methods, words in rows:
        for method, word in itertools.product(re.findall(r"\w+", methods), words.split()):
            assert config("pfl1", method, **parse_words([word])[1]) != config("pfl1", method)
