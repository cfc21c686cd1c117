from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from fedrt.base.errors import InputError
from fedrt.data.dataset import Examples
from fedrt.partitions import Listed, draws


def test_iid_deals_evenly_with_the_larger_first(data, split, lists):
    assert list(map(len, lists(split("iid", data([12, 11]), 5)))) == [5, 5, 5, 4, 4]
    assert split("iid", data([12, 11])).clients == 10
    crowded = split("iid", data([1, 2]), 5)
    assert crowded.empty == {3, 4}
    assert "2 of 5 clients have no training data" in crowded.notes[0]


def test_cutting_floors_the_boundaries():
    assert draws.cut(10, np.array([0.25, 0.3, 0.45])).tolist() == [2, 3, 5]
    # Ten tenths add up to just under one, which must not leave a stray example for the last.
    assert draws.cut(7, np.array([0.1] * 10 + [0]))[-1] == 0


@pytest.mark.parametrize("alpha", [0.1, 2])
def test_dirichlet_shares_have_the_right_variance(data, split, counts, alpha):
    dataset = data([200] * 500)
    partition = split("dirichlet", dataset, 4, alpha=alpha, balance=False)
    shares = counts(partition, dataset) / 200
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.1)


def test_a_full_client_gets_none_of_the_later_classes(data, split, counts):
    dataset = data([100] * 10)
    for balance in (True, False):
        held = counts(split("dirichlet", dataset, 10, alpha=0.3, balance=balance), dataset)
        already_full = held.cumsum(axis=1) - held >= 100
        assert already_full.any()
        assert held[already_full].any() != balance


def test_a_vanishing_alpha_gives_whole_classes(data, split, counts):
    dataset = data([50] * 4)
    held = counts(split("dirichlet", dataset, 4, alpha=1e-9), dataset)
    assert np.array_equal(held @ held.T, 2500 * np.eye(4))


@pytest.mark.parametrize(
    ("name", "options"),
    [("dirichlet", {"alpha": 0.01}), ("fb_dirichlet", {"alpha": 0.01}), ("quantity", {})],
)
def test_a_hopeless_draw_is_refused_or_repaired(data, split, lists, name, options):
    dataset, options = data([1000] * 3), {"min_size": 12, **options}
    with pytest.raises(InputError, match=r"None of 1,000 draws.*partition\.repair=true"):
        split(name, dataset, 100, **options)
    repaired = split(name, dataset, 100, repair=True, **options)
    assert min(map(len, lists(repaired))) == 12
    assert sorted(chain(*lists(repaired))) == list(range(3000))
    assert "Repaired" in repaired.notes[0]


def test_repair_takes_from_the_currently_largest():
    owners = np.repeat([0, 1, 2], [9, 8, 1])
    table = draws.Table(np.zeros(18, np.int64), 4, np.random.default_rng(0))
    assert np.bincount(draws.top_up(table, owners, 3)).tolist() == [7, 5, 3, 3]
    assert "5 examples moved" in table.notes[0]


def test_repair_leaves_a_sound_draw_alone(data, split, lists):
    dataset = data([200] * 5)
    repaired = split("dirichlet", dataset, repair=True)
    assert (lists(repaired), repaired.notes) == (lists(split("dirichlet", dataset)), ())


@pytest.mark.parametrize("alpha", [0.2, 100])
@pytest.mark.parametrize("seed", range(10))
def test_dirichlet_client_assigns_unequal_classes_once(data, split, lists, alpha, seed):
    held = lists(split("dirichlet_client", data([90, 10]), 2, seed, alpha=alpha))
    assert list(map(len, held)) == [50, 50]
    assert sorted(chain(*held)) == list(range(100))


def test_dirichlet_client_follows_the_one_at_a_time_process(data, split, counts):
    def one_at_a_time(rng):
        mixes, left = rng.dirichlet([0.5] * 3, 3), np.array([15, 6, 3])
        held = np.zeros((3, 3), int)
        for _ in range(24):
            client = rng.choice(np.flatnonzero(held.sum(axis=1) < 8))
            mix = mixes[client] * (left > 0)
            label = rng.choice(3, p=mix / mix.sum())
            held[client, label] += 1
            left[label] -= 1
        return held

    dataset, rng = data([15, 6, 3]), np.random.default_rng(0)
    expected = np.array([one_at_a_time(rng) for _ in range(400)])
    ours = np.array([counts(split("dirichlet_client", dataset, 3, s), dataset) for s in range(400)])
    np.testing.assert_allclose(ours.mean(axis=0), expected.mean(axis=0), atol=0.4)
    np.testing.assert_allclose(ours.std(axis=(0, 1)), expected.std(axis=(0, 1)), rtol=0.08)


