"""From a configuration to its data, its task, its model and its engine."""

from functools import partial

import numpy as np
import torch
from torch import nn

from fedrt import models
from fedrt.base import reads
from fedrt.base.inputs import call_model
from fedrt.base.references import is_reference, spell
from fedrt.base.streams import seeded
from fedrt.data import Dataset
from fedrt.engine.engine import Engine
from fedrt.engine.feed import feed_of
from fedrt.models import Model
from fedrt.runtime.config import Config
from fedrt.tasks import Task
from fedrt.tasks.choice import Choice
from fedrt.tasks.task import Trial

TRIAL_EXAMPLES = 9


def load_task(config: Config) -> tuple[Task, Dataset]:
    read = config.data.open(config.seed, config.clients, config.model.forward)
    return Choice(config.task, config.loss, read, partial(_try_model, config)).make()


@reads.watching()
def build_model(config: Config, dataset: Dataset) -> nn.Module:
    with seeded(config.seed, "model", ""):
        return config.model.build(dataset)


@reads.watching()
def build_engine(config: Config, task: Task, dataset: Dataset, device: torch.device) -> Engine:
    def build(architecture: str) -> tuple[nn.Module, list[str]]:
        model = config.model
        if architecture:
            model = models.choose(architecture)(name=architecture, init=model.init)
        module = model.build(dataset)
        if architecture:
            task.fit(dataset, _trial(model, module, dataset))
        return module, model.head_modules(module)

    return Engine(
        config.engine,
        dataset,
        build,
        config.loss,
        config.seed,
        device,
        bfloat16=config.precision == "bf16",
        test_batch=config.eval.batch_size,
        is_built_in=lambda architecture: not is_reference(architecture or config.model.name),
        task=task,
        metrics=config.eval.metrics or (),
    )


def _try_model(config: Config, dataset: Dataset) -> Trial:
    module = None if config.model.sizes_itself else build_model(config, dataset)
    return _trial(config.model, module, dataset)


@reads.watching()
def _trial(model: Model, module: nn.Module | None, dataset: Dataset) -> Trial:
    """A model that sizes itself need not be built to tell its outputs."""
    dtype = torch.float32
    if module is not None and any(own.dtype == torch.float64 for own in module.parameters()):
        dtype = torch.float64
    rows = np.linspace(0, len(dataset.train) - 1, TRIAL_EXAMPLES).astype(np.int64)
    inputs, targets = feed_of(dataset, dataset.train, torch.device("cpu"), dtype, False).read(rows)
    outputs = torch.full((len(rows), dataset.outputs), 0.5)
    if module is not None:
        with seeded("probe"), torch.enable_grad():
            outputs = call_model(module.eval(), inputs)
        module.train()
    return Trial(f"model '{spell(model.name)}'", inputs, outputs, targets, model.sizes_itself)
