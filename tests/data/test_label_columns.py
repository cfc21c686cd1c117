"""Several columns of a table as its label."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedrt import InputError
from fedrt.launcher.prepare import load_job
from fedrt.launcher.settings import parse_words

FRAME = pd.DataFrame(
    {
        "x": [0.5, 1.5, 0.25, 3.5] * 3,
        "a": [1, 0, 1, 0] * 3,
        "b": ["Yes", "no", "no", "no"] * 3,
        "c": [False, True, True, False] * 3,
        "not a": [0, 1, 0, 1] * 3,
        "days": [10, 30, 10, 30] * 3,
        "[kg, net]": ["p", "q"] * 6,
        "client": ["east"] * 6 + ["west"] * 6,
    }
)


@pytest.fixture
def job(tmp_path):
    def job(*words, suffix="csv", **settings):
        path = tmp_path / f"rows.{suffix}"
        getattr(FRAME, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
        data = {"data.path": path, "data.test_path": path, "data.features": "x"}
        return load_job([data, parse_words(words)[1], settings])

    return job


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_answers_in_any_spelling_are_multilabel(job, suffix):
    found = job("data.label=[c,A,b]", suffix=suffix)
    assert found.task.kind == "multilabel"
    assert found.dataset.train.labels[:4].tolist() == [[0, 1, 1], [1, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert found.dataset.transform["labels"] == ["c", "a", "b"]


def test_one_hot_columns_are_named_classes_unless_the_task_says_otherwise(job):
    dataset = job("data.label=[not a,a]").dataset
    assert dataset.transform["classes"] == ["not a", "a"]
    assert dataset.train.labels[:2].tolist() == [1, 0]
    assert any("task=multilabel" in note for note in dataset.notes)
    assert job("data.label=[not a,a]", "task=multilabel").dataset.train.labels.shape == (12, 2)


def test_each_regression_target_has_its_own_scale(job):
    target = job("data.label=[days,a]").dataset.transform["target"]
    assert target == {"mean": [20, 0.5], "std": [10, 0.5]}
    labels = job("data.label=[days,a]", "data.scale=client").scaled.train.labels
    np.testing.assert_allclose(labels[:2], [[-1, 1], [1, -1]])


def cox(risks, targets):
    times, events = targets.unbind(1)
    at_risk = risks.T.masked_fill(times < times[:, None], -torch.inf).logsumexp(1)
    return ((at_risk - risks[:, 0]) * events).sum() / events.sum().clamp(min=1)


def test_an_own_loss_gets_the_columns_as_they_are(job):
    found = job("data.label=[days,a]", loss=cox, model=torch.nn.Linear(1, 1))
    assert found.dataset.train.labels[:2].tolist() == [[10, 1], [30, 0]]


def test_one_name_stays_a_string_whatever_it_holds(job):
    assert job("data.label=[a]").config.data.label == "a"
    assert job("data.label=[kg, net]").dataset.transform["classes"] == ["p", "q"]


@pytest.mark.parametrize(
    ("label", "message"),
    [("[a,client]", "line 2.*'client'.*yes or no"), ("[a,A]", "twice"), ("[a,z]", "column.*'z'")],
)
def test_refusals(job, label, message):
    with pytest.raises(InputError, match=message):
        job(f"data.label={label}")


def test_only_a_table_has_several(load, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 2)), a=np.arange(4), b=np.arange(4))
    with pytest.raises(InputError, match="only a table"):
        load(tmp_path / "a.npz", label=["a", "b"])
