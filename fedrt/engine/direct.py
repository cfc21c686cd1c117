"""The short cut: a whole training or test pass as one call of C, with no Python between steps.

It serves a model that is one chain of kernels, under SGD on cross-entropy, with a rule that adds
at most a constant and a multiple of the weights to the gradient. Everything else takes the loop in
stack.py. A client trains alone here, so that its weights stay in the cache from step to step.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fedrt.engine.effort import Pass
from fedrt.engine.feed import Table
from fedrt.engine.fusion import LARGEST_DENSE_BATCH
from fedrt.engine.kernels import Chain, stack_of
from fedrt.engine.training import MODEL, Training
from fedrt.plugin.device import Trained
from fedrt.plugin.rules import Pull, Rule, Shift
from fedrt.plugin.weights import Weights

if TYPE_CHECKING:
    from fedrt.engine.engine import Engine

T = TypeVar("T")
R = TypeVar("R")
HOOKS = ("batches", "loss", "gradient", "step")
# Any other `local.*` field must have its default.
# fmt: off
SUPPORTS = frozenset({
    "epochs", "steps", "batch_size", "drop_last", "lr", "momentum", "weight_decay",
    "schedule", "decay", "decay_every", "warmup",
})
# fmt: on
# Fewer examples than this do not repay starting a thread.
SMALLEST_SHARE = 500


def train(engine: "Engine", trainings: Sequence[Training]) -> dict[Training, Trained[Rule]]:
    """The results of those that can take the short cut."""
    chains = {training: chain for training in trainings if (chain := _chain_for(engine, training))}
    results = _spread(lambda training: _train(engine, chains[training], training), list(chains))
    return dict(zip(chains, results, strict=True))


def predict(engine: "Engine", model: Weights, table: Table, rows: Tensor) -> Tensor | None:
    """The logits of a stack of one, or None if it cannot take the short cut."""
    chain, source = engine.architecture(model.architecture).chain(training=False), table.source
    if not (chain and source and chain.reads(source)):
        return None
    shares = rows.split(max(-(-len(rows) // torch.get_num_threads()), SMALLEST_SHARE))
    return torch.cat(_spread(functools.partial(chain.predict, model.flat, source), shares))


def _chain_for(engine: "Engine", training: Training) -> Chain | None:
    architecture, local = engine.architecture(training.model.architecture), training.local
    chain, source = architecture.chain(training=True), engine.training_data.table.source
    suits = (
        chain
        and source
        and chain.reads(source)
        and engine.loss.compiled
        and not (engine.dataset.crop_padding or engine.dataset.flip)
        and training.model.layout is architecture.layout
        and training.steps
        and local.sets_only(SUPPORTS)
        and (chain.takes_images or min(local.batch_size, len(training.rows)) <= LARGEST_DENSE_BATCH)
        and is_affine(training.rule)
        and (frozen := _frozen(chain, training)) is not None
        and not (frozen and getattr(training.rule, "outside", False))
    )
    return chain if suits else None


def is_affine(rule: Rule) -> bool:
    """If so, its step is one forward and one backward pass."""
    kind = next(kind for kind in (Pull, Shift, Rule) if isinstance(rule, kind))
    return all(getattr(type(rule), hook) is getattr(kind, hook) for hook in HOOKS)


def _frozen(chain: Chain, training: Training) -> int | None:
    """A bit for each layer that stays as it is; None if some layer would learn only in part."""
    layout = training.model.layout
    starts = {layout.spans[name].start for name in training.trainable(layout).spans}
    learns = [{span.start in starts for span in layer.spans} for layer in chain.layers]
    if {True, False} in learns:
        return None
    return sum(1 << index for index, own in enumerate(learns) if own == {False})


def _train(engine: "Engine", chain: Chain, training: Training) -> Trained[Rule]:
    local, rule = training.local, training.rule
    model = training.model.like(training.model.flat.detach()[None].clone())
    trainable = training.trainable(model.layout)

    def laid_out(part: Weights) -> Tensor:
        """As long as the model, with zeros wherever `part` has nothing to say."""
        if part.layout is model.layout is trainable:
            return part.flat.to(model.flat, copy=True)[None]
        return model.zeros().copy_(part.where(lambda e: e.name in trainable.spans)).flat

    velocity = torch.zeros_like(model.flat) if local.momentum else None
    memory = training.progress["memory"].get(MODEL, {})
    if local.momentum and "velocity" in memory:
        velocity = laid_out(Weights(trainable, memory["velocity"]))

    strength, offset, outside = 0.0, None, False
    if isinstance(rule, Pull):
        strength, outside = rule.strength, rule.outside
        offset = laid_out(rule.anchor).mul_(-strength)
    elif isinstance(rule, Shift):
        offset, outside = laid_out(rule.offset), rule.outside
    step = functools.partial(stack_of, model.flat, lr=local.lr)
    client = step(
        velocity=velocity,
        offset=None if outside else offset,
        momentum=local.momentum,
        weight_decay=local.weight_decay + (0 if outside else strength),
    )
    after = step(offset=offset, weight_decay=strength) if outside else None

    table, places = engine.training_data.open(training.rows)
    table = training.relabel(table, engine.dataset.outputs)
    draws = training.draw(engine.dataset)
    rows, sizes = places.numpy()[draws.examples[:, 0]], draws.sizes[:, 0]
    assert table.source
    losses = chain.train(client, after, table.source, rows, sizes, _frozen(chain, training) or 0)
    for differentiates in (None, trainable):
        training.effort.add(Pass(model.architecture, True, differentiates), sizes.tolist())

    if velocity is not None:
        kept = model.like(velocity[0]).where(lambda entry: entry.name in trainable.spans)
        memory = {"velocity": kept.flat}
    weights = model.like(model.flat[0])
    return training.finished(weights, rule, losses.sum().item(), {MODEL: memory})


def _spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """C runs without the interpreter's lock, and no result depends on the thread that made it."""
    threads = min(torch.get_num_threads(), len(items))
    if threads < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
