"""A client's half of evaluation: obtain its model, score it, tune it, score it again."""

from typing import Any

import torch
from torch.nn import functional

from fedrt.plugin.device import Predictions
from fedrt.plugin.messages import Mixture
from fedrt.plugin.weights import Weights
from fedrt.runtime.config import Config
from fedrt.runtime.device import Scored, SimulatedDevice

Personal = Weights | Mixture


async def assess(
    config: Config,
    device: SimulatedDevice,
    download: dict[str, Any],
    newcomer: bool,
    untuned_too: bool,
) -> tuple[Personal, dict[str, Any]]:
    """The client's final model, and its report: columns of clients.csv, and costs before tuning."""
    algorithm, scores, untuned = config.algorithm, {}, None
    if newcomer:
        model = await algorithm.newcomer(device, **download)
        for call in range(config.eval.newcomer_epochs):
            model = await _tune(config, device, model, 1, f"newcomer {call}")
    else:
        if config.eval.name == "last_local":
            model = device.local_model or device.initial
        else:
            model = await algorithm.personal(device, **download)
        untuned = device.costs()
        if config.finetune.epochs:
            scores = before_finetune(_scores(device, model)) if untuned_too else {}
            model = await _tune(config, device, model, config.finetune.epochs, "finetune")
    return model, {"scores": scores | _scores(device, model), "untuned": untuned}


def before_finetune(scores: dict[str, float | None]) -> dict[str, float | None]:
    return {f"{name}_before_finetune": value for name, value in scores.items()}


def _scores(device: SimulatedDevice, model: Personal) -> dict[str, float | None]:
    test, validation = score(device, model, "test"), score(device, model, "validation")
    return {
        "accuracy": test.accuracy,
        "loss": test.loss if len(test.labels) else None,
        "validation_accuracy": validation.accuracy,
        "validation_loss": validation.loss if len(validation.labels) else None,
    }


def score(device: SimulatedDevice, model: Personal, split: Scored) -> Predictions:
    if isinstance(model, Weights):
        return device.score(model, split)
    members = [device.score(member, split) for member in model.members]
    shares = members[0].logits.new_tensor(model.shares)
    labels, logits = members[0].labels, torch.stack([member.logits for member in members], dim=-1)
    if labels.is_floating_point():
        outputs = (logits @ shares).view_as(labels)
        return Predictions(outputs, (outputs - labels).square().mean(1), labels)
    mixed = (logits.log_softmax(1) + shares.log()).logsumexp(-1)
    return Predictions(mixed, functional.nll_loss(mixed, labels, reduction="none"), labels)


async def _tune(
    config: Config, device: SimulatedDevice, model: Personal, epochs: int, role: str
) -> Personal:
    lr = device.local.lr if config.finetune.lr is None else config.finetune.lr
    device.local, device.role = device.local.replace(epochs=epochs, lr=lr), role
    if isinstance(model, Weights):
        return await config.algorithm.finetune(device, model)
    return Mixture(
        [await config.algorithm.finetune(device, m) for m in model.members], model.shares
    )
