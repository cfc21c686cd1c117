"""SubFedAvg (Vahidian, Morafah and Lin, 2021, "Personalized Federated Learning by Structured and
Unstructured Pruning under Data Heterogeneity").

    y_i = SGD(M_i ⊙ w) with gradients M_i ⊙ g;  w ← Σ M_i y_i / Σ M_i wherever a client keeps it

Only kept values travel. A client proposes a smaller mask M_i after its first epoch (before it, if
there is only one) and after its last. It adopts the second if the two differ by more than ε and
the pruned model is accurate enough on validation data, or on training data if it has none.

`unstructured` drops each weight tensor's smallest survivors. `hybrid` does so in linear layers,
and drops convolutions' channels by their BatchNorm scale. It reads the layers as a chain: the
layer after a skip connection loses that channel of the skip too.
"""

import math
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from fedrt import Batch, Device, Each, FedAvg, Federation, InputError, Rule, Upload, Weights


class Masked(Rule):
    mask: Weights
    sparsity: float = 0.0

    def gradient(self, batch: Batch, model: Weights) -> Weights:
        gradient = super().gradient(batch, model)
        if self.sparsity:
            scales = channel_scales(model)
            gradient.add_(scales.like(scales.flat.sign()), self.sparsity)
        gradient.flat.mul_(self.mask.flat)
        return gradient


class SubFedAvg(FedAvg):
    """Each client prunes its own subnetwork, and weights are averaged over those who keep them."""

    defaults: ClassVar[dict[str, Any]] = {"partition.validation": 0.1}
    uploads_updates: ClassVar[bool] = False

    weights: Literal["samples", "uniform"] = "uniform"
    variant: Literal["unstructured", "hybrid"] = "unstructured"
    """`hybrid` prunes convolutions by channel, and needs BatchNorm after them."""
    rate: float = Field(0.1, ge=0, lt=1)
    """The share of a tensor's surviving weights that one pruning drops."""
    target: float | None = Field(None, ge=0, lt=1)
    """The pruned share of weights at which to stop: by default 0.3, or 0.5 for `hybrid`."""
    epsilon: NonNegativeFloat | None = None
    """ε for weights: by default 1e-4, or 5e-4 for `hybrid`."""
    min_accuracy: float = Field(50, ge=0, le=100)
    """The accuracy in percent that a pruned model must exceed. Regression has no such test."""
    channel_rate: float = Field(0.45, ge=0, lt=1)
    """One pruning drops this share of a layer's live channels, and one more."""
    channel_epsilon: NonNegativeFloat = 0.01
    """ε for channels."""
    channel_floors: tuple[PositiveInt, ...] = Field((3, 8), min_length=1)
    """The fewest channels of each layer in turn. The last number holds for all further layers."""
    sparsity: NonNegativeFloat = 0.0
    """The strength of an L1 penalty on the channels' scales, such as 1e-4."""
    aggregate: Literal["kept", "dense_mean"] = "kept"
    """`dense_mean` counts a pruned weight as a zero, as FedZoo-Bench does."""

    def check(self, model: Weights) -> None:
        if (self.variant == "hybrid" or self.sparsity) and not channel_scales(model).size:
            raise InputError(
                "algorithm.variant=hybrid and algorithm.sparsity need BatchNorm after a "
                "convolution, and the model has none. Leave them out, or use another model."
            )

    def server(self, fed: Federation) -> None:
        masks, dense = fed.state.setdefault("masks", {}), fed.model.flat
        kept = Each(lambda client: dense.masked_select(masks[client]) if client in masks else dense)
        reply = fed.ask(self.visit, fed.sample(), kept=kept)
        total, count = torch.zeros_like(dense), torch.zeros_like(dense)
        for client in reply.clients:
            mask = masks[client] = reply["mask"][client]
            weight = fed.size(client) if self.weights == "samples" else 1
            total.add_(spread(reply["kept"][client], mask), alpha=weight)
            count.add_(mask if self.aggregate == "kept" else 1, alpha=weight)
        fed.model = fed.model.like(torch.where(count > 0, total / count, dense))

    async def visit(self, device: Device, kept: Tensor) -> Upload:
        mask = mask_of(device, device.initial)
        trained = await self.train_and_prune(device, mask.like(spread(kept, mask.flat)))
        keeps = device.state["mask"].flat
        return {"kept": trained.flat.masked_select(keeps), "mask": keeps}

    async def train_and_prune(self, device: Device, model: Weights) -> Weights:
        mask, local = mask_of(device, model), device.local
        rule = Masked(model.parameters.like(mask.parameters.flat.to(model.flat)), self.sparsity)
        head_start = int(local.epochs > 1)
        first = await device.train(model, rule, epochs=head_start)
        rest: dict[str, Any] = {"epochs": local.epochs - head_start, "resume": first.progress}
        steps = local.steps and local.steps - first.steps
        last = await device.train(first.weights, rule, steps=steps, **rest)

        hybrid = self.variant == "hybrid"
        epsilon = (5e-4 if hybrid else 1e-4) if self.epsilon is None else self.epsilon
        prunings = [(self.fewer_channels, channel_scales, self.channel_epsilon)] * hybrid
        for propose, part, least in [*prunings, (self.fewer_weights, self.prunable, epsilon)]:
            early, late = propose(first.weights, mask), propose(last.weights, mask)
            moved = late is not mask and distance(part(early), part(late)) > least
            if moved and await self.is_accurate(device, last.weights * late):
                mask = late
        device.state["mask"] = mask
        device.local_model = pruned = last.weights * mask
        return pruned

    def prunable(self, model: Weights) -> Weights:
        ranks = [2] if self.variant == "hybrid" else range(2, 6)
        return model.parameters.where(lambda entry: len(entry.shape) in ranks)

    def fewer_weights(self, model: Weights, mask: Weights) -> Weights:
        hybrid = self.variant == "hybrid"
        target = (0.5 if hybrid else 0.3) if self.target is None else self.target
        # Weights that went with a channel are no part of the network that is being thinned.
        network = self.prunable(with_channels_of(mask) if hybrid else mask.like(mask.flat | True))
        alive = self.prunable(mask).flat.count_nonzero().item()
        spare = alive - (1 - target) * network.flat.count_nonzero().item()
        if spare <= 0:
            return mask
        rate, fewer = min(self.rate, spare / alive), mask.clone()
        for entry, _ in self.prunable(mask).items():
            keeps = fewer[entry.name]
            sizes, survivors = model[entry.name].abs() * keeps, int(keeps.count_nonzero())
            dropped = entry.size - survivors + math.ceil(rate * (survivors - 1))
            keeps &= sizes >= sizes.flatten().kthvalue(min(dropped + 1, entry.size)).values
        return fewer

    def fewer_channels(self, model: Weights, mask: Weights) -> Weights:
        fewer, floors = mask.clone(), self.channel_floors
        for layer, (entry, scales) in enumerate(channel_scales(model).items()):
            live = mask[entry.name].nonzero()[:, 0]
            dropped = math.floor(self.channel_rate * len(live)) + 1
            if len(live) - dropped >= floors[min(layer, len(floors) - 1)]:
                fewer[entry.name][live[scales[live].abs().argsort(stable=True)[:dropped]]] = False
        return fewer * with_channels_of(fewer)

    async def is_accurate(self, device: Device, model: Weights) -> bool:
        held_out = await device.predict(model, "validation")
        accuracy = (held_out if len(held_out.labels) else await device.predict(model)).accuracy
        return accuracy is None or accuracy > self.min_accuracy

    async def personal(self, device: Device, model: Weights) -> Weights:
        return model * mask_of(device, model)

    async def newcomer(self, device: Device, model: Weights) -> Weights:
        return await self.train_and_prune(device, model)

    async def finetune(self, device: Device, model: Weights) -> Weights:
        return (await device.train(model, Masked(mask_of(device, model).parameters))).weights


