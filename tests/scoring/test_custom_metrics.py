"""Users' functions and torchmetrics objects."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from torchmetrics import classification, regression

from fedrt.base.errors import InputError
from fedrt.base.references import spell
from fedrt.scoring import Scorer, join, metric_name

RANDOM = torch.Generator().manual_seed(0)
LOGITS = torch.randn(24, 3, generator=RANDOM)
LOGITS[:8] = torch.rand(8, 3, generator=RANDOM)  # These batches look like probabilities.
LABELS = torch.randint(3, (24,), generator=RANDOM)
BITS = torch.randint(2, (24, 3), generator=RANDOM)


def tally(scorer, outputs, targets, sizes=(1, 7, 11, 5)):
    batches = zip(outputs.split(sizes), targets.split(sizes), strict=True)
    return pickle.loads(pickle.dumps(join([scorer.tally(*own, *own) for own in batches])))


def score(metric, outputs=LOGITS, targets=LABELS):
    scorer, name = Scorer([metric], "own", None), metric_name(metric)
    values, reasons = scorer.scores(tally(scorer, outputs, targets))
    return values[name], reasons.get(name)


def named(name, result=0):
    def metric(outputs, labels):
        if isinstance(result, Exception):
            raise result
        return result

    metric.__name__ = name
    return metric


class Unmergeable(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))

    def update(self, outputs, labels):
        self.total += outputs.sum()

    def compute(self):
        return self.total


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (3, 3.0),
        (torch.tensor(0.5), 0.5),
        (np.float32(0.5), 0.5),
        (np.array([1, math.nan]), [1.0, None]),
        (None, None),
        (math.nan, None),
        (ValueError("Only one class."), None),
        (ZeroDivisionError(), None),
    ],
)
def test_what_a_function_may_answer(result, expected):
    value, reason = score(named("own", result))
    assert value == expected
    assert bool(reason) == (expected is None)


def test_other_answers_and_errors_are_not_hidden():
    with pytest.raises(KeyError):
        score(named("own", KeyError()))
    with pytest.raises(InputError, match=r"shape \[2, 2\]"):
        score(named("own", torch.eye(2)))


def test_functions_get_padded_copies_of_the_selected_examples():
    seen = []

    def spoil(outputs, labels):
        seen.append((outputs.tolist(), labels.tolist()))
        outputs.zero_()

    scorer = Scorer([spoil], "own", None)
    batches = [(torch.ones(1, size), torch.ones(1, size, dtype=torch.uint8)) for size in (1, 2)]
    joined = join([scorer.tally(*own, *own) for own in batches])
    scorer.scores(joined)
    scorer.scores(scorer.select(joined, np.array([0])))
    assert seen == [([[1, 0], [1, 1]], [[1, -100], [1, 1]]), ([[1, 0]], [[1, -100]])]


def test_references_name_functions_classes_and_objects(tmp_path):
    file = tmp_path / "own.py"
    file.write_text(
        "from torchmetrics.classification import BinaryAUROC\n"
        "def count(outputs, labels): return len(labels)\n"
        "count.higher_is_better = False\n"
        "area = BinaryAUROC()\n"
    )
    names = ["count", "BinaryAUROC", "area", "count"]
    scorer = Scorer([*(f"{file}:{own}" for own in names), named("own")], "binary", None)
    directions = {name: own["higher"] for name, own in scorer.described.items()}
    assert directions == {"count": False, "binary_auroc": True, "area": True, "own": None}
    assert not scorer.by_example


@pytest.mark.parametrize(
    ("metric", "outputs", "targets"),
    [
        (classification.BinaryAUROC(), LOGITS[:, 0], BITS[:, 0]),
        (classification.BinaryAccuracy(), LOGITS[:, 0], BITS[:, 0]),
        (classification.BinaryAccuracy(), LOGITS[:, 0].sigmoid(), BITS[:, 0]),
        (classification.BinaryCalibrationError(), LOGITS[:, 0], BITS[:, 0]),
        (classification.MulticlassAUROC(3), LOGITS, LABELS),
        (classification.MulticlassF1Score(3, average=None), LOGITS, LABELS),
        (classification.MultilabelF1Score(3), LOGITS, BITS),
        (regression.R2Score(), LOGITS[:, 0], LOGITS[:, 1]),
        (regression.PearsonCorrCoef(), LOGITS[:, 0], LOGITS[:, 1]),
        (1 - classification.BinaryAccuracy(), LOGITS[:, 0], BITS[:, 0]),
        (Unmergeable(), LOGITS, LABELS),
    ],
    ids=lambda own: type(own).__name__,
)
def test_streaming_equals_one_call(metric, outputs, targets):
    whole = copy.deepcopy(metric)
    whole.update(outputs, targets)
    assert score(metric, outputs, targets)[0] == pytest.approx(whole.compute().tolist(), abs=1e-5)


def test_an_object_keeps_its_state_and_lends_none():
    metric = regression.MeanAbsoluteError()
    metric.update(torch.tensor([9.0]), torch.tensor([0.0]))
    scorer = Scorer([metric], "values", None)
    for error in (1, 2, 1):
        own = tally(scorer, torch.full((24, 1), float(error)), torch.zeros(24))
        assert scorer.scores(own) == scorer.scores(own) == ({"mean_absolute_error": error}, {})
    assert metric.compute() == 9


def test_an_object_does_not_wait_for_other_workers():
    metric = regression.MeanAbsoluteError(distributed_available_fn=lambda: True)
    assert score(metric, LOGITS, LOGITS) == (0, None)


@pytest.mark.filterwarnings("error")
def test_a_binary_object_takes_a_column_and_may_be_undefined():
    metric, column = classification.BinaryAUROC, LOGITS[:, :1]
    assert score(metric, column, (column[:, 0] > 0).float()) == (1, None)
    assert score(metric, column, 0 * LABELS) == (None, "the examples have only one class")
    assert score(metric, column * math.nan, BITS[:, 0])[0] is None
    with pytest.raises(InputError, match="refused outputs of shape"):
        score(metric, LOGITS, BITS[:, 0])


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        (classification.BinaryAUROC, "binary_auroc"),
        (classification.BinaryF1Score(), "binary_f1_score"),
        (named("myScore"), "myScore"),
        ("absent.py:R2Score", "r2_score"),
        ("R²", "r2"),
    ],
    ids=lambda own: type(own).__name__,
)
def test_a_name_survives_saving(metric, name):
    assert metric_name(metric) == metric_name(spell(metric)) == name


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda outputs, labels: 0], "with def"),
        ([named("loss")], "Rename"),
        ([named("f1"), "f1"], "Two different"),
        ([classification.BinaryAUROC(), classification.BinaryAUROC(max_fpr=0.1)], "Two different"),
        ([classification.MulticlassAUROC], "without arguments"),
        ([torchmetrics.MetricCollection([classification.BinaryAUROC()])], "one by one"),
        ([5], "cannot be called"),
        ([len], "cannot be called"),
        (["own.py"], "file.py:Name"),
    ],
)
def test_unusable_metrics_are_refused(metrics, message):
    with pytest.raises(InputError, match=message):
        Scorer(metrics, "binary", None)
