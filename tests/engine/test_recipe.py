"""Every `local.*` field on every engine, against a loop of plain PyTorch."""

import contextlib
import dataclasses
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from fedrt import InputError, Pull, Rule, Shift, Weights
from fedrt.base.streams import stream
from fedrt.data import Examples
from fedrt.engine.stack import Stack
from fedrt.plugin.local import Local
from tests import pretend
from tests.engine.zoo import STACKABLE, assert_same, dense, images, make_engine, trainings

# In batches of 4: an odd count with a short last one, too few for one, and two even counts.
SIZES = (18, 3, 8, 14)
ROUND, ROUNDS = 3, 6
USUAL = {"epochs": 2, "batch_size": 4, "lr": 0.05}
# The field comes last, after those that it needs.
CASES = {
    "epochs": {"epochs": 3},
    "steps": {"steps": 3},
    "batch_size": {"batch_size": 5},
    "drop_last": {"drop_last": True},
    "accumulate": {"momentum": 0.5, "accumulate": 2},
    "lr": {"lr": 0.02},
    "momentum": {"momentum": 0.9},
    "nesterov": {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
    "betas": {"optimizer": "adam", "lr": 0.01, "betas": (0.5, 0.7)},
    "weight_decay": {"weight_decay": 0.1},
    "clip": {"clip": 0.5},
    "label_smoothing": {"label_smoothing": 0.2},
    "optimizer": {"weight_decay": 0.1, "lr": 0.01, "optimizer": "adamw"},
    "schedule": {"schedule": "cosine"},
    "decay": {"schedule": "exponential", "decay": 0.5},
    "decay_every": {"schedule": "step", "decay_every": 1},
    "warmup": {"schedule": "cosine", "warmup": 5},
}
TOGETHER = {"accumulate": 3, "steps": 3, "epochs": 4, "drop_last": True, "clip": 0.5, "warmup": 4}
TOGETHER |= {"momentum": 0.9, "nesterov": True, "label_smoothing": 0.1}
MODELS = {**STACKABLE, "smooth": lambda: dense(nn.Tanh())}
ENGINES = {
    "sequential": ("batch norm 1d", "sequential", {}),
    "operators": ("batch norm 1d", "stacked", {}),
    "kernels": ("smooth", "stacked", {"double": False, "kernel": "c"}),
    "one call of C": ("mlp", "stacked", {"double": False, "kernel": "c"}),
    "replay": ("smooth", "stacked", {"device": "cuda", "stack": len(SIZES)}),
}
# C reads float32.
EXAMPLES = Examples(images().train.inputs.astype("float32"), images().train.labels)
DATA = dataclasses.replace(images(), train=EXAMPLES)


@functools.cache
def engine_for(model, name="stacked", **options):
    return make_engine(MODELS[model], name, DATA, **options)


def plain_optimizer(module, local):
    """With the learning rate of ROUND."""
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    own = {name: local[name] for name in ("momentum", "nesterov", "betas") if name in local}
    optimizer = kind[local.get("optimizer", "sgd")](
        module.parameters(), local["lr"], weight_decay=local.get("weight_decay", 0), **own
    )
    schedule = {
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1),
        "step": lambda: lr_scheduler.StepLR(optimizer, local.get("decay_every", ROUNDS // 3)),
        "exponential": lambda: lr_scheduler.ExponentialLR(optimizer, local.get("decay", 0.99)),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, ROUNDS),
    }[local.get("schedule", "constant")]()
    for _ in range(ROUND - 1):
        optimizer.step()
        schedule.step()
    optimizer.param_groups[0]["lr"] *= min(ROUND / local.get("warmup", 1), 1)
    return optimizer


def plain_steps(training, local):
    """Each step's batches of rows."""
    steps, together = [], local.get("accumulate", 1)
    for epoch in range(local["epochs"]):
        rows = training.rows[stream(*training.key, epoch).permutation(len(training.rows))]
        size = min(local["batch_size"], len(rows))
        batches = list(torch.utils.data.BatchSampler(rows, size, local.get("drop_last", False)))
        steps += [batches[at : at + together] for at in range(0, len(batches), together)]
    return steps[: local.get("steps")]


def plain_loop(model, training, local):
    """The trained weights, and each step's loss."""
    module = MODELS[model]().double()
    module.load_state_dict(training.model.state_dict())
    optimizer, losses = plain_optimizer(module, local), []
    smoothing = local.get("label_smoothing", 0.0)
    for batches in plain_steps(training, local):
        optimizer.zero_grad()
        losses.append(0)
        for rows in batches:
            logits = module(torch.tensor(EXAMPLES.inputs[rows]).double())
            labels = torch.tensor(EXAMPLES.labels[rows])
            loss = functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            loss = loss * len(rows) / sum(map(len, batches))
            loss.backward()
            losses[-1] += loss.item()
        if "clip" in local:
            nn.utils.clip_grad_norm_(module.parameters(), local["clip"])
        optimizer.step()
    return Weights.of(module), losses


def on_cpu(weights):
    return weights.like(weights.flat.cpu().double())


def in_round(engine, local):
    local = Local(**local).in_round(ROUND, ROUNDS)
    return [dataclasses.replace(own, local=local) for own in trainings(engine, SIZES)]


@pytest.mark.parametrize("field", Local.model_fields)
def test_every_field_has_a_case_in_which_it_matters(field):
    training = trainings(engine_for("smooth"), SIZES)[0]
    without = {name: value for name, value in CASES[field].items() if name != field}
    first, second = (
        plain_loop("smooth", training, USUAL | own)[0] for own in (CASES[field], without)
    )
    assert (first - second).flat.abs().max() > 1e-3


@pytest.mark.parametrize("case", [*CASES, "together"])
@pytest.mark.parametrize("way", ENGINES)
def test_matches_a_plain_loop(way, case, request):
    (model, name, options), local = ENGINES[way], USUAL | CASES.get(case, TOGETHER)
    if "kernel" in options:
        request.getfixturevalue("compiler")
    on_gpu = way == "replay"
    with pretend.gpus(1) if on_gpu else contextlib.nullcontext() as machine:
        engine = (engine_for.__wrapped__ if on_gpu else engine_for)(model, name, **options)
        works = in_round(engine, local)
        # A stack is captured once it has been used.
        for _ in range(1 + on_gpu):
            results = engine.train(works)
        assert not on_gpu or bool(machine.replays) == ("accumulate" not in local)
        results = [(on_cpu(own.start), on_cpu(own.weights), own) for own in results]
    for work, (start, end, trained) in zip(works, results, strict=True):
        expected, losses = plain_loop(model, dataclasses.replace(work, model=start), local)
        assert_same(end, expected, 1e-4 if "kernel" in options else 1e-8)
        assert trained.steps == len(losses)
        assert trained.loss == pytest.approx(sum(losses) / len(losses), rel=1e-4)


@pytest.mark.usefixtures("compiler")
def test_one_call_of_c_takes_only_the_fields_that_it_knows(monkeypatch):
    class Later(Local):
        novelty: bool = False

    engine, steps, step = engine_for("mlp", "stacked", double=False, kernel="c"), [], Stack.step
    monkeypatch.setattr(Stack, "step", lambda *given: steps.append(step(*given)))

    def takes_the_loop(local):
        steps.clear()
        engine.train([dataclasses.replace(trainings(engine, [5])[0], local=local)])
        return bool(steps)

    looped = {field for field, case in CASES.items() if takes_the_loop(Local(**case))}
    assert looped == {"accumulate", "nesterov", "betas", "clip", "label_smoothing", "optimizer"}
    assert takes_the_loop(Later(novelty=True))
    assert not takes_the_loop(Later())


class Weighted(Rule):
    def loss(self, batch, output):
        return output.loss * (1 + batch.labels)


class Decayed(Rule):
    def gradient(self, batch, model):
        return super().gradient(batch, model) + 0.3 * model


RULES = {
    "loss": lambda model: Weighted(),
    "gradient": lambda model: Decayed(),
    "pull": lambda model: Pull(model * 0.5, 0.3),
    "pull outside": lambda model: Pull(model * 0.5, 0.3, outside=True),
    "shift": lambda model: Shift(model * 0.1),
    "shift outside": lambda model: Shift(model * 0.1, outside=True),
}


@pytest.mark.parametrize("rule", RULES)
def test_accumulating_equals_a_larger_batch_under_a_rule(rule):
    engine, local = engine_for("smooth"), {"momentum": 0.9, "clip": 0.5}
    small = trainings(engine, SIZES, RULES[rule], batch_size=2, accumulate=3, **local)
    large = trainings(engine, SIZES, RULES[rule], batch_size=6, **local)
    for got, expected in zip(engine.train(small), engine.train(large), strict=True):
        assert_same(got.weights, expected.weights)
        assert (got.loss, got.step_weight) == pytest.approx((expected.loss, expected.step_weight))


def test_accumulating_runs_the_same_batches_masks_and_passes():
    engine = engine_for("dropout")
    seen = {}

    class Watch(Rule):
        name: int

        def loss(self, batch, output):
            seen.setdefault(self.name, []).append(output.logits.detach())
            return output.loss

    (single,), (several,) = (
        trainings(engine, [18], lambda _, k=k: Watch(k), lr=0, accumulate=k) for k in (1, 3)
    )
    assert [own.steps for own in engine.train([single, several])] == [10, 4]
    assert torch.equal(torch.cat(seen[1]), torch.cat(seen[3]))
    assert several.effort.batches == single.effort.batches
    for got, expected in zip(engine.batches(several), engine.batches(single), strict=True):
        assert torch.equal(got[0], expected[0])


def test_a_batch_is_freed_before_the_next_one_runs():
    engine, alive = engine_for("smooth"), weakref.WeakSet()

    class Watch(Rule):
        def loss(self, batch, output):
            assert not alive
            alive.update([batch, output])
            return output.loss

    engine.train(trainings(engine, SIZES, lambda _: Watch(), accumulate=3))


def test_a_rule_of_two_batches_accumulates_pairs():
    """Eleven batches make five pairs, and so steps of two, two and one."""
    engine, pairs = engine_for("smooth"), []

    class Pair(Rule):
        batches = property(lambda self: 2)

        def gradient(self, batch, model):
            pairs.append(torch.cat([batch.extras, batch.following[0].extras]).tolist())
            return super().gradient(batch, model)

    (work,) = trainings(engine, [11], lambda _: Pair(), epochs=1, batch_size=1, accumulate=2)
    (trained,) = engine.train([dataclasses.replace(work, extras=torch.arange(11))])
    assert trained.steps == 3
    assert pairs == stream(*work.key, 0).permutation(11)[:10].reshape(5, 2).tolist()


@pytest.mark.parametrize("read", [lambda batch, model: batch.forward(model), lambda b, _: b.labels])
def test_a_step_that_reads_one_batch_refuses_to_accumulate(read):
    class Own(Rule):
        def step(self, batch, model):
            read(batch, model)

    engine = engine_for("smooth")
    with pytest.raises(InputError, match=r"Own\.step .* local\.accumulate=1, or"):
        engine.train(trainings(engine, [3], lambda _: Own(), accumulate=2))


@pytest.mark.parametrize(
    "local",
    [
        {"momentum": 0.9},
        {"momentum": 0.9, "nesterov": True, "accumulate": 2, "drop_last": True},
        {"optimizer": "adam", "momentum": 0.9, "betas": (0.5, 0.7)},
    ],
)
def test_the_step_weight_is_how_far_a_unit_gradient_moves_also_after_a_resume(local):
    class Unit(Rule):
        def gradient(self, batch, model):
            return model.zeros() + 1

    engine = engine_for("smooth")
    for work in trainings(engine, SIZES, lambda _: Unit(), **local):
        for _ in range(3):
            (trained,) = engine.train([work])
            assert trained.update.flat[0].item() == pytest.approx(-trained.step_weight)
            work = dataclasses.replace(work, resume=trained.progress)
