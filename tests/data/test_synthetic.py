import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError
from fedrt.data import choose


def read(dataset, device, split="train"):
    examples, rows = getattr(dataset, split), dataset.devices.rows(device, split)
    return examples.inputs[rows], examples.labels[rows]


def test_a_device_follows_the_papers_distribution(load):
    dataset = load(name="synthetic", examples=20_000)
    inputs, labels = read(dataset, 7)
    centre, weights = dataset.devices.model(7)
    assert (inputs.dtype, labels.dtype, dataset.shape) == (np.float32, np.int64, (60,))
    assert inputs.var(axis=0) == pytest.approx(np.arange(1, 61) ** -1.2, rel=0.05)
    assert inputs.mean(axis=0) == pytest.approx(centre, abs=0.03)
    scores = np.einsum("nf,fc->nc", inputs, weights[:60]) + weights[60]
    assert labels.tolist() == scores.argmax(axis=1).tolist()


def test_devices_differ_by_alpha_and_beta(load):
    devices = load(name="synthetic", alpha=2, beta=3).devices
    centres, weights = map(np.array, zip(*map(devices.model, range(1000)), strict=True))
    assert centres.mean(axis=1).std() == pytest.approx(3, rel=0.1)
    assert weights.mean(axis=(1, 2)).std() == pytest.approx(2, rel=0.1)
    assert centres.std(axis=1).mean() == pytest.approx(1, rel=0.03)
    assert weights.std(axis=(1, 2)).mean() == pytest.approx(1, rel=0.03)


def test_iid_devices_share_one_rule_but_no_example(load):
    dataset = load(name="synthetic", iid=True, examples=50)
    first, second = dataset.devices.model(0), dataset.devices.model(1)
    assert not first[0].any()
    assert np.array_equal(first[1], second[1])
    drawn = [read(dataset, device, split)[0] for device in (0, 1) for split in ("train", "test")]
    assert len(np.unique(np.concatenate(drawn), axis=0)) == 2 * (50 + 6)


def test_sizes_are_log_normal_and_a_tenth_is_for_testing(load):
    devices = load(name="synthetic").devices
    train, test = (np.array([devices.size(d, s) for d in range(2000)]) for s in ("train", "test"))
    total = train + test
    assert train.tolist() == (total * 9 // 10).tolist()
    assert total.min() == 50
    # The quartiles of exp(N(4, 2²)).
    assert np.percentile(total - 50, [25, 50, 75]) == pytest.approx([14.2, 54.6, 210.4], rel=0.15)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 9_999_999]), st.integers(0, 19)), max_size=30))
def test_an_example_does_not_depend_on_what_is_read_with_it(load, picks):
    dataset = load(name="synthetic", examples=20)
    rows = np.array([dataset.devices.rows(d, "train")[i] for d, i in picks], np.int64)
    inputs, labels = dataset.train.inputs[rows], dataset.train.labels[rows]
    assert inputs.shape == (len(picks), 60)
    for (device, index), x, y in zip(picks, inputs, labels, strict=True):
        whole = read(dataset, device)
        assert (x.tolist(), y) == (whole[0][index].tolist(), whole[1][index])


def test_the_data_has_its_own_seed():
    first, again, other = (
        choose("synthetic")(name="synthetic", seed=own).load(run, regression=False)
        for own, run in ((0, 0), (0, 1), (1, 0))
    )
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert read(first, 3)[0].tolist() == read(again, 3)[0].tolist() != read(other, 3)[0].tolist()


def test_options_for_files_are_refused(load, tmp_path):
    with pytest.raises(InputError, match=r"data\.path does not apply to synthetic"):
        load(tmp_path, "synthetic")
