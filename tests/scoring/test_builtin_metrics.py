"""Built-in metrics against scikit-learn and hand calculation, however the examples are cut."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.nn.functional import cross_entropy, one_hot

from fedrt.base.errors import InputError
from fedrt.scoring import Scorer, join
from fedrt.scoring.builtin import BUILTINS

pytestmark = pytest.mark.filterwarnings("error")
N = 60
TASKS = [
    ("classes", 7),
    ("classes", 2),
    ("binary", None),
    ("multilabel", 4),
    ("values", None),
    ("positions", 7),
    ("positions", 2),
]


def examples(kind, classes):
    random = torch.Generator().manual_seed(0)
    shape = {"multilabel": (N, 4), "values": (N, 3), "positions": (N, 9)}.get(kind, (N,))
    if kind == "values":
        return torch.randn(shape, generator=random), torch.randn(shape, generator=random)
    if kind in ("binary", "multilabel"):
        logits = torch.randn(shape, generator=random).round(decimals=1)
        return logits, torch.randint(2, shape, generator=random)
    labels = torch.randint(classes, shape, generator=random)
    if kind == "positions":
        labels[torch.rand(shape, generator=random) < 0.3] = labels[3] = -100
    return 2 * torch.randn((N, classes, *shape[1:]), generator=random), labels


def suited(kind):
    return [name for name, own in BUILTINS.items() if kind in own.kinds]


def tally(scorer, logits, labels):
    return scorer.tally(logits, labels, logits, labels)


def score(names, kind, classes, logits, labels):
    scorer = Scorer(names, kind, classes)
    return scorer.scores(tally(scorer, torch.as_tensor(logits), torch.as_tensor(labels)))


def calibration_error(logits, labels):
    confidence, predicted = logits.softmax(1).max(1)
    gaps = (predicted == labels).double() - confidence
    bins = [(confidence > low / 15) & (confidence <= (low + 1) / 15) for low in range(15)]
    return float(sum(gaps[own].sum().abs() for own in bins)) / len(labels)


def reference(kind, logits, y):
    logits = logits.double()
    if kind == "values":
        return {
            "mae": sk.mean_absolute_error(y.double(), logits),
            "rmse": sk.root_mean_squared_error(y.double(), logits),
            "r2": sk.r2_score(y.double(), logits),
        }
    if kind == "positions":
        logits, y = logits.movedim(1, -1)[y != -100], y[y != -100]
    if kind in ("binary", "multilabel"):
        logits = torch.stack([0 * logits, logits], -1)
    guess, chance, width = logits.argmax(-1), logits.softmax(-1), logits.shape[-1]
    average = "binary" if width == 2 and kind != "multilabel" else "macro"
    objects = range(1, width) if kind == "positions" else None
    expected = {
        "accuracy": 100 * sk.accuracy_score(y.flatten(), guess.flatten()),
        "precision": sk.precision_score(y, guess, average=average),
        "recall": sk.recall_score(y, guess, average=average),
        "f1": sk.f1_score(y, guess, average=average),
        "dice": sk.f1_score(y, guess, average=average, labels=objects),
        "iou": sk.jaccard_score(y, guess, average=average, labels=objects),
        "calibration_error": calibration_error(logits.reshape(-1, width), y.flatten()),
    }
    if kind != "positions":
        ranked = (y, chance[..., 1]) if width == 2 else (one_hot(y), chance)
        expected["auc"] = sk.roc_auc_score(*ranked)
        expected["average_precision"] = sk.average_precision_score(*ranked)
    if kind == "multilabel":
        balanced = list(map(sk.balanced_accuracy_score, y.T, guess.T))
        return expected | {
            "balanced_accuracy": 100 * np.mean(balanced),
            "per_class_accuracy": (100 * (y == guess).double().mean(0)).tolist(),
        }
    if kind != "binary":
        expected["top5"] = 100 * sk.top_k_accuracy_score(y, chance, k=5) if width > 5 else 100
    return expected | {
        "balanced_accuracy": 100 * sk.balanced_accuracy_score(y, guess),
        "per_class_accuracy": list(100 * sk.recall_score(y, guess, average=None)),
        "perplexity": math.exp(cross_entropy(logits, y)),
    }


@pytest.mark.parametrize(("kind", "classes"), TASKS)
class TestEveryTask:
    def test_values_match_the_reference(self, kind, classes):
        data = examples(kind, classes)
        expected = {name: pytest.approx(own) for name, own in reference(kind, *data).items()}
        assert score(suited(kind), kind, classes, *data) == (expected, {})

    def test_any_batching_and_joining_gives_the_same_bits(self, kind, classes):
        scorer, (logits, labels) = Scorer(suited(kind), kind, classes), examples(kind, classes)
        whole, random = tally(scorer, logits, labels), np.random.default_rng(0)
        for _ in range(5):
            cuts = [0, *sorted([3, 4, *random.integers(N, size=6)]), N]
            parts = [tally(scorer, logits[a:b], labels[a:b]) for a, b in pairwise(cuts)]
            groups = [parts[:3], [], parts[3:]]
            joined = join([join(own) for own in groups])
            torch.testing.assert_close(joined, whole, rtol=0, atol=0)
            assert scorer.scores(joined) == scorer.scores(whole)

    def test_selecting_equals_scoring_the_subset(self, kind, classes):
        scorer, (logits, labels) = Scorer(suited(kind), kind, classes), examples(kind, classes)
        whole, random = tally(scorer, logits, labels), np.random.default_rng(0)
        for rows in [np.array([3]), *(random.integers(N, size=own) for own in (0, 1, 2, 9, 80))]:
            expected = scorer.scores(tally(scorer, logits[rows], labels[rows]))
            assert scorer.scores(scorer.select(whole, rows)) == expected

    def test_a_diverged_model_has_only_an_accuracy(self, kind, classes):
        logits, labels = examples(kind, classes)
        logits[0] = math.nan
        values, reasons = score(suited(kind), kind, classes, logits, labels)
        undefined = {name for name, value in values.items() if value is None}
        assert undefined == set(reasons) == set(values) - {"accuracy"}

    def test_infinite_and_half_precision_logits_are_scored_quietly(self, kind, classes):
        logits, labels = examples(kind, classes)
        logits[0], logits[1] = math.inf, -math.inf
        values, reasons = score(suited(kind), kind, classes, logits.bfloat16(), labels)
        assert all(name in reasons or np.isfinite(own).all() for name, own in values.items())

    def test_no_examples_have_no_values(self, kind, classes):
        scorer = Scorer(suited(kind), kind, classes)
        values, reasons = scorer.scores(join([]))
        assert values == dict.fromkeys(suited(kind))
        assert set(reasons.values()) == {"there are no examples"}


@pytest.mark.parametrize(
    ("name", "kind", "logits", "labels", "reason"),
    [
        ("auc", "binary", [1.0, -1.0], [1, 1], "only one class"),
        ("precision", "binary", [-1.0, -1.0], [1, 0], "predicted positive"),
        ("recall", "binary", [1.0, -1.0], [0, 0], "is positive"),
        ("r2", "values", [[1.0], [2.0], [3.0]], [[0.1], [0.1], [0.1]], "constant"),
        ("r2", "values", [[1.0]], [[3.0]], "one example"),
        ("dice", "positions", [[[1.0], [0.0]]], [[0]], "positive"),
        *((own, "positions", [[[1.0], [0.0]]], [[-100]], "ignored") for own in suited("positions")),
    ],
)
def test_undefined_values_have_a_reason(name, kind, logits, labels, reason):
    values, reasons = score([name], kind, 2, logits, labels)
    assert values == {name: None}
    assert reason in reasons[name]


def test_absent_classes_and_a_wider_head():
    logits = torch.eye(5)[[0, 4, 2, 2]]
    names = ["per_class_accuracy", "balanced_accuracy", "recall"]
    assert score(names, "classes", 3, logits, [0, 0, 2, 2])[0] == {
        "per_class_accuracy": [50, None, 100],
        "balanced_accuracy": 75,
        "recall": (0.5 + 1 + 0) / 3,
    }


def test_auc_tells_confident_examples_apart():
    margins, labels = torch.tensor([800.0, 801, 802, 803]), [0, 0, 1, 1]
    assert score(["auc"], "binary", None, margins, labels)[0] == {"auc": 1}
    for classes in (2, 3):
        logits = margins[:, None] * torch.eye(classes)[1]
        assert score(["auc"], "classes", classes, logits, labels)[0] == {"auc": 1}


def test_batches_of_positions_may_differ_in_length():
    scorer, (logits, labels) = Scorer(suited("positions"), "positions", 7), examples("positions", 7)
    labels[:20, 4:], logits[:20, :, 4:] = -100, math.nan
    parts = (
        tally(scorer, logits[:20, :, :4], labels[:20, :4]),
        tally(scorer, logits[20:], labels[20:]),
    )
    assert scorer.scores(join(parts)) == scorer.scores(tally(scorer, logits, labels))


def test_accuracy_alone_keeps_one_bool_an_example():
    scorer = Scorer(["accuracy"], "classes", 3)
    own = tally(scorer, torch.eye(3), torch.tensor([0, 0, 0]))
    assert [(hits.dtype, hits.shape) for hits in own.values()] == [(torch.bool, (3,))]
    assert scorer.scores(own)[0] == {"accuracy": 100 * 1 / 3}


@pytest.mark.parametrize(
    ("names", "kind", "shape"),
    [
        (["top5", "f1", "recall", "ece"], "classes", (4, 1000)),
        (["accuracy", "perplexity"], "positions", (2, 50_000, 16)),
        (["dice", "iou"], "positions", (2, 2, 128 * 128)),
    ],
)
def test_a_tally_keeps_few_numbers_an_example(names, kind, shape):
    def numbers(entry):
        return sum(map(numbers, entry.values())) if isinstance(entry, dict) else entry.numel()

    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    assert numbers(tally(Scorer(names, kind, shape[1]), torch.rand(shape), labels)) < 16 * shape[0]


def test_spellings_of_one_metric_count_once():
    assert Scorer(["Top-5", "AUROC", "auc", "ECE"], "classes", 9).described == {
        "top5": {"higher": True, "unit": "%"},
        "auc": {"higher": True, "unit": ""},
        "calibration_error": {"higher": False, "unit": ""},
    }


@pytest.mark.parametrize(
    ("name", "kind", "classes", "message"),
    [
        ("acuracy", "classes", 3, "Did you mean 'accuracy'"),
        ("accuracy", "values", None, "Choose from: mae, rmse, r2"),
        ("auc", "positions", 2, "does not suit"),
        ("auc", "classes", 1001, "up to 1000 classes"),
        ("mae", "own", None, "file.py:name"),
    ],
)
def test_unsuitable_metrics_are_refused(name, kind, classes, message):
    with pytest.raises(InputError, match=message):
        Scorer([name], kind, classes)
