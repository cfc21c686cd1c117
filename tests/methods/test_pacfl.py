import numpy as np
import pytest
from scipy.linalg import subspace_angles

import fedrt
from fedrt.algorithms import pacfl
from fedrt.algorithms.pacfl import PACFL
from fedrt.data import Dataset, Examples
from tests.methods.harness import CLASSES, Run, assert_differ, assert_same, average, mlp, normed


def on_lines(*degrees):
    """Each client's inputs lie on a line at this angle to the first axis."""
    random = np.random.default_rng(0)
    owners = np.repeat(np.arange(len(degrees)), 5 * np.arange(1, len(degrees) + 1))
    turns, lengths = np.radians(degrees)[owners], random.normal(size=(len(owners), 1))
    inputs = lengths * np.stack([np.cos(turns), np.sin(turns), 0 * turns, 0 * turns], 1)
    examples = Examples(inputs.astype(np.float32), random.integers(0, CLASSES, len(owners)), owners)
    return Dataset(examples, examples, CLASSES, tuple(map(str, range(len(degrees)))))


def groups(run):
    cluster = run.state["cluster"]
    return sorted([c for c in cluster if cluster[c] == name] for name in set(cluster.values()))


@pytest.mark.parametrize(
    ("threshold", "expected"),
    # Lines at 0° and 2° merge at 2, 7° joins at (7 + 5) / 2, and 20° at (19 + 13) / 2 = 16.
    # The mean over members would be 17, single linkage 13 and complete linkage 20.
    [(5.9, [[0, 1], [2], [3]]), (15.9, [[0, 1, 2], [3]]), (16.1, [[0, 1, 2, 3]])],
)
def test_groups_merge_by_the_mean_of_their_parts_angles(threshold, expected):
    options = {"vectors": 1, "threshold": threshold}
    run = Run("pacfl", options, data=on_lines(0, 2, 7, 20), rounds=1)
    assert groups(run) == expected
    assert run.rounds[0]["cluster_sizes"] == [len(group) for group in expected]


@pytest.mark.parametrize("model", [mlp, normed])
def test_runs_fedavg_within_each_cluster(model):
    data, local = on_lines(0, 40, 3, 44, 80), {"batch_size": 5}
    run = Run("pacfl", {"vectors": 1}, data=data, model=model, cohort=3, rounds=3, local=local)
    for group in [0, 2], [1, 3], [4]:
        expected = run.start()
        for round, cohort in enumerate(run.cohorts, 1):
            if present := [client for client in group if client in cohort]:
                trained = [run.sgd(expected, run.batches(round, client)) for client in present]
                expected = average(trained, [run.size(client) for client in present])
        for client in group:
            assert_same(run.personal(client), expected)
    assert_differ(run.personal(0), run.personal(1))


def test_a_right_angle_gives_fedavg():
    assert_same(Run("pacfl", {"threshold": 90, "vectors": 1}).personal(0), Run("fedavg").model)


@pytest.mark.parametrize("signature", ["whole", "per_class"])
def test_angles_match_numpy_and_scipy(signature):
    options = {"vectors": 2, "threshold": 90, "signature": signature}
    run = Run("pacfl", options, rounds=1)

    def basis(client):
        inputs, labels = run.examples(client)
        parts = [inputs] if signature == "whole" else [inputs[labels == k] for k in labels.unique()]
        return np.hstack([np.linalg.svd(p.T, full_matrices=False)[0][:, :2] for p in parts])

    bases = [basis(client) for client in range(4)]
    if signature == "whole":
        expected = [subspace_angles(bases[0], other).min() for other in bases[1:]]
    else:
        expected = [np.arccos(abs(bases[0].T @ other).max()) for other in bases[1:]]
    (stored,) = run.state["signatures"].values()
    found = PACFL(**options).angles(stored[0], stored)
    assert found == pytest.approx([0, *np.degrees(expected)], abs=1e-5)
    assert run.summary["setup"]["bytes"]["payload_up"] == 8 * sum(own.size for own in bases)


def test_a_newcomer_joins_the_least_mean_angle():
    # 17° is nearest to the line at 9°, but is 12.5° from that cluster on average and 10° from 27°.
    late = {"eval.newcomers": 0.25, "eval.newcomer_epochs": 0}
    run = Run("pacfl", {"vectors": 1}, data=on_lines(0, 9, 27, 17), **late)
    assert groups(run) == [[0, 1], [2]]
    assert_same(run.personal(3), run.personal(2))


def test_a_lone_client_is_a_cluster():
    assert groups(Run("pacfl", data=on_lines(0), rounds=1)) == [[0]]


def test_tokens_are_refused():
    owners = np.arange(8) % 2
    examples = Examples(np.arange(32).reshape(8, 4) % 5, owners, owners)
    data = Dataset(examples, examples, 2, ("0", "1"), vocabulary=5)
    with pytest.raises(fedrt.InputError, match="tokens"):
        Run("pacfl", data=data, model="sent_lstm")


def test_too_many_clients_are_refused(monkeypatch):
    monkeypatch.setattr(pacfl, "MAX_CLIENTS", 3)
    with pytest.raises(fedrt.InputError, match="at most 3 clients"):
        Run("pacfl")
