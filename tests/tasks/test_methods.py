"""Methods on tasks other than classes, and under a user's loss."""

import math

import pytest
import torch
from torch import nn

import fedrt
from fedrt.launcher import methods
from fedrt.tasks import Binary, Multilabel, Positions, Values
from tests.tasks.plain import OWNERS, drawn, flat, net, sites, whole
from tests.tasks.test_training import CASES

X = drawn(4)
NEEDED = {
    "fedasync": {"devices": "phones"},
    "fedbuff": {"devices": "phones"},
    "feddf": {"partition.unlabelled": 3},
}
TRIED = ["one logit", "multilabel", "values", "tokens", "terms that mix examples"]


@pytest.mark.parametrize("method", methods.BUILT_IN)
def test_every_method_runs_on_every_task(train, method):
    for case in TRIED:
        task, build, inputs, targets, loss, _, own = CASES[case]
        model = build()
        if method in ("fedbn", "subfedavg"):
            model.insert(0, nn.BatchNorm1d(inputs.shape[1]))
        settings = sites(inputs, targets) | own | {"rounds": 1, "partition.validation": 0.3}
        settings |= {"engine": "sequential", "local": {"epochs": 1}} | NEEDED.get(method, {})
        result = train(algorithm=method, model=model, **settings)
        outputs = result.personal_model(0)(inputs[OWNERS == 0])
        expected = loss(outputs, targets[OWNERS == 0]).mean().item()
        assert result.summary["task"] == task
        assert result.clients[0]["loss"] == pytest.approx(expected, 1e-4), case


def test_a_mean_loss_tells_fedem_of_each_example(train):
    settings = sites(X, whole(3)) | {"algorithm": "fedem", "model": lambda: net(3)}
    built_in, mean = (train(loss=own, **settings) for own in ("auto", nn.CrossEntropyLoss()))
    ours, theirs = built_in.personal_model(1), mean.personal_model(1)
    torch.testing.assert_close(flat(theirs), flat(ours))
    torch.testing.assert_close(theirs.shares, ours.shares)


def test_a_mixture_mixes_probabilities():
    members, shares = [drawn(5, 3, seed=n) for n in (0, 1)], torch.tensor([0.25, 0.75])

    def mixed(squash):
        return 0.25 * squash(members[0]) + 0.75 * squash(members[1])

    close = torch.testing.assert_close
    close(Multilabel().mix(members, shares).sigmoid(), mixed(torch.sigmoid))
    close(Positions(axis="last").mix(members, shares).exp(), mixed(lambda own: own.softmax(2)))
    close(Positions(axis="first").mix(members, shares).exp(), mixed(lambda own: own.softmax(1)))
    squashed = [own.sigmoid() for own in members]
    close(Multilabel(probabilities=True).mix(squashed, shares), mixed(torch.sigmoid))
    close(Values().mix(members, shares), mixed(lambda own: own))


def test_one_logit_learns_from_a_teacher():
    student, teacher = torch.tensor([[0.0]]), torch.tensor([[2 * math.log(3)]])
    # At a temperature of 2, the teacher says 3/4 and the student 1/2.
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert Binary().divergence(student, teacher, 2).tolist() == [pytest.approx(expected)]


class Softening(fedrt.FedAvg):
    @property
    def needs(self):
        return {"classes"}


def test_a_method_that_needs_an_output_for_each_class_is_refused_one_logit(train):
    with pytest.raises(fedrt.InputError, match="an output for each class"):
        train(algorithm=Softening, model=net(1), **sites(X, whole(2)))


def test_flipped_labels_of_one_logit_are_the_other_answer(train):
    model, labels = net(1), whole(2)
    attack = {"name": "label_flip", "fraction": 1.0}
    flipped = train(model=model, attack=attack, **sites(X, labels))
    torch.testing.assert_close(
        flat(flipped.model()), flat(train(model=model, **sites(X, 1 - labels)).model())
    )


def test_the_head_of_a_convolutional_model_is_its_last_layer(train):
    _, build, inputs, targets, *_ = CASES["pixels"]
    result = train(algorithm="fedper", model=build(), **sites(inputs, targets))
    first, second = (result.personal_model(client) for client in (0, 1))
    assert torch.equal(flat(first[0]), flat(second[0]))
    assert not torch.equal(flat(first[2]), flat(second[2]))


@pytest.mark.parametrize(
    ("targets", "model", "remedy"),
    [
        (whole(3) + (OWNERS == 0) / 2, "linear", "Set task=values"),
        (
            whole(2, 5) + (OWNERS == 0)[:, None],
            lambda num_classes: net(5 * num_classes, nn.Unflatten(1, (num_classes, 5))),
            "the class 2, which one client alone has",
        ),
    ],
)
def test_one_client_cannot_decide_a_private_runs_task_or_size(train, targets, model, remedy):
    privacy = {"name": "gaussian", "noise_multiplier": 1.0}
    with pytest.raises(fedrt.InputError, match=remedy):
        train(model=model, privacy=privacy, **sites(X, targets))