@pytest.mark.parametrize(("clients", "classes"), [(25, 3), (10, 1), (4, 5), (30, 8)])
def test_label_skew(data, split, counts, clients, classes):
    dataset = data([103] * 10)
    held = counts(split("label_skew", dataset, clients, classes=classes), dataset)
    assert np.count_nonzero(held, axis=1).tolist() == [classes] * clients
    assert all(held[client, client % 10] for client in range(clients))
    for column in held.T:
        pieces = np.array_split(range(103), np.count_nonzero(column))
        assert column[column > 0].tolist() == list(map(len, pieces))


def test_label_skew_covers_the_classes_with_no_place_to_spare(data, split, counts):
    dataset = data([3] * 60)
    partition = split("label_skew", dataset, 6, classes=10)
    held = counts(partition, dataset)
    assert np.count_nonzero(held, axis=1).tolist() == [10] * 6
    assert held.sum(axis=0).tolist() == [3] * 60
    assert "No draw gave every class a client" in partition.notes[0]


def test_shards_are_runs_of_the_stable_order(data, split, lists):
    dataset = data([7, 7])
    dataset = replace(dataset, train=Examples(dataset.train.inputs, np.arange(14) % 2))
    shards = [{0, 2, 4}, {6, 8, 10}, {12, 1, 3}, {5, 7, 9}]
    partition = split("shards", dataset, 2)
    for rows in lists(partition):
        assert len(rows) == 6
        assert sum(shard <= set(rows) for shard in shards) == 2
    assert "last 2 examples" in partition.notes[0]


def test_fb_dirichlet_cuts_both_sides_by_one_draw(data, split, counts):
    dataset = data([1000] * 5, [200] * 5)
    partition = split("fb_dirichlet", dataset, 5, balance=False)
    train, test = counts(partition, dataset), counts(partition, dataset, "test")
    assert test.sum(axis=0).tolist() == [200] * 5
    assert np.abs(train / 5 - test).max() <= 1.2


def test_fb_dirichlet_thins_each_class_and_then_draws_the_pool(data, split, counts):
    dataset = data([400, 200, 90], [40, 20, 10])
    partition = split("fb_dirichlet", dataset, 4, fraction=0.7, unlabelled=50)
    pool = np.bincount(dataset.train.labels[partition.unlabelled], minlength=3)
    assert pool.sum() == 50
    assert (counts(partition, dataset).sum(axis=0) + pool).tolist() == [280, 140, 63]
    assert counts(partition, dataset, "test").sum(axis=0).tolist() == [28, 14, 7]


def test_fb_dirichlet_sizes_follow_a_dirichlet_of_ten(data, split, lists):
    sizes = np.array(
        list(map(len, lists(split("fb_dirichlet", data([400] * 100), 100, alpha=100))))
    )
    assert sizes.std() / sizes.mean() == pytest.approx((99 / 1001) ** 0.5, rel=0.2)


def test_natural_clients_of_0_1_and_33_examples(data, split, lists):
    dataset = data([34], [3], owners=[2] * 33 + [1], test_owners=[2, 0, 2], names="abc")
    partition = split("natural", dataset, validation=0.3)
    assert [partition.size(client) for client in range(3)] == [0, 1, 23]
    assert [partition.name(client) for client in range(3)] == ["a", "b", "c"]
    assert partition.empty == {0}
    assert lists(partition, "test") == [[1], [], [0, 2]]
    assert (lists(partition)[1], lists(partition, "validation")[1]) == ([33], [])
    assert "1 of 3 clients have one example" in partition.notes[0]
    assert [split("natural", dataset, 2, seed).empty for seed in range(5)] == [set()] * 5


