"""Each task against a plain loop: the weights, the losses and the default metrics."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedrt
from tests.support import hashes
from tests.tasks.plain import OWNERS, SIZES, drawn, fedavg, flat, net, sites, whole

bce = functional.binary_cross_entropy_with_logits
X, SEQUENCES = drawn(4), drawn(5, 4)
TAGS = whole(3, 5).masked_fill(drawn(5, seed=2) > 0.3, -100)
TAGS[1] = -100
SURVIVAL = torch.stack([drawn(seed=3).abs(), whole(2).float()], 1)
SURVIVAL[[0, 11, 18], 1] = 1


def pixels(outputs, *after):
    return nn.Sequential(nn.Conv1d(5, 6, 3, padding=1), nn.Tanh(), nn.Conv1d(6, outputs, 1), *after)


def tagging(outputs, labels):
    return functional.cross_entropy(outputs.flatten(0, 1), labels.flatten())


def cox_terms(risks, targets):
    time, event = targets.T
    at_risk = (time[None] >= time[:, None]).float()
    return event * ((at_risk @ risks.exp()).log() - risks).flatten()


def cox(risks, targets):
    return cox_terms(risks, targets).sum() / targets[:, 1].sum()


def accuracy(guesses, labels):
    counted = labels != -100
    return 100 * (guesses == labels)[counted].double().mean().item()


def of_binary(outputs, labels, threshold=0):
    outputs, labels = outputs.flatten(), labels.flatten()
    auc = metrics.roc_auc_score(labels, outputs)
    return {"accuracy": accuracy(outputs > threshold, labels), "auc": auc}


def of_values(outputs, y):
    outputs = outputs.view_as(y)
    return {"mae": metrics.mean_absolute_error(y, outputs), "r2": metrics.r2_score(y, outputs)}


# The task that must be chosen, the model, inputs, targets, loss, metrics, and further settings.
CASES = {
    "classes": (
        *("classes", lambda: net(3), X, whole(3), functional.cross_entropy),
        lambda out, y: {"accuracy": accuracy(out.argmax(1), y)},
        {},
    ),
    "one logit": (
        *("binary", lambda: net(1), X, whole(2), lambda out, y: bce(out[:, 0], y.float())),
        *(of_binary, {}),
    ),
    "two logits": (
        *("binary", lambda: net(2), X, whole(2), functional.cross_entropy),
        lambda out, y: of_binary(out[:, 1] - out[:, 0], y),
        {"task": "binary"},
    ),
    "a probability": (
        *("binary", lambda: net(1, nn.Sigmoid()), X, whole(2, 1).float(), nn.BCELoss()),
        lambda out, y: of_binary(out, y, 0.5),
        {"loss": nn.BCELoss()},
    ),
    "multilabel": (
        *("multilabel", lambda: net(3), X, whole(2, 3), lambda out, y: bce(out, y.float())),
        lambda out, y: {"f1": metrics.f1_score(y, out > 0, average="macro", zero_division=0)},
        {},
    ),
    "values": ("values", lambda: net(2), X, drawn(2, seed=1), functional.mse_loss, of_values, {}),
    "counts": (
        *("values", lambda: net(1), X, whole(5), lambda out, y: (out[:, 0] - y).abs()),
        *(of_values, {"loss": "mae"}),
    ),
    "tokens": (
        *("positions", lambda: net(3), SEQUENCES, TAGS, tagging),
        lambda out, y: {"accuracy": accuracy(out.argmax(2), y)},
        {},
    ),
    "tokens by one's own mean": (
        *("positions", lambda: net(3), SEQUENCES, TAGS, tagging),
        lambda out, y: {"accuracy": accuracy(out.argmax(2), y)},
        {"loss": tagging},
    ),
    "pixels": (
        *("positions", lambda: pixels(3), SEQUENCES, whole(3, 4).byte()),
        lambda out, y: functional.cross_entropy(out, y.long()),
        lambda out, y: {"accuracy": accuracy(out.argmax(1), y)},
        {},
    ),
    "masks of one logit": (
        *("positions", lambda: pixels(1), SEQUENCES, whole(2, 1, 4).float(), bce),
        lambda out, y: {"accuracy": accuracy(out > 0, y)},
        {},
    ),
    "a loss of the batch": ("own", lambda: net(1), X, SURVIVAL, cox, None, {"loss": cox}),
    "terms that mix examples": (
        *("own", lambda: net(1), X, SURVIVAL, cox_terms),
        *(None, {"loss": cox_terms}),
    ),
}


@pytest.mark.parametrize("engine", ["stacked", "sequential"])
@pytest.mark.parametrize("case", CASES)
def test_a_task_trains_and_scores_as_a_plain_loop(train, case, engine):
    task, build, inputs, targets, loss, measure, settings = CASES[case]
    model = build()
    engine = {"name": engine, "stack": len(SIZES)}
    result = train(model=model, engine=engine, **sites(inputs, targets), **settings)
    expected = fedavg(model, inputs, targets, loss).requires_grad_(False)

    assert (result.summary["task"], result.summary["engine"]["name"]) == (task, engine["name"])
    torch.testing.assert_close(flat(result.model()), flat(expected))
    everyone = result.summary["metrics"] | {"loss": result.summary["final_loss"]}
    for client, found in ((None, everyone), (0, result.clients[0])):
        rows = slice(None) if client is None else client == OWNERS
        outputs, labels = expected(inputs[rows]), targets[rows]
        scores = {"loss": loss(outputs, labels).mean().item()}
        scores |= measure(outputs, labels) if measure else {}
        assert {name: found[name] for name in scores} == pytest.approx(scores, 1e-4)
        predictions = result.predictions(client)
        torch.testing.assert_close(predictions.outputs, outputs)
        assert predictions.labels.flatten().tolist() == labels.flatten().tolist()
    assert everyone.keys() == scores.keys()


def smoothed_bce(outputs, labels):
    return bce(outputs[:, 0], 0.8 * labels + 0.1)


@pytest.mark.parametrize(
    ("case", "loss"),
    [
        ("classes", nn.CrossEntropyLoss(label_smoothing=0.2)),
        ("one logit", smoothed_bce),
        ("tokens", lambda out, y: nn.CrossEntropyLoss(label_smoothing=0.2)(out.mT, y)),
    ],
)
def test_labels_are_smoothed_in_training_alone(train, case, loss):
    _, build, inputs, targets, unsmoothed, *_ = CASES[case]
    model, settings = build(), sites(inputs, targets)
    result = train(model=model, **settings, **{"local.label_smoothing": 0.2})
    expected = fedavg(model, inputs, targets, loss)
    torch.testing.assert_close(flat(result.model()), flat(expected))
    plain = unsmoothed(expected(inputs), targets).item()
    assert result.summary["final_loss"] == pytest.approx(plain, 1e-4)


def test_smoothing_is_refused_where_it_would_do_nothing(train):
    with pytest.raises(fedrt.InputError, match=r"label_smoothing.*not to the loss mse"):
        train(**sites(X, drawn()), **{"local.label_smoothing": 0.1})


def test_a_label_that_does_not_count_can_be_named(train):
    model, targets = pixels(3), whole(4, 4)
    void = targets.masked_fill(targets == 3, 255).byte()
    with pytest.raises(fedrt.InputError, match=r"task.ignore=255"):
        train(model=model, **sites(SEQUENCES, void))
    result = train(model=model, task={"name": "positions", "ignore": 255}, **sites(SEQUENCES, void))
    expected = fedavg(model, SEQUENCES, targets, nn.CrossEntropyLoss(ignore_index=3))
    torch.testing.assert_close(flat(result.model()), flat(expected))

    loss = nn.CrossEntropyLoss(ignore_index=255)
    result = train(model=model, loss=loss, **sites(SEQUENCES, void[:, None]))
    torch.testing.assert_close(flat(result.model()), flat(expected))
    hits = accuracy(expected(SEQUENCES).argmax(1), targets.masked_fill(targets == 3, -100))
    assert result.summary["metrics"] == {"accuracy": pytest.approx(hits)}


def test_a_loss_of_overlap_keeps_the_metrics_of_masks(train):
    def dice(outputs, masks):
        return 1 - 2 * (outputs.sigmoid() * masks).sum() / (outputs.sigmoid() + masks).sum()

    model, masks = pixels(1), whole(2, 1, 4).float()
    result = train(model=model, loss=dice, eval={"metrics": "dice"}, **sites(SEQUENCES, masks))
    guesses = fedavg(model, SEQUENCES, masks, dice)(SEQUENCES) > 0
    expected = metrics.f1_score(masks.flatten(), guesses.flatten())
    assert result.summary["metrics"]["dice"] == pytest.approx(expected)


class Squeeze(nn.Module):
    def forward(self, outputs):
        return outputs.squeeze()


@pytest.mark.parametrize("last", [nn.Identity, Squeeze])
def test_squeezing_does_not_lose_a_batch_of_one(train, last):
    def loss(outputs, labels):
        return bce(outputs.squeeze(), labels)

    model, labels = net(1, last()), whole(2).float()
    result = train(model=model, loss=loss, eval={"batch_size": 3}, **sites(X, labels))
    expected = fedavg(model, X, labels, loss)(X)
    assert result.summary["final_loss"] == pytest.approx(loss(expected, labels).item(), 1e-4)
    torch.testing.assert_close(result.predictions().outputs, expected)


def test_a_test_batch_is_smaller_where_outputs_are_many(train, monkeypatch):
    monkeypatch.setattr("fedrt.engine.choice.MOST_TEST_OUTPUTS", 50)
    assert train(model=net(3), **sites(SEQUENCES, TAGS)).config["eval"]["batch_size"] == 50 // 15


def concordance(risks, targets):
    time, event = targets.T
    ordered = (time[:, None] < time) & (event[:, None] > 0)
    return (risks > risks.T)[ordered].double().mean()


class Survival(fedrt.Task):
    ridge: float = 0.0
    metrics = (concordance,)

    def loss(self, outputs, targets):
        return cox(outputs, targets) + self.ridge * outputs.square().mean()


def test_a_task_of_ones_own(train):
    model = net(1)
    result = train(model=model, task=Survival(ridge=0.5), **sites(X, SURVIVAL))
    expected = fedavg(model, X, SURVIVAL, lambda out, y: cox(out, y) + 0.5 * out.square().mean())
    torch.testing.assert_close(flat(result.model()), flat(expected))
    index = concordance(expected(X), SURVIVAL).item()
    assert result.summary["metrics"] == {"concordance": pytest.approx(index)}
    assert result.config["task"] == {"name": "<python>:Survival", "ridge": 0.5}


@pytest.mark.parametrize("case", ["tokens", "a loss of the batch"])
def test_scores_are_the_same_on_any_worker_count(train, case):
    _, build, inputs, targets, *_, settings = CASES[case]
    settings = settings | sites(inputs, targets) | {"model": build(), "engine.stack": 2}
    here, there = (train(workers=n, eval={"batch_size": 8}, **settings) for n in (0, 2))
    assert hashes(here) == hashes(there)
    assert here.clients == there.clients
    assert [r["test_loss"] for r in here.rounds] == [r["test_loss"] for r in there.rounds]
