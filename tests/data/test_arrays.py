import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import InputError
from fedrt.data import Source, choose, split

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (12, 32, 32, 3), np.uint8)
FEATURES = RNG.normal(size=(12, 3)).astype(np.float32)
LABELS = np.arange(12) % 3


@pytest.fixture
def save(tmp_path):
    def save(x=FEATURES, y=LABELS, **more):
        path = tmp_path / "data.bin"
        with path.open("wb") as file:
            np.savez(file, x_train=x, y_train=y, x_test=x[:4], y_test=y[:4], **more)
        return path

    return save


def seen(dataset):
    scale, shift = (np.reshape(v, (-1, 1, 1)) for v in (dataset.scale, dataset.shift))
    return dataset.train.inputs * scale + shift


def test_digits_have_one_stratified_split_for_every_seed(load):
    digits = load(name="digits")
    assert (digits.shape, digits.classes) == ((1, 8, 8), 10)
    # A fifth, rounded up, of 178, 182, 177, 183, 181, 182, 181, 179, 174 and 180.
    assert np.bincount(digits.test.labels).tolist() == [36, 37, 36, 37, 37, 37, 37, 36, 35, 36]
    assert abs(seen(digits).mean()) < 0.05
    assert abs(seen(digits).std() - 1) < 0.05
    assert load(name="digits", seed=1).fingerprint == digits.fingerprint
    assert load(name="digits", split_seed=1).fingerprint != digits.fingerprint


def test_a_named_set_is_normalised_and_an_unknown_one_scaled(load, save):
    path = save(IMAGES, LABELS[:, None])
    unit = IMAGES.transpose(0, 3, 1, 2) / 255
    mean, std = np.reshape([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.201]], (2, 3, 1, 1))
    named = load(path, "cifar10")
    assert (named.classes, named.train.inputs.dtype) == (10, np.uint8)
    assert np.allclose(seen(named), (unit - mean) / std)
    assert np.allclose(seen(load(path)), unit)
    assert np.allclose(seen(load(path, "cifar10", mean=[0.5], std=0.25)), (unit - 0.5) * 4)
    assert torch.from_numpy(named.train.inputs).is_contiguous()


@pytest.mark.parametrize(
    "x", [IMAGES / 255, IMAGES * 1.0, IMAGES.astype(int)], ids=lambda x: x.max()
)
def test_pixels_of_a_named_set_become_bytes_however_they_were_saved(load, save, x):
    assert (load(save(x), "cifar10").train.inputs == IMAGES.transpose(0, 3, 1, 2)).all()


def test_images_that_are_normalised_already_are_not_normalised_twice(load, save):
    assert load(save(IMAGES / 127.5 - 1), "cifar10", mean=[0.5], std=[0.5]).scale == ()


def test_float_features_are_used_as_stored(load, save):
    dataset = load(save())
    assert (dataset.train.inputs == FEATURES).all()
    assert dataset.scale == dataset.shift == ()


@pytest.mark.parametrize(
    ("labels", "numbered", "names"),
    [
        ([0, 3, 3, 0], [0, 3, 3, 0], [0, 1, 2, 3]),
        ([1, 2, 3, 1], [0, 1, 2, 0], [1, 2, 3]),
        ([-1.0, 1.0, 1.0, -1.0], [0, 1, 1, 0], [-1, 1]),
        (["c10", "C9", "b", "b"], [2, 1, 0, 0], ["b", "C9", "c10"]),
        ([b"y", b"n", b"y", b"y"], [1, 0, 1, 1], ["n", "y"]),
        ([True, False, True, True], [1, 0, 1, 1], [0, 1]),
        ([[0, 1], [1, 0], [0, 1], [0, 1]], [1, 0, 1, 1], [0, 1]),
    ],
)
def test_labels_become_classes_from_zero(load, save, labels, numbered, names):
    dataset = load(save(FEATURES[:4], np.array(labels)))
    assert dataset.train.labels.tolist() == numbered
    assert dataset.train.labels.dtype == np.int64
    assert (dataset.transform["classes"], dataset.classes) == (names, len(names))


