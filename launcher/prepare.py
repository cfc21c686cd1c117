"""Everything that can be checked or chosen before a worker starts."""

import dataclasses
from collections.abc import Sequence

import torch

from fedrt import models, partitions
from fedrt.base.errors import InputError
from fedrt.engine.choice import choose
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import Layer
from fedrt.plugin.weights import Weights
from fedrt.runtime.driver import blame
from fedrt.runtime.job import Job, load_data
from fedrt.runtime.placement import Placement


def load_job(layers: Sequence[Layer]) -> Job:
    # The first pass refuses a misspelt key before a long download. The data then settles defaults.
    dataset = load_data(configure(layers))
    config = configure(layers, models.default_name(dataset), partitions.default_name(dataset))
    return Job.load(config, dataset)


def resolve(job: Job, placement: Placement) -> Job:
    """The job with nothing left open, once its model, loss and method are known to fit."""
    config, clients = job.config, job.partition.clients
    if config.eval.convergence and not len(job.partition.rows(job.sample(1, 1)[0], "validation")):
        raise InputError("eval.convergence needs validation data. Set partition.validation=0.2.")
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
