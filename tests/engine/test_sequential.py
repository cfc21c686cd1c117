import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedrt import Weights
from fedrt.data import Dataset, Examples
from fedrt.engine.context import Context
from fedrt.engine.dropout import dropout
from fedrt.engine.training import Training
from fedrt.plugin.local import Local
from tests.engine.zoo import STACKABLE, assert_same, make_engine, trainings

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


@pytest.mark.parametrize("model", ["mlp", "batch norm 2d", "tied embedding"])
@pytest.mark.parametrize(
    ("optimizer", "options", "clip"),
    [
        ("sgd", {}, None),
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1}, 0.5),
        ("adam", {"weight_decay": 0.1}, None),
        ("adamw", {"weight_decay": 0.1}, 0.5),
    ],
)
def test_matches_a_plain_pytorch_loop(model, optimizer, options, clip):
    engine = make_engine(STACKABLE[model], "sequential")
    # The second client shows that nothing of the first is left in the engine.
    requests = trainings(engine, [7, 10], optimizer=optimizer, clip=clip, **options)
    for request, trained in zip(requests, engine.train(requests), strict=True):
        module = STACKABLE[model]().double()
        module.load_state_dict(request.model.state_dict(), strict=False)
        reference = OPTIMIZERS[optimizer](module.parameters(), lr=0.05, **options)
        losses = []
        for inputs, labels in engine.batches(request):
            reference.zero_grad()
            losses.append(functional.cross_entropy(module(inputs), labels))
            losses[-1].backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            reference.step()
        assert_same(trained.weights, Weights.of(module))
        assert trained.loss == pytest.approx(torch.stack(losses).mean().item())


def test_each_epoch_shows_each_example_once_and_keeps_the_short_batch():
    examples = Examples(np.arange(10.0)[:, None], np.zeros(10, np.int64))
    engine = make_engine(lambda: nn.Linear(1, 2), "sequential", Dataset(examples, examples, 2))
    batches = [inputs[:, 0].tolist() for inputs, _ in engine.batches(trainings(engine, [10])[0])]
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = ([x for batch in batches[at : at + 3] for x in batch] for at in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam"}])
def test_resuming_equals_training_without_a_stop(options):
    engine = make_engine(STACKABLE["dropout"], "stacked")
    whole = engine.train(trainings(engine, [9, 5], epochs=3, **options))
    first = trainings(engine, [9, 5], epochs=1, **options)
    rest = [
        Training(
            done.weights, t.rule, t.local.replace(epochs=2), t.rows, t.key, resume=done.progress
        )
        for t, done in zip(first, engine.train(first), strict=True)
    ]
    for resumed, unbroken in zip(engine.train(rest), whole, strict=True):
        assert_same(resumed.weights, unbroken.weights, tolerance=1e-12)


def test_a_frozen_part_keeps_its_bits_under_decay_momentum_and_batch_norm():
    engine = make_engine(STACKABLE["batch norm 2d"], "stacked")
    (t,) = trainings(engine, [9], weight_decay=0.1, momentum=0.9)
    head = t.model.where(lambda entry: entry.layer == "out")
    (trained,) = engine.train([Training(t.model, t.rule, t.local, t.rows, t.key, only=head)])
    assert trained.update.without(head).flat.count_nonzero() == 0
    assert trained.update.only(head).flat.count_nonzero() == head.size


def test_dropout_keeps_its_share_and_masks_are_independent():
    keys = torch.tensor([1, 2], dtype=torch.int32)
    context = Context(2, 100, True, keys=keys)
    masks = torch.cat([dropout(context, torch.ones(200, 500), 0.25).view(2, -1) for _ in range(2)])
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks > 0).float().mean(1).tolist() == pytest.approx([0.75] * 4, abs=0.01)
    assert (masks.corrcoef() - torch.eye(4)).abs().max() < 0.02


def test_augmented_images_are_shifted_or_mirrored_crops_with_black_borders():
    image = np.arange(1, 10, dtype=np.uint8).reshape(1, 1, 3, 3)
    examples = Examples(image, np.zeros(1, np.int64))
    dataset = Dataset(examples, examples, 2, scale=(2.0,), shift=(-1.0,), crop_padding=1, flip=True)
    engine = make_engine(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(9, 2)), "sequential", dataset
    )
    seen = {x.numpy().tobytes() for x, _ in engine.batches(trainings(engine, [1], epochs=200)[0])}
    padded = np.pad(image[0, 0], 1) * 2.0 - 1
    crops = [padded[top : top + 3, left : left + 3] for top in range(3) for left in range(3)]
    assert seen == {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "step", "decay_every": 2}, [1, 1, 0.1, 0.1]),
        ({"schedule": "exponential", "decay": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(options, rates):
    local = Local(lr=1, **options)
    assert [local.in_round(r, 4).lr for r in (1, 2, 3, 4)] == pytest.approx(rates, abs=1e-6)
