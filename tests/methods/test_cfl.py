import itertools

import pytest
import torch

from tests.methods.harness import (
    Run,
    assert_differ,
    assert_same,
    average,
    make_data,
    mlp,
    normed,
    vector,
)

SEVEN = (12, 7, 10, 18, 9, 14, 8)
ALWAYS = {"eps1": 1e6, "eps2": 0, "min_round": 1}


def cosine(first, second):
    return torch.cosine_similarity(first, second, 0).item()


def halve(updates, link):
    """Merges the two most similar groups until two remain. `link` is max for single linkage."""
    groups = [[client] for client in updates]
    while len(groups) > 2:
        first, second = max(
            itertools.combinations(groups, 2),
            key=lambda two: link(cosine(updates[i], updates[j]) for i in two[0] for j in two[1]),
        )
        groups = [g for g in groups if g not in (first, second)] + [sorted(first + second)]
    return groups


def reference(run, split_rounds, link=max):
    """Each cluster's model by its members, and each split's model, updates and halves."""
    clusters, splits = {tuple(range(run.job.members)): run.start()}, {}
    for round, cohort in enumerate(run.cohorts, 1):
        for members, model in list(clusters.items()):
            trained = {c: run.sgd(model, run.batches(round, c)) for c in members if c in cohort}
            groups = [members]
            if round in split_rounds and len(members) > 2:
                updates = {c: vector(own) - vector(model) for c, own in trained.items()}
                groups = [tuple(half) for half in halve(updates, link)]
                splits[members] = clusters.pop(members), updates, groups
            for group in groups if trained else ():
                clusters[group] = average([trained[c] for c in group if c in trained])
    return clusters, splits


def assert_clusters(run, clusters):
    assert sorted(run.rounds[-1]["cluster_sizes"]) == sorted(map(len, clusters))
    assert sorted(run.state["cluster"]) == sorted(itertools.chain(*clusters))
    for members, model in clusters.items():
        (name,) = {run.state["cluster"][client] for client in members}
        assert_same(run.state["models"][name], model)
        assert_same(run.personal(members[0]), model)


@pytest.mark.parametrize(
    ("linkage", "link", "other", "model"),
    [("single", max, min, mlp), ("complete", min, max, normed)],
)
def test_matches_the_reference_over_two_levels_of_splits(linkage, link, other, model):
    options, local = ALWAYS | {"linkage": linkage}, {"batch_size": 5}
    run = Run("cfl", options, data=make_data(SEVEN), model=model, rounds=3, local=local)
    clusters, _ = reference(run, (2, 3), link)
    assert len(clusters) > 2
    assert_clusters(run, clusters)
    assert clusters.keys() != reference(run, (2, 3), other)[0].keys()


def test_with_sampling_all_train_in_the_rounds_that_may_split():
    run = Run("cfl", ALWAYS | {"split_every": 2}, data=make_data(SEVEN), rounds=3, cohort=2)
    assert [len(cohort) for cohort in run.cohorts] == [2, 7, 2]
    assert_clusters(run, reference(run, (2,))[0])


def test_without_a_split_it_is_fedavg():
    fedavg = Run("fedavg", {"weights": "uniform"})
    assert_same(Run("cfl", ALWAYS | {"eps1": 0}).personal(0), fedavg.model)
    assert_differ(Run("cfl", ALWAYS).personal(0), fedavg.model)


def test_a_split_needs_a_short_mean_and_a_long_update():
    run = Run("cfl", rounds=1)
    start = run.start()
    updates = torch.stack([vector(run.sgd(start, run.batches(1, c))) for c in range(4)])
    updates -= vector(start)
    mean, longest = updates.mean(0).norm().item(), updates.norm(dim=1).max().item()
    assert list(run.rounds[0]["mean_update_norms"].values()) == pytest.approx([mean])
    assert list(run.rounds[0]["max_update_norms"].values()) == pytest.approx([longest])
    for first, second, count in [(1.01, 0.99, 2), (0.99, 0.99, 1), (1.01, 1.01, 1)]:
        options = {"eps1": first * mean, "eps2": second * longest, "min_round": 0}
        assert len(Run("cfl", options, rounds=1).rounds[0]["cluster_sizes"]) == count


def test_a_newcomer_walks_down_the_tree():
    late = {"eval.newcomers": 0.3, "eval.newcomer_epochs": 0}
    run = Run("cfl", ALWAYS, data=make_data((*SEVEN, 11, 6, 13)), rounds=3, **late)
    clusters, splits = reference(run, (2, 3))
    for client in (7, 8, 9):
        members = tuple(range(7))
        while members in splits:
            model, updates, halves = splits[members]
            own = vector(run.sgd(model, run.batches(3, client, phase="evaluate"))) - vector(model)
            nearest = max(members, key=lambda member: cosine(updates[member], own))
            members = next(half for half in halves if nearest in half)
        assert_same(run.personal(client), clusters[members])
