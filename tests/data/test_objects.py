import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fedrt.base.errors import InputError
from fedrt.data import Dataset, Examples, objects

X, Y = torch.arange(240.0).reshape(10, 4, 2, 3), torch.arange(10) % 2
TRAIN, TEST = TensorDataset(X, Y), TensorDataset(X[:3], Y[:3])


class Counting(IterableDataset):
    def __init__(self, end=10):
        self.end = end

    def __iter__(self):
        buffer = torch.zeros(1)
        while buffer < self.end:
            yield buffer.add_(1), int(buffer) % 2


FORMS = {
    "pair": (TRAIN, TEST),
    "subsets": [Subset(TRAIN, range(10)), Subset(TRAIN, range(3))],
    "factory": lambda: (TRAIN, TEST),
    "splits": {"train": TRAIN, "test": TEST},
    "keras": ((X.numpy(), Y.numpy()), (X[:3].numpy(), Y[:3].numpy())),
    "mapping": {"x_train": X, "y_train": Y, "x_test": X[:3], "y_test": Y[:3].tolist()},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_examples(load, form):
    dataset = load(name=form)
    assert np.array_equal(dataset.train.inputs, X)
    assert (dataset.test.labels.tolist(), dataset.classes, dataset.scale) == ([0, 1, 0], 2, ())


def test_one_dataset_is_split(load):
    dataset = load(name=Counting)
    assert sorted([*dataset.train.inputs[:, 0], *dataset.test.inputs[:, 0]]) == list(range(1, 11))
    assert sorted(dataset.test.labels) == [0, 1]


def test_images_text_labels_and_clients(load):
    examples = [(Image.new("RGB", (5, 6), (1, 2, 3)), "ab"[i % 2], f"c{i // 5}") for i in range(10)]
    dataset = load(name=examples)
    assert (dataset.shape, dataset.train.inputs[0, :, 0, 0].tolist()) == ((3, 6, 5), [1, 2, 3])
    assert (dataset.client_names, dataset.scale) == (("c0", "c1"), (1 / 255,) * 3)


def test_long_integers_are_tokens(load):
    assert load(name=TensorDataset(torch.arange(30).reshape(10, 3), Y)).vocabulary == 30


def test_a_ready_dataset_passes_through(load):
    examples = Examples(X.numpy(), Y.numpy())
    dataset = load(name=Dataset(examples, examples, classes=5))
    assert (dataset.train, dataset.classes, len(dataset.fingerprint)) == (examples, 5, 64)


def test_a_users_factory_is_seeded_and_given_the_path(load, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def make(path):\n"
        "    return torch.randn(10, int(open(path).read())), torch.arange(10) % 2\n"
    )
    (tmp_path / "width").write_text("7")
    first, again, other = (
        load(tmp_path / "width", f"{tmp_path}/mine.py:make", seed=seed) for seed in (1, 1, 2)
    )
    assert first.shape == (7,)
    assert first.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: 1 / 0, r"ZeroDivisionError.*test_objects\.py, line"),
        (lambda: None, "is a NoneType, not a dataset"),
        (list(X), "Example 0 .* is a Tensor"),
        ([(torch.zeros(n), 0) for n in (2, 2, 3)], r"Example 2 .* has shapes \[\(3,\)"),
        ([], "has no examples"),
        (Counting(float("inf")), "more than 500 examples"),
        ({"a": X}, "no array 'x_train', only: a"),
    ],
    ids=range(7),
)
def test_bad_objects_are_refused(load, monkeypatch, given, message):
    monkeypatch.setattr(objects, "MAX_STREAMED", 500)
    with pytest.raises(InputError, match=message):
        load(name=given)
