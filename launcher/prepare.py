"""Everything that can be checked or chosen before a worker starts."""

import dataclasses
import os
from collections.abc import Sequence

import torch

from fedrt import models, partitions
from fedrt.engine.choice import choose
from fedrt.launcher import compatibility
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import Layer, under
from fedrt.plugin.weights import Weights
from fedrt.results.tensorboard import require_tensorboard
from fedrt.runtime.driver import blame
from fedrt.runtime.job import Job, load_data
from fedrt.runtime.placement import Placement
from fedrt.simulation.privacy import Gaussian


def load_job(layers: Sequence[Layer]) -> Job:
    # The first pass refuses a misspelt key before a long download. The data then settles defaults.
    named = any(key.lower() in ("model", "model.name") for layer in layers for key in layer)
    early = [
        {key: value for key, value in layer.items() if named or not under(key, ("model",))}
        for layer in layers
    ]
    dataset = load_data(configure(early))
    config = configure(layers, models.default_name(dataset), partitions.default_name(dataset))
    return Job.load(config, dataset)


def resolve(job: Job, placement: Placement) -> Job:
    """The job with nothing left open, once its model, loss and method are known to fit."""
    config, clients = job.config, job.partition.clients
    compatibility.check(job)
    if config.metrics.tensorboard:
        require_tensorboard()
    engine = job.engine(torch.device("cpu"))
    architecture = engine.architecture("")
    with blame(0):
        config.algorithm.check(Weights.of(architecture.module, architecture.layout))
    device = torch.device(placement.seats[-1].device).type
    threads = min(placement.threads, _thread_limit() or placement.threads)
    options, notes = choose(engine, device, job.cohort, len(placement.trainers), threads)
    pinned: dict[str, object] = {
        "clients": clients,
        "cohort": job.cohort,
        "sample_rate": None,
        "engine": options,
        "workers": len(placement.seats) - 1,
        "device": device,
    }
    if isinstance(config.privacy, Gaussian):
        pinned["privacy"] = config.privacy.calibrated(job.cohort / job.population, config.rounds)
    return dataclasses.replace(
        job, config=config.model_copy(update=pinned), notes=(*job.notes, *notes)
    )


def _thread_limit() -> int | None:
    """The user's OMP_NUM_THREADS. Under torchrun it may only be torchrun's default."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and "TORCHELASTIC_RUN_ID" not in os.environ else None
