"""The clustering methods find groups that were planted: the even clients and the odd ones."""

import numpy as np
import pytest

from fedrt.data import Dataset, Examples
from tests.methods.harness import CLASSES, FEATURES, Run, distance
from tests.methods.test_fedme import watch_partners

CLIENTS = 10
# The last two clients, one of each group, come after training.
SETTINGS = {"eval.newcomers": 0.2, "eval.newcomer_epochs": 0, "local": {"batch_size": 16}}


def planted(classes, labels):
    """Each class is a blob on an axis. Both arguments have a row for each group."""
    random = np.random.default_rng(0)

    def examples(count):
        owners = np.repeat(np.arange(CLIENTS), count)
        drawn = np.tile(np.arange(count) % len(classes[0]), CLIENTS)
        inputs = 3 * np.eye(FEATURES)[np.array(classes)[owners % 2, drawn]]
        inputs += random.normal(scale=0.3, size=inputs.shape)
        return Examples(inputs.astype(np.float32), np.array(labels)[owners % 2, drawn], owners)

    return Dataset(examples(48), examples(12), CLASSES, tuple(map(str, range(CLIENTS))))


SWAPPED = planted(classes=[[0, 1, 2]] * 2, labels=[[0, 1, 2], [1, 0, 2]])
DISJOINT = planted(classes=[[0, 1], [2, 2]], labels=[[0, 1], [2, 2]])


def assert_recovered(run):
    """Each group, with its newcomer, shares a model that serves it."""
    assert run.rounds[-1]["cluster_sizes"] == [4, 4]
    models = [run.personal(client) for client in range(CLIENTS)]
    assert [distance(model, models[0]) > 0 for model in models] == [False, True] * 5
    assert [distance(model, models[1]) > 0 for model in models] == [True, False] * 5
    assert min(run.summary["personalized_accuracy"], run.summary["newcomer_accuracy"]) > 95


@pytest.mark.parametrize("method", ["ifca", "hypcluster"])
def test_the_restart_with_the_least_training_loss_has_the_groups(method):
    # From most random starts, every client picks the same model here and the other never trains.
    runs = [Run(method, data=SWAPPED, rounds=4, seed=seed, **SETTINGS) for seed in range(5)]
    assert_recovered(min(runs, key=lambda run: run.rounds[-1]["train_loss"]))


@pytest.mark.parametrize(
    ("method", "options", "data"),
    [
        ("cfl", {"eps1": 0.2, "eps2": 0.4, "min_round": 0}, SWAPPED),
        ("cfl", {"eps1": 0.2, "eps2": 0.4, "min_round": 0, "linkage": "complete"}, SWAPPED),
        ("pacfl", {"vectors": 1, "threshold": 80}, DISJOINT),
        ("pacfl", {"vectors": 1, "signature": "per_class"}, DISJOINT),
    ],
)
def test_the_clusters_are_the_groups(method, options, data):
    assert_recovered(Run(method, options, data=data, rounds=8, **SETTINGS))


def test_one_model_cannot_serve_both_groups():
    assert Run("fedavg", data=SWAPPED, rounds=8, **SETTINGS).summary["personalized_accuracy"] < 75


def test_fedme_draws_partners_from_the_clients_own_group(monkeypatch):
    partners = watch_partners(monkeypatch)
    pool = {"partition.unlabelled": 30}
    run = Run("fedme", {"cluster_rounds": [5]}, data=SWAPPED, rounds=8, **SETTINGS, **pool)
    crossings = {round for (round, i), j in partners.items() if (i - j) % 2}
    assert crossings & {1, 2, 3, 4}
    assert not crossings & {7, 8}
    assert run.rounds[-1]["cluster_sizes"] == [4, 4]
    assert min(run.summary["personalized_accuracy"], run.summary["newcomer_accuracy"]) > 95


def test_fedfomo_comes_to_prefer_the_clients_own_group():
    run = Run("fedfomo", {"downloads": 7}, data=SWAPPED, rounds=4, **SETTINGS)
    for i, row in run.state["affinity"].items():
        assert {j % 2 for j in sorted(row, key=row.get)[-3:]} == {i % 2}
