"""Everything that can be checked or chosen before a worker starts."""

import dataclasses
from collections.abc import Sequence

import torch

from fedrt import models, partitions
from fedrt.base.errors import InputError, unknown
from fedrt.base.references import spell
from fedrt.engine.choice import choose
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import Layer
from fedrt.plugin.weights import Weights
from fedrt.runtime.driver import blame
from fedrt.runtime.job import Job, load_data
from fedrt.runtime.placement import Placement


LACKS = {
    "classes": "class labels, and these are regression targets. Choose another",
    "numbers": "numeric inputs, and these are tokens. Choose another",
    "validation": "validation data. Set partition.validation=0.2",
    "unlabelled": "unlabelled data on the server. Set partition.unlabelled to the number of "
    "examples to set aside",
}


def load_job(layers: Sequence[Layer]) -> Job:
    # The first pass refuses a misspelt key before a long download. The data then settles defaults.
    dataset = load_data(configure(layers))
    config = configure(layers, models.default_name(dataset), partitions.default_name(dataset))
    return Job.load(config, dataset)


def resolve(job: Job, placement: Placement) -> Job:
    """The job with nothing left open, once its model, loss and method are known to fit."""
    config, clients = job.config, job.partition.clients
    _require(job, spell(config.algorithm.name), config.algorithm.needs)
    _require(job, "eval.convergence", {"validation"} if config.eval.convergence else set())
    engine = job.engine(torch.device("cpu"))
    architecture = engine.architecture("")
    with blame(0):
        config.algorithm.check(Weights.of(architecture.module, architecture.layout))
    device = torch.device(placement.seats[-1].device).type
    options, notes = choose(engine, device, job.cohort, len(placement.trainers), placement.threads)
    pinned = {
        "clients": clients,
        "cohort": job.cohort,
        "sample_rate": None,
        "engine": options,
        "workers": len(placement.seats) - 1,
        "device": device,
    }
    return dataclasses.replace(
        job, config=config.model_copy(update=pinned), notes=(*job.notes, *notes)
    )


def _require(job: Job, who: str, needs: set[str]) -> None:
    for need in sorted(needs):
        if not _offers(job, need):
            raise InputError(f"{who} needs {LACKS[need]}.")


def _offers(job: Job, need: str) -> bool:
    match need:
        case "classes":
            return job.dataset.classes is not None
        case "numbers":
            return job.dataset.vocabulary is None
        case "validation":
            return any(len(job.partition.rows(c, need)) for c in job.sample(1, job.cohort))
        case "unlabelled":
            return len(job.partition.unlabelled) > 0
    raise unknown("need of the method", need, LACKS)
