import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedrt import InputError
from tests.methods.harness import CLASSES, Run, assert_differ, assert_same, mlp, normed
from tests.methods.test_fedper import NEWCOMER, reference

EAGER = {"rate": 0.25, "epsilon": 0, "min_accuracy": 0}


def convolutional():
    """The linear layer `8` takes two pixels of each of five channels."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 4)),
        *(nn.Conv1d(1, 6, 2, bias=False), nn.BatchNorm1d(6), nn.Tanh()),
        *(nn.Conv1d(6, 5, 2), nn.BatchNorm1d(5), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, CLASSES)),
    ).double()


def masked(module, mask):
    module = copy.deepcopy(module)
    module.load_state_dict({name: own * mask[name] for name, own in module.state_dict().items()})
    return module


class Reference:
    """Masks are dicts of bool tensors, by the names of a state dict."""

    def __init__(self, run, **options):
        self.run, self.masks, self.kept = run, {}, []
        self.options = run.job.config.algorithm.model_copy(update=options)
        self.hybrid, self.model = self.options.variant == "hybrid", run.start()
        tensors = self.model.state_dict()
        self.full = {name: torch.ones_like(own).bool() for name, own in tensors.items()}
        self.matrices = [name for name, own in tensors.items() if own.dim() == 2]
        for round, cohort in enumerate(run.cohorts, 1):
            down = self.count_kept(cohort)
            self.aggregate({client: self.visit(round, client) for client in cohort})
            self.kept.append((down, self.count_kept(cohort)))

    def mask(self, client):
        return self.masks.get(client, self.full)

    def count_kept(self, cohort):
        return sum(int(own.sum()) for client in cohort for own in self.mask(client).values())

    def aggregate(self, trained):
        for name, tensor in self.model.state_dict().items():
            total = count = torch.zeros_like(tensor).double()
            for client, module in trained.items():
                weight = self.run.size(client) if self.options.weights == "samples" else 1
                total = total + weight * module.state_dict()[name]
                keeps = self.mask(client)[name] | (self.options.aggregate == "dense_mean")
                count = count + weight * keeps
            mean = torch.where(count > 0, total / count, tensor)
            tensor.copy_(mean if tensor.is_floating_point() else mean.round())

    def train(self, mask, batches, sparsity=0):
        """The model before training and after each batch."""
        module = masked(self.model, mask)
        optimizer, history = self.run.optimizer(module.parameters()), [copy.deepcopy(module)]
        for inputs, labels in batches:
            optimizer.zero_grad()
            penalty = sparsity and sparsity * sum(module[i].weight.abs().sum() for i in (2, 5))
            (functional.cross_entropy(module(inputs), labels) + penalty).backward()
            for name, parameter in module.named_parameters():
                parameter.grad *= mask[name]
            optimizer.step()
            history.append(copy.deepcopy(module))
        return history

    def visit(self, round, client, phase="train"):
        mask, epochs = self.mask(client), self.run.local.epochs
        batches = self.run.batches(round, client, phase=phase)
        history = self.train(mask, batches, self.options.sparsity)
        first, last = history[len(batches) // epochs if epochs > 1 else 0], history[-1]
        channels = self.fewer_channels, ["2.weight", "5.weight"], self.options.channel_epsilon
        weights = self.fewer_weights, self.matrices, self.options.epsilon
        for propose, names, epsilon in [channels, weights] if self.hybrid else [weights]:
            early, late = propose(first.state_dict(), mask), propose(last.state_dict(), mask)
            moved = np.mean([(early[name] != late[name]).double().mean() for name in names])
            inputs, labels = self.run.examples(client, "validation")
            if not len(labels):
                inputs, labels = self.run.examples(client)
            hits = masked(last, late).eval()(inputs).argmax(1) == labels
            if moved > epsilon and 100 * hits.double().mean() > self.options.min_accuracy:
                mask = late
        self.masks[client] = mask
        return masked(last, mask)

    def fewer_weights(self, tensors, mask):
        size = sum(mask[name].numel() for name in self.matrices)
        size -= 8 * 2 * int((~mask["5.weight"]).sum()) if self.hybrid else 0
        pruned = 1 - sum(int(mask[name].sum()) for name in self.matrices) / size
        rate = max(min(self.options.rate, (self.options.target - pruned) / (1 - pruned)), 0)
        fewer = dict(mask)
        for name in self.matrices:
            cut = np.percentile(tensors[name][mask[name]].abs(), 100 * rate)
            fewer[name] = mask[name] & (tensors[name].abs() >= cut)
        return fewer

    def fewer_channels(self, tensors, mask):
        fewer = copy.deepcopy(mask)
        for norm, floor in zip((2, 5), self.options.channel_floors, strict=True):
            scales = tensors[f"{norm}.weight"].abs().tolist()
            live = sorted((s, c) for c, s in enumerate(scales) if mask[f"{norm}.weight"][c])
            count = math.floor(self.options.channel_rate * len(live)) + 1
            for _, channel in live[:count] if len(live) - count >= floor else []:
                for name, own in fewer.items():
                    if int(name.split(".")[0]) in (norm - 1, norm) and own.dim():
                        own[channel] = False
                inputs = [channel] if norm == 2 else [2 * channel, 2 * channel + 1]
                fewer["4.weight" if norm == 2 else "8.weight"][:, inputs] = False
        return fewer


@pytest.mark.parametrize(
    ("model", "options", "settings"),
    [
        (normed, {}, {"partition.validation": 0.3}),
        (mlp, {"min_accuracy": 60, "epsilon": 0.07}, {"partition.validation": 0}),
        (mlp, {"aggregate": "dense_mean", "weights": "samples"}, {"local": {"epochs": 1}}),
        (
            convolutional,
            {"variant": "hybrid", "channel_rate": 0.2, "channel_floors": (2, 3), "sparsity": 0.01},
            {"partition.validation": 0.3},
        ),
    ],
)
def test_matches_the_reference_for_members_and_newcomers(model, options, settings):
    settings = {"local": {"epochs": 3, "lr": 0.3}} | settings | NEWCOMER
    run = Run("subfedavg", EAGER | options, model=model, cohort=2, rounds=4, **settings)
    expected = Reference(run, target=0.5 if model is convolutional else 0.3)
    assert_same(run.model, expected.model)
    for client in range(3):
        assert_same(run.personal(client), masked(expected.model, expected.mask(client)))
    pruned = {name for mask in expected.masks.values() for name in mask if not mask[name].all()}
    assert pruned >= {*expected.matrices, *["2.weight", "5.weight"] * expected.hybrid}
    assert_same(run.personal(3), expected.visit(4, 3, "evaluate"))

    mask_bytes = 2 * math.ceil(run.initial.size / 8)
    measured = [(own["bytes"]["payload_down"], own["bytes"]["payload_up"]) for own in run.rounds]
    assert measured == [(8 * down, 8 * up + mask_bytes) for down, up in expected.kept]


def test_is_fedavg_when_nothing_is_to_be_pruned():
    run = Run("subfedavg", EAGER | {"target": 0}, local={"steps": 4})

    def train(module, round, client):
        return run.sgd(module, run.batches(round, client)[:4])

    assert_same(run.model, reference(run, lambda shared, own: shared, train, by_size=False)[0])


def test_pruned_weights_stay_zero_and_a_weight_kept_by_one_client_is_that_clients():
    local = {"epochs": 1, "lr": 0.3, "weight_decay": 0.1}
    run = Run("subfedavg", EAGER, cohort=2, rounds=4, local=local, eval="last_local")
    first, second = (run.states[client]["mask"] for client in run.cohorts[-1])
    trained = run.personal(run.cohorts[-1][0]).state_dict()
    trained = torch.cat([trained[entry.name].flatten() for entry, _ in first.items()])
    alone = first.flat & ~second.flat
    assert alone.any()
    assert torch.equal(run.model.flat[alone], trained[alone])
    assert torch.equal(trained == 0, ~first.flat)


def test_a_mask_that_moved_too_little_is_not_adopted():
    def pruned(**options):
        local = {"epochs": 1, "lr": 0.3}
        run = Run("subfedavg", EAGER | options, model=convolutional, rounds=1, local=local)
        masks = [state["mask"] for state in run.states.values()]
        return {entry.name for mask in masks for entry, own in mask.items() if not own.all()}

    assert pruned(epsilon=0.9) == set()
    assert "2.weight" in pruned(variant="hybrid", epsilon=0.9)
    assert pruned(variant="hybrid", channel_epsilon=0.9) == {"8.weight", "10.weight"}


def test_fine_tuning_keeps_the_mask():
    run = Run("subfedavg", EAGER, local={"epochs": 1, "lr": 0.3}, **{"finetune.epochs": 1})
    expected = Reference(run, target=0.3)
    assert_differ(masked(expected.model, expected.mask(0)), expected.model)
    tuned = expected.train(expected.mask(0), run.batches(2, 0, 1, phase="finetune"))[-1]
    assert_same(run.personal(0), tuned)


@pytest.mark.parametrize("options", [{"variant": "hybrid"}, {"sparsity": 1e-4}])
def test_refuses_to_prune_channels_without_batch_norm_after_a_convolution(options):
    with pytest.raises(InputError, match="BatchNorm after a convolution"):
        Run("subfedavg", options, model=normed)