def mask_of(device: Device, model: Weights) -> Weights:
    return device.state.get("mask") or model.like(torch.ones_like(model.flat, dtype=torch.bool))


def spread(kept: Tensor, mask: Tensor) -> Tensor:
    return kept.new_zeros(mask.shape).masked_scatter_(mask, kept)


def distance(first: Weights, second: Weights) -> float:
    """The share of entries in which two masks differ, averaged over the tensors."""
    differing = first.like(first.flat != second.flat)
    shares = [int(own.count_nonzero()) / entry.size for entry, own in differing.items()]
    return sum(shares) / len(shares)


def channel_scales(model: Weights) -> Weights:
    """The scales of the BatchNorm layers that follow a convolution."""
    names, filters = set(), 0
    for entry in model.layout.parameters.entries:
        if len(entry.shape) > 1:
            filters = entry.shape[0] if len(entry.shape) > 2 else 0
        elif entry.in_batch_norm and entry.name.endswith("weight") and entry.size == filters:
            names.add(entry.name)
    return model.where(lambda entry: entry.name in names)


def with_channels_of(mask: Weights) -> Weights:
    """Keeps all but the dead channels' filters, biases, BatchNorm entries and outgoing weights."""
    whole = mask.like(torch.ones_like(mask.flat))
    matrices = [entry for entry in mask.layout.parameters.entries if len(entry.shape) > 1]
    for scale, live in channel_scales(mask).items():
        before = [entry for entry in matrices if entry.index < scale.index][-1]
        after = next((entry for entry in matrices if entry.index > scale.index), None)
        for entry, keeps in whole.items():
            if entry.layer in (before.layer, scale.layer) and entry.shape[:1] == scale.shape:
                keeps[~live] = False
            # A linear layer may take several pixels of each channel.
            elif entry is after and (
                entry.shape[1] % scale.size == 0
                if keeps.dim() == 2
                else entry.shape[1] == scale.size
            ):
                keeps.view(len(keeps), scale.size, -1)[:, ~live] = False
    return whole
