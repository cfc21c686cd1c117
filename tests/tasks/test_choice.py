"""Which task is chosen, and which targets then reach the loss."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedrt
from tests.tasks.plain import COUNT, drawn, fedavg, flat, net, sites, standard, table, whole

X = standard(drawn(4))
bce = functional.binary_cross_entropy_with_logits


def hinge(outputs, labels):
    return (1 - outputs[:, 0] * labels).relu()


def poisson(outputs, counts):
    return outputs[:, 0].exp() / 10 - counts * outputs[:, 0] / 10


def by_label(outputs, labels):
    return torch.where(labels > 0, torch.full_like(labels, 0.25), 0.75) * bce(
        outputs[:, 0], labels, reduction="none"
    )


def ordinal(outputs, ranks):
    return (outputs.softmax(1) @ torch.arange(1.0, 4) - ranks) ** 2


def gaussian(outputs, y):
    return functional.gaussian_nll_loss(outputs[:, 0], y.float(), outputs[:, 1].exp())


def nll(outputs, labels):
    return functional.nll_loss(outputs.log_softmax(1), labels)


def of_column(outputs, labels):
    return bce(outputs[:, 0], labels.float())


def pairs(outputs, labels):
    distances = (outputs[:, None] - outputs).square().sum(2)
    return distances.where(labels[:, None] == labels, (1 - distances).relu()).mean()


@pytest.mark.parametrize("source", ["table", "tensors"])
@pytest.mark.parametrize(
    ("task", "outputs", "labels", "loss", "handed"),
    [
        ("classes", 3, whole(3), nn.CrossEntropyLoss(label_smoothing=0.1), None),
        ("own", 0, drawn(), nn.L1Loss(), None),
        ("classes", 9, 3 + 2 * whole(3), nn.CrossEntropyLoss(torch.arange(1.0, 10)), None),
        ("binary", 1, whole(2), nn.BCEWithLogitsLoss(), lambda y: y[:, None].float()),
        ("binary", 1, whole(2).float(), by_label, None),
        ("own", 1, 2 * whole(2) - 1, hinge, None),
        ("own", 1, whole(6), poisson, None),
        ("own", 1, whole(2), nn.MSELoss(), lambda y: y[:, None].float()),
        ("classes", 3, whole(3), nll, None),
        ("own", 3, 1 + whole(3), ordinal, None),
        ("own", 2, 1 + whole(2), gaussian, None),
        ("own", 5, 50 + whole(3), pairs, None),
        ("own", 5, whole(4).where(whole(4) < 3, 255), nn.CrossEntropyLoss(ignore_index=255), None),
        ("own", 1, whole(5), nn.HuberLoss(), lambda y: y[:, None].float()),
        ("binary", 1, whole(2), lambda out, y: of_column(out, 0.1 + 0.8 * y), None),
        ("binary", 1, 1 + whole(2), of_column, lambda y: y - 1),
        ("own", 1, 50 + 9 * drawn(), nn.L1Loss(), lambda y: y[:, None]),
        ("own", 2, drawn(), lambda out, y: (out[:, 0] - y) ** 2 / 9 + out[:, 1].abs(), None),
    ],
)
def test_ones_own_loss_gets_the_targets_as_they_were_written(
    train, tmp_path, source, task, outputs, labels, loss, handed
):
    model = net(outputs) if outputs else net(1, nn.Flatten(0))
    settings = table(tmp_path, X, labels) if source == "table" else sites(X, labels)
    result = train(model=model, loss=loss, **settings)
    expected = fedavg(model, X, handed(labels) if handed else labels, loss)
    torch.testing.assert_close(flat(result.model()), flat(expected))
    assert result.summary["task"] == task
    assert "target" not in result.transform


@pytest.mark.parametrize(
    ("loss", "labels", "task", "outputs"),
    [
        (nn.CrossEntropyLoss(), whole(3), "classes", 3),
        (nn.BCEWithLogitsLoss(), whole(2), "binary", 1),
        (nn.BCEWithLogitsLoss(), ["no", "yes"] * (COUNT // 2), "binary", 1),
        (nn.L1Loss(), whole(3), "own", 1),
        (of_column, ["no", "yes"] * (COUNT // 2), "binary", 1),
        (pairs, whole(3), "own", 3),
        ("bce", whole(2), "binary", 1),
        ("mse", whole(3), "values", 1),
        ("auto", whole(2), "classes", 2),
        ("auto", drawn(), "values", 1),
    ],
)
def test_a_built_in_model_is_sized_for_the_loss(train, tmp_path, loss, labels, task, outputs):
    result = train(model="linear", loss=loss, **table(tmp_path, X, labels))
    assert (result.summary["task"], result.model()(X).shape[1]) == (task, outputs)


@pytest.mark.parametrize(
    ("model", "settings", "renumbered"),
    [
        (lambda: net(10), {}, False),
        (lambda: net(8), {"data.classes": [3, 5, 7]}, True),
        (lambda: net(7), {}, True),
        (lambda num_classes: net(num_classes), {}, True),
        (lambda: net(10), {"task.recode": True}, True),
        (lambda: net(10), {"format_version": 1}, True),
    ],
)
def test_labels_that_fit_the_outputs_keep_their_numbers(train, model, settings, renumbered):
    classes = whole(3)
    result = train(model=model, **sites(X, 3 + 2 * classes), **settings)
    expected = classes if renumbered else 3 + 2 * classes
    assert result.predictions().labels.tolist() == expected.tolist()
    assert [result.transform["classes"][own] for own in expected] == (3 + 2 * classes).tolist()
    assert any("numbered from 0" in note for note in result.summary["notes"]) == renumbered


def test_the_positive_labels_make_a_task_binary(train, tmp_path):
    stages, model = whole(4), net(1)
    settings = table(tmp_path, X, stages)
    with pytest.raises(fedrt.InputError, match=r"has 0, 1, 2, 3.*data.positive"):
        train(task="binary", **settings)
    with pytest.raises(fedrt.InputError, match="has '4', which is no label"):
        train(**settings, **{"data.positive": [3, 4]})
    result = train(model=model, **settings, **{"data.positive": [1, 3]})
    expected = fedavg(model, X, (stages % 2)[:, None].float(), bce)
    torch.testing.assert_close(flat(result.model()), flat(expected))
    assert (result.summary["task"], result.transform["positive"]) == ("binary", [1, 3])


def test_true_and_false_can_be_positive(train):
    labels = whole(2).bool()
    result = train(**sites(X, labels), **{"data.positive": False})
    assert result.predictions().labels.tolist() == (~labels).tolist()


def test_rows_without_a_label_never_reach_ones_own_loss(train, tmp_path):
    labels = whole(2).index_fill(0, torch.tensor([2, 12]), -100)
    result = train(model=net(1), loss=of_column, **table(tmp_path, X, labels))
    assert result.predictions().labels.tolist() == labels[labels >= 0].tolist()


def test_counts_are_not_standardised_for_a_loss_that_needs_their_size(train, tmp_path):
    counts, model = whole(6), net(1)
    result = train(model=model, task="values", loss=poisson, **table(tmp_path, X, counts))
    torch.testing.assert_close(flat(result.model()), flat(fedavg(model, X, counts, poisson)))


def test_ones_own_loss_gets_every_digit_of_a_double(train):
    times = 1.7e9 + whole(9, 2).double()
    result = train(model=net(1).double(), loss=lambda out, y: out * y / 1e9, **sites(X, times))
    assert result.predictions().labels.tolist() == times.tolist()


def test_a_standardised_target_is_scored_in_its_own_units(train, tmp_path):
    prices, model = 900 + 200 * drawn(), net(1)
    result = train(model=model, **table(tmp_path, X, prices))
    trained = fedavg(model, X, standard(prices)[:, None], functional.mse_loss)
    guesses = trained(X).detach() * prices.std(correction=0) + prices.mean()
    error = metrics.mean_absolute_error(prices, guesses)
    assert result.summary["final_mae"] == pytest.approx(error, 1e-4)
    predictions = result.predictions()
    torch.testing.assert_close(predictions.outputs.float(), guesses)
    torch.testing.assert_close(predictions.labels.float(), prices[:, None])


@pytest.mark.parametrize("settings", [{"task": "values"}, {"data.target": "values"}])
def test_the_released_key_names_the_task(train, tmp_path, settings):
    result = train(loss=nn.L1Loss(), **table(tmp_path, X, whole(3)), **settings)
    assert result.config["task"]["name"] == "values"
    assert result.transform["target"]["mean"] == pytest.approx(whole(3).double().mean().item())


def test_a_first_format_keeps_its_standardised_target_under_ones_own_loss(train, tmp_path):
    prices, model = 900 + 200 * drawn(), net(1)
    result = train(model=model, loss=nn.L1Loss(), format_version=1, **table(tmp_path, X, prices))
    expected = fedavg(model, X, standard(prices)[:, None], functional.l1_loss)
    torch.testing.assert_close(flat(result.model()), flat(expected))


@pytest.mark.parametrize(
    ("inputs", "targets", "settings", "message"),
    [
        (X, whole(3), {"model": net(2)}, r"gives \[9, 2\].*3 classes and needs \[3\]"),
        (X, whole(3), {"model": net(1)}, "For regression, set task=values"),
        (X, drawn(2), {"model": net(1)}, r"2 regression targets and needs \[2\]"),
        (drawn(3, 4), drawn(2, 3), {"model": net(2)}, r"needs \[2, 3\]"),
        (X, whole(3, 5), {}, "3 classes at each position.*model of your own"),
        (drawn(3, 4), whole(3, 3), {"model": net(3)}, "task.axis=first or task.axis=last"),
        (drawn(5, 4), whole(3, 5) - 1, {"model": net(3)}, "task.ignore=-1"),
        (X, whole(3, 2), {"task": "multilabel"}, "0s and 1s.*from 0 to 2"),
        (X, whole(3), {"task": "positions"}, "each example has one label"),
        (X, drawn(3).softmax(1), {}, "probabilities of classes"),
        (X, drawn(), {"loss": "cross_entropy"}, "does not suit task=values"),
        (X, 2 * whole(2) - 1, {"task": "binary", "loss": hinge}, "would number the labels -1, 1"),
        (X, whole(3, 2).where(whole(3, 2) < 2, -100), {"loss": bce, "model": net(2)}, "a number"),
        (X, whole(4).where(whole(4) > 0, -100), {"loss": ordinal, "model": net(3)}, "a number"),
        (X, drawn(), {"task": "own"}, "no default loss"),
        (X, drawn(), {"loss": "hinge"}, "Unknown loss 'hinge'"),
        (X, drawn(), {"task": "regression"}, "Unknown task 'regression'"),
        (X, drawn(), {"task": net}, "not a subclass of fedrt.Task"),
        (X, drawn(), {"eval.metrics": "auc"}, "does not suit the task 'values'"),
        (X, whole(3), {"eval.metrics": ["acu"]}, "Did you mean 'auc'"),
        (X, drawn(), {"loss": lambda out, y: out @ y}, "failed on outputs of shape"),
        (X, drawn(2), {"loss": nn.L1Loss(), "partition": "dirichlet"}, "make no classes"),
    ],
)
def test_refusals(train, inputs, targets, settings, message):
    with pytest.raises(fedrt.InputError, match=message):
        train(**sites(inputs, targets), **settings)


MASKS = torch.zeros(60, 8, dtype=torch.int64)
MASKS[:, :2] = torch.arange(60)[:, None] % 3 + 1
MASKS[:, 2:4] = -100
# Label 0 is everywhere, and so never the rarest.
LABELS = functional.one_hot(torch.arange(60) % 3 + 1)
LABELS[:, 0] = 1


@pytest.mark.parametrize(
    ("targets", "settings", "groups"),
    [
        (torch.arange(60) / 7, {"task": {"name": "values", "quantiles": 3}}, np.arange(60) // 20),
        (LABELS, {}, np.arange(60) % 3),
        (MASKS, {"model": net(32, nn.Unflatten(1, (4, 8)))}, np.arange(60) % 3),
        (torch.arange(60) % 3 * 2.0, {"loss": nn.L1Loss()}, np.arange(60) % 3),
    ],
)
def test_partitions_by_label_divide_every_task(train, targets, settings, groups):
    data = torch.randn(60, 4), targets
    partition = {"name": "label_skew", "classes": 1}
    result = train(data=(data, data), partition=partition, clients=3, rounds=1, **settings)
    held = [result.predictions(client).labels.reshape(20, -1).tolist() for client in range(3)]
    expected = [targets[groups == group].reshape(20, -1).tolist() for group in range(3)]
    assert sorted(held) == sorted(expected)
    assert [max(client["class_counts"]) for client in result.clients] == [20] * 3