@pytest.mark.parametrize(
    ("dtype", "regression", "target", "classes"),
    [
        (float, False, None, 3),
        (float, True, None, None),
        (int, True, None, 3),
        (int, True, "values", None),
        (float, True, "classes", 3),
    ],
)
def test_labels_come_in_the_form_that_is_asked_for(load, save, dtype, regression, target, classes):
    dataset = load(save(y=LABELS.astype(dtype)), regression=regression, target=target)
    assert dataset.classes == classes
    assert dataset.train.labels.shape == ((12,) if classes else (12, 1))
    assert dataset.train.labels.ravel().tolist() == LABELS.tolist()


def test_clients_are_joined_by_name_and_small_ones_can_be_dropped(load, save):
    owners = np.array(["u10"] * 6 + ["u9"] * 5 + ["u1"])
    path = save(client_train=owners, client_test=owners[[0, 6, 6, 11]])
    assert load(path).client_names == ("u1", "u9", "u10")
    dataset = load(path, min_examples=3)
    assert dataset.client_names == ("u9", "u10")
    assert dataset.train.owners.tolist() == [1] * 6 + [0] * 5
    assert dataset.test.owners.tolist() == [1, 0, 0]
    assert (dataset.test.inputs == FEATURES[:3]).all()


def test_a_split_that_is_made_is_stated(load, tmp_path):
    np.save(tmp_path / "X.npy", np.arange(12.0))
    np.save(tmp_path / "y.npy", LABELS)
    dataset = load(tmp_path, test_fraction=0.25)
    assert sorted(dataset.test.labels) == [0, 1, 2]
    assert sorted([*dataset.train.inputs[:, 0], *dataset.test.inputs[:, 0]]) == list(range(12))
    assert (dataset.train.inputs[:, 0] % 3 == dataset.train.labels).all()
    assert "3 of the 12 examples: 25% of each class" in dataset.notes[0]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.integers(1, 99), st.integers(0, 9))
def test_a_split_takes_every_row_once_and_each_groups_share(groups, percent, seed):
    train, test = split.at_random(np.array(groups), percent / 100, seed)
    assert sorted([*train, *test]) == list(range(len(groups)))
    for group in set(groups):
        share = max(1, groups.count(group) * (100 - percent) // 100)
        assert sum(groups[row] == group for row in train) == share


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (
            {"x": np.where(np.arange(36).reshape(12, 3) == 22, np.nan, 1)},
            {},
            r"nan at index \[7, 1\]",
        ),
        ({"x": FEATURES.astype(float) * 1e300}, {}, r"training inputs of .*data.bin hold"),
        ({"y": LABELS + 0.5}, {"target": "classes"}, "0.5, which is no class.*task=values"),
        ({"y": LABELS[:11]}, {}, "12 inputs but 11 labels"),
        ({"y": LABELS * 0}, {}, "nothing to learn"),
        ({"y": np.array([{}] * 12)}, {}, "'y_train' of .* is no plain array"),
        ({"y": np.array(["a", "b"] * 6)}, {"target": "values"}, "the task needs numbers"),
        ({"x": IMAGES}, {"name": "mnist"}, r"\(3, 32, 32\), but mnist has \(1, 28, 28\)"),
        ({"x": IMAGES, "y": np.arange(12)}, {"name": "cifar10"}, "12 classes, where at most 10"),
        ({"x": IMAGES}, {"mean": [0.5, 0.5]}, "data.mean has 2 values"),
        ({"x": LABELS}, {"vocabulary": 2}, "2, which is no token id"),
        ({}, {"flip": True}, "need images"),
        ({}, {"shape": [2, 2]}, "data.shape cannot be"),
        ({}, {"client": "site"}, "no array 'site_train'"),
        ({}, {"glove": __file__}, "data.glove does not apply"),
    ],
)
def test_bad_arrays_are_refused(load, save, arrays, options, message):
    with pytest.raises(InputError, match=message):
        load(save(**arrays), **options)


def test_a_truncated_file_is_named(load, save):
    path = save()
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"data\.bin.*cut short"):
        load(path)


def test_names_and_paths(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        choose("cifar-10")
    with pytest.raises(InputError, match=r"data\.path=mine\.csv"):
        choose("mine.csv")
    monkeypatch.chdir(tmp_path)
    assert Source(name="file", path="a.npz").model_dump()["path"] == str(tmp_path / "a.npz")