def test_the_natural_pool_comes_from_clients_that_were_not_drawn(data, split, lists):
    dataset = data([100], owners=np.arange(100) % 10)
    partition = split("natural", dataset, 4, unlabelled=30)
    drawn = [int(partition.name(client).removeprefix("user")) for client in range(4)]
    assert lists(partition) == [list(range(user, 100, 10)) for user in drawn]
    assert len(partition.unlabelled) == 30
    assert not {*(partition.unlabelled % 10)} & {*drawn}
    assert "took 30 of theirs" in split("natural", dataset, unlabelled=30).notes[0]


def test_local_test_sets(data, split, lists, counts):
    dataset = data([8, 4, 0], [4, 2, 1], owners=[0] * 6 + [1] * 6)

    def tests(rule):
        return split("natural", dataset, local_test=rule)

    assert lists(tests("by_class"), "test") == [[0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]
    assert lists(tests("whole"), "test") == [list(range(7))] * 2
    assert counts(tests("matched"), dataset, "test").tolist() == [[3, 0, 0], [1, 2, 0]]
    assert lists(tests("own"), "test") == lists(tests("matched"), "test")
    assert "matches its labels" in tests("own").notes[0]
    assert lists(split("iid", dataset, 12), "test") == [list(range(7))] * 12


def test_clients_split_by_user_get_matching_test_sets(data, split, lists):
    dataset = data([2, 2], [1, 1], owners=[0, 0, 1, 1], test_owners=[2, 2])
    assert lists(split("natural", dataset), "test") == [[0], [1], []]


@pytest.mark.parametrize(("size", "fraction", "kept"), [(90, 0.3, 63), (9, 0.2, 7), (2, 0.9, 1)])
def test_validation_keeps_the_floor(data, split, size, fraction, kept):
    partition = split("iid", data([size]), 1, validation=fraction)
    train, validation = partition.rows(0, "train"), partition.rows(0, "validation")
    assert (len(train), len(validation)) == (kept, size - kept)
    assert not {*train} & {*validation}


def test_validation_is_random_and_changes_nothing_else(data, split, lists):
    dataset = data([100] * 5)
    whole, held = (split("dirichlet", dataset, 5, validation=share) for share in (0, 0.5))
    assert not any(lists(whole, "validation"))
    assert lists(whole, "test") == lists(held, "test")
    for rows, train, rest in zip(lists(whole), lists(held), lists(held, "validation"), strict=True):
        assert sorted(train + rest) == rows != train + rest


def test_regression(data, split, lists):
    examples = Examples(np.zeros((20, 1), np.float32), np.full((20, 1), -0.5, np.float32))
    dataset = replace(data([20]), train=examples, test=examples, classes=None)
    assert list(map(len, lists(split("iid", dataset, 4, local_test="matched"), "test"))) == [5] * 4
    with pytest.raises(InputError, match="make no classes"):
        split("dirichlet", dataset)


@pytest.mark.parametrize(
    ("name", "clients", "options", "message"),
    [
        ("dirichlet", 7, {}, "need 105, and there are 100. Lower clients or partition.min_size"),
        ("quantity", 11, {"repair": True}, "need 110"),
        ("label_skew", 4, {}, "cannot cover 10 classes"),
        ("label_skew", 4, {"classes": 10}, "less than the 10 classes"),
        ("label_skew", 51, {}, "at least 102 examples"),
        ("shards", 51, {}, "at least 102 examples"),
        ("natural", 2, {}, "no clients of its own"),
        ("iid", 0, {}, "out of range"),
        ("iid", 10**9, {}, "out of range"),
        ("dirichlet_client", 10**7, {}, "Dirichlet weights"),
        ("iid", 2, {"unlabelled": 100}, "leaves none"),
        ("iid", 2, {"local_test": "own"}, "no test sets of its own"),
        ("fb_dirichlet", 2, {"fraction": 0.01}, "keeps no examples"),
        ("saved", 2, {}, "partition.path"),
    ],
)
def test_refusals(data, split, name, clients, options, message):
    with pytest.raises(InputError, match=message):
        split(name, data([10] * 10), clients, **options)


def test_a_partition_from_lists():
    partition = Listed([[4, 2], [], [7]], test=[[0], [1], []])
    assert (partition.clients, partition.empty, partition.name(2)) == (3, {1}, "2")
    partition.rows(0, "train").sort()
    assert partition.rows(0, "train").tolist() == [4, 2]
    assert partition.rows(2, "test").dtype == partition.rows(0, "validation").dtype == np.int64
    with pytest.raises(IndexError):
        partition.rows(-1, "train")
