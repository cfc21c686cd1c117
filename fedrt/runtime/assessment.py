"""A client's half of evaluation: obtain its model, score it, tune it, score it again."""

from typing import Any

from fedrt.engine.judge import Verdict
from fedrt.plugin.messages import Mixture
from fedrt.plugin.weights import Weights
from fedrt.results.metrics import Scores
from fedrt.runtime.config import Config
from fedrt.runtime.device import SimulatedDevice

Personal = Weights | Mixture
UNDEFINED = "undefined metrics"


async def own_model(config: Config, device: SimulatedDevice, download: dict[str, Any]) -> Personal:
    """A member's, before any fine-tuning."""
    if config.eval.name == "last_local":
        return device.local_model or device.initial
    return await config.algorithm.personal(device, **download)


async def personalize(
    config: Config, device: SimulatedDevice, download: dict[str, Any], newcomer: bool
) -> tuple[Personal | None, Personal, dict[str, Any] | None]:
    """The client's model before fine-tuning, if there is any; its final one; its costs before."""
    if newcomer:
        model = await config.algorithm.newcomer(device, **download)
        for call in range(config.eval.newcomer_epochs):
            model = await _tune(config, device, model, 1, f"newcomer {call}")
        return None, model, None
    model = await own_model(config, device, download)
    costs = device.costs()
    if not config.finetune.epochs:
        return None, model, costs
    # A method's own fine-tuning may change the model that it is handed.
    untuned = model.clone() if isinstance(model, Weights) else _cloned(model)
    return untuned, await _tune(config, device, model, config.finetune.epochs, "finetune"), costs


def assess(device: SimulatedDevice, model: Personal) -> Scores:
    """Columns of clients.csv."""
    validation = device.score(model, "validation").scores
    return of_test(device.score(model, "test")) | {
        f"validation_{name}": value for name, value in validation.items()
    }


def of_test(verdict: Verdict) -> Scores:
    return verdict.scores | ({UNDEFINED: verdict.undefined} if verdict.undefined else {})


def before_finetune(scores: Scores) -> Scores:
    return {f"{name}_before_finetune": own for name, own in scores.items() if name != UNDEFINED}


def _cloned(mixture: Mixture) -> Mixture:
    return Mixture([member.clone() for member in mixture.members], mixture.shares)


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
