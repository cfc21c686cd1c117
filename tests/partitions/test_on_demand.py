import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError
from fedrt.data import choose
from fedrt.partitions import default_name, report


def synthetic(**options):
    return choose("synthetic")(name="synthetic", **options).load(0, regression=False)


@pytest.mark.parametrize("name", ["natural", "resample"])
def test_a_population_costs_nothing_and_changes_no_client(data, split, name):
    dataset = synthetic(examples=100) if name == "natural" else data([500, 500])
    small = split(name, dataset, 1000)
    tracemalloc.start()
    large = split(name, dataset, 10**10)
    assert len(large.rows(10**10 - 1, "train")) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert np.array_equal(small.test_sample, large.test_sample)
    for part in ("train", "test"):
        assert small.rows(999, part).tolist() == large.rows(999, part).tolist()


def test_synthetic_devices_hold_disjoint_rows(split, lists):
    dataset = synthetic(examples=90, test_devices=4)
    partition = split(default_name(dataset), dataset, validation=0.3, unlabelled=7)
    train, validation, test = (lists(partition, part) for part in ("train", "validation", "test"))
    assert [list(map(len, part)) for part in (train, validation, test)] == [
        [size] * 30 for size in (63, 27, 10)
    ]
    assert len({*np.ravel(train), *np.ravel(validation), *partition.unlabelled}) == 30 * 90 + 7
    assert partition.test_sample.tolist() == np.ravel(test[:4]).tolist()
    assert "40 test examples of 4 of the 30 devices" in partition.notes[0]


def test_an_only_example_does_not_validate(data, split, lists):
    made = split("natural", synthetic(examples=1), 2, validation=0.5)
    drawn = split("resample", data([5]), 2, examples=1, validation=0.5)
    for partition in (made, drawn):
        assert list(map(len, lists(partition))) == [1, 1]
        assert lists(partition, "validation") == [[], []]


@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(lambda s: sum(s) > 3),
    examples=st.integers(1, 40),
    alpha=st.sampled_from([None, 1e-9, 0.5, 1e9]),
    rule=st.sampled_from(["matched", "by_class", "whole"]),
    client=st.integers(0, 10**7 - 1),
)
def test_resampled_clients_repeat_and_spare_the_pool(
    data, split, sizes, examples, alpha, rule, client
):
    dataset = data(sizes)
    options = {"examples": examples, "alpha": alpha, "local_test": rule, "validation": 0.5}
    first, again = (split("resample", dataset, 10**7, unlabelled=3, **options) for _ in "ab")
    train, validation, test = (first.rows(client, s) for s in ("train", "validation", "test"))
    assert len(train) == first.size(client) == max(examples // 2, 1)
    assert len(validation) == examples - len(train)
    assert {*train, *validation} <= set(range(sum(sizes))) - set(first.unlabelled)
    assert len(test)
    assert set(test) <= set(range(len(dataset.test)))
    assert again.rows(client, "test").tolist() == test.tolist()
    assert again.rows(client, "train").tolist() == train.tolist()


def test_resampling_is_uniform_and_repeats_nothing_within_a_client(data, split, lists):
    partition = split("resample", data([10, 30]), 1000, examples=10, validation=0.2)
    held = np.hstack([lists(partition), lists(partition, "validation")])
    assert all(len(set(rows)) == 10 for rows in held)
    # Each example is in a client with probability 1/4: 250 ± 13.7 times.
    assert np.abs(np.bincount(held.ravel()) - 250).max() < 55
    assert lists(split("resample", data([10, 30]), 3, seed=1, examples=8)) != lists(partition)[:3]


def test_a_resampled_mix_is_dirichlet_and_also_shapes_the_test(data, split, counts):
    dataset = data([300, 700], [200, 200])
    partition = split("resample", dataset, 500, examples=200, alpha=0.5)
    train, test = counts(partition, dataset)[:, 0] / 200, counts(partition, dataset, "test")[:, 0]
    # Beta(a, a) has mean 1/2 and variance 1 / (8a + 4).
    assert (train.mean(), train.var()) == pytest.approx((1 / 2, 1 / 8), rel=0.1)
    assert np.corrcoef(train, test)[0, 1] > 0.97


def test_describing_takes_a_sample_and_saving_is_refused(split, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_MEASURED", 50)
    dataset = synthetic(examples=10)
    partition = split("natural", dataset, 10**7)
    text = report.describe(partition, dataset)
    assert "10,000,000 clients, of which 50 were measured." in text
    assert "least 10, mean 10.0, most 10" in text
    with pytest.raises(InputError, match="no list to save"):
        report.save(partition, dataset, tmp_path / "split")


@pytest.mark.parametrize(
    ("name", "clients", "options", "message"),
    [
        ("iid", 10, {}, "Use partition=natural"),
        ("resample", 10, {}, "Use partition=natural"),
        ("natural", 10**10 + 1, {}, "out of range"),
        ("natural", 10, {"local_test": "whole"}, "local_test=own"),
    ],
)
def test_what_would_read_all_synthetic_data_is_refused(split, name, clients, options, message):
    with pytest.raises(InputError, match=message):
        split(name, synthetic(), clients, **options)
