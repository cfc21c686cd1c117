"""Everything that can be checked or chosen before a worker starts."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from fedrt import models, partitions
from fedrt.base.references import forget_edited, spell
from fedrt.base.streams import seeded
from fedrt.base.toml import Layer
from fedrt.engine.choice import choose, choose_test_batch
from fedrt.engine.engine import Engine
from fedrt.launcher import compatibility, protection, ranking
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import under
from fedrt.plugin.weights import Weights
from fedrt.results.metrics import Scores
from fedrt.results.tensorboard import require_tensorboard
from fedrt.runtime.building import TRIAL_EXAMPLES, load_task
from fedrt.runtime.driver import blame
from fedrt.runtime.job import Job
from fedrt.runtime.placement import Placement
from fedrt.simulation.privacy import Gaussian


def load_job(layers: Sequence[Layer]) -> Job:
    forget_edited()
    # The first pass refuses a misspelt key before a long download. The data then settles defaults.
    named = any(key.lower() in ("model", "model.name") for layer in layers for key in layer)
    early = [
        {key: value for key, value in layer.items() if named or not under(key, ("model",))}
        for layer in layers
    ]
    config = configure(early)
    task, dataset = load_task(config)
    private = isinstance(config.privacy, Gaussian)
    if private and (blind := protection.blind_defaults(config.data, dataset)):
        layers, (task, dataset) = [blind, *layers], load_task(configure([blind, *early]))
    config = configure(layers, models.default_name(dataset), partitions.default_name(dataset))
    return Job.load(ranking.with_stop_metric(config, task), (task, dataset))


def resolve(job: Job, placement: Placement) -> Job:
    """The job with nothing left open, once its model, loss and method are known to fit."""
    config, clients = job.config, job.partition.clients
    job.code.require_loaded()
    compatibility.check(job)
    if job.config.keeps_secret:
        protection.check(job)
    if config.metrics.tensorboard:
        require_tensorboard()
    engine = job.engine(torch.device("cpu"))
    architecture = engine.architecture("")
    with blame(0):
        config.algorithm.check(Weights.of(architecture.module, architecture.layout))
    trial = _try_metrics(job, engine)
    device = torch.device(placement.seats[-1].device).type
    threads = min(placement.threads, _thread_limit() or placement.threads)
    rows = min(config.local.batch_size, max(len(job.dataset.train) // clients, 1))
    options, notes = choose(engine, device, job.cohort, rows, len(placement.trainers), threads)
    test_batch = config.eval.batch_size or choose_test_batch(engine, placement.gpu_bytes)
    if config.precision == "tf32" and device == "cpu":
        notes.append("precision=tf32 concerns GPUs. On a CPU it is fp32.")
    pinned: dict[str, object] = {
        "clients": clients,
        "cohort": job.cohort,
        "sample_rate": None,
        "engine": options,
        "eval": config.eval.model_copy(update={"batch_size": test_batch}),
        "workers": len(placement.seats) - 1,
        "device": device,
    }
    if config.validated_for:
        # Pinned, so that a resume with other metrics still compares like with like.
        metric = ranking.choose_stop_metric(job, engine.judge, trial)
        pinned["stop"] = config.stop.model_copy(update={"metric": metric})
        notes.append(f"Rounds are ranked by {metric} on the validation data.")
    if job.privacy:
        pinned["privacy"] = job.privacy.settled(job.cohort, job.population, config.rounds)
        notes += _privacy_notes(job)
    return job.settled(config.model_copy(update=pinned), [_describe_task(job, engine), *notes])


def _try_metrics(job: Job, engine: Engine) -> Scores:
    """So that none fails only after a round."""
    architecture = engine.architecture("")
    model = Weights.of(architecture.module, architecture.layout)
    rows = np.arange(min(len(job.dataset.train), TRIAL_EXAMPLES))
    if job.config.local.label_smoothing:
        engine.loss.criterion.require_smoothing()
    with blame(0), seeded("probe"):
        return engine.judge.verdict(engine.tally(model, engine.training_data, rows)).scores


def _describe_task(job: Job, engine: Engine) -> str:
    task = spell(job.task.name).rpartition(":")[2]
    loss = engine.loss.criterion.name.rpartition(":")[2]
    scores = ", ".join(engine.judge.scorer.described) or "it"
    return f"The task is {task}, with the loss {loss}, and is judged by {scores}."


def _privacy_notes(job: Job) -> list[str]:
    if not job.config.keeps_secret:
        return ["The noise is public: with privacy.seed, whoever has config.toml can remove it."]
    withheld = (
        "The test rows are the clients' own, so no score is shown outside the run folder. To show "
        "scores, give a public test set as data.test_path, or set privacy.seed for a simulation."
    )
    return [] if job.public_test else [withheld]


def _thread_limit() -> int | None:
    """The user's OMP_NUM_THREADS. Under torchrun it may only be torchrun's default."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and "TORCHELASTIC_RUN_ID" not in os.environ else None
