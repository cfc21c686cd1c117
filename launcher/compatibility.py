"""Refuses settings that cannot work together, before any worker starts."""

from fedrt.base.errors import InputError, unknown
from fedrt.base.references import spell
from fedrt.runtime.job import Job
from fedrt.simulation.aggregation import Robust
from fedrt.simulation.attacks import LabelFlip
from fedrt.simulation.compression import Code

ASKED_CLIENTS = 10_000
LACKS = {
    "labels": "a class for each example, and these targets are none. If they are, list them in "
    "data.classes",
    "classes": "an output for each class, as task=classes has. Choose another",
    "numbers": "numeric inputs, and these are tokens. Choose another",
    "validation": "validation data. Set partition.validation=0.2, with clients of two examples "
    "or more",
    "unlabelled": "unlabelled data on the server. Set partition.unlabelled to the number of "
    "examples to set aside",
}


def check(job: Job) -> None:
    config = job.config
    needs = {
        spell(config.algorithm.name): config.algorithm.needs,
        "eval.convergence": {"validation"} if config.eval.convergence else set(),
        str(config.validated_for): {"validation"} if config.validated_for else set(),
        "attack=label_flip": {"labels"} if isinstance(config.attack, LabelFlip) else set(),
    }
    for who, own in needs.items():
        for need in sorted(own):
            if not offers(job, need):
                raise InputError(f"{who} needs {LACKS[need]}.")
    _check_pairs(job)


def offers(job: Job, need: str) -> bool:
    match need:
        case "labels":
            return job.dataset.classes is not None
        case "classes":
            return job.task.kind == "classes"
        case "numbers":
            return job.dataset.vocabulary is None
        case "validation":
            # A whole cohort may consist of clients with one example, which have none.
            return any(len(job.partition.rows(c, need)) for c in job.sample(1, ASKED_CLIENTS))
        case "unlabelled":
            return len(job.partition.unlabelled) > 0
    raise unknown("need of the method", need, LACKS)


def _check_pairs(job: Job) -> None:
    """Each setting is its words if it is on, and false if it is off."""
    config, fleet, code = job.config, job.fleet, job.config.compression
    method = f"algorithm={spell(config.algorithm.name)}"
    asynchronous = config.algorithm.asynchronous and method
    whole_models = not config.algorithm.uploads_updates and method
    pooled = config.transfer == "pooled" and "transfer=pooled"
    private = job.privacy and "privacy=gaussian"
    secret = config.keeps_secret and "privacy=gaussian without privacy.seed"
    robust = isinstance(config.aggregation, Robust) and f"aggregation={config.aggregation.name}"
    coded = isinstance(code, Code) and f"compression={code.name}"
    sparse = isinstance(code, Code) and code.sparse and code.direction != "down" and coded
    lossy = fleet and fleet.loses_work and "a deadline, dropout or over-selection"
    overselects = fleet and fleet.options.overselect > 1 and "devices.overselect"
    absent = fleet and not fleet.always_there and "devices that are not always available"
    pairs = [
        (pooled, coded or robust or lossy or asynchronous, "the server must see each upload"),
        (secret, config.validated_for, "validation reads the clients' rows without noise"),
        (private, robust, "the noise is sized for a sum"),
        (private, asynchronous or overselects or absent, "the accountant assumes its own sampling"),
        (whole_models, private or sparse, "its clients upload models, not changes"),
        (whole_models, config.aggregation.name == "clip" and robust, "its clients upload models"),
        (asynchronous, robust, "its uploads arrive one at a time"),
        (asynchronous, overselects, "it has no cohort to wait for"),
        (asynchronous, not fleet and "devices=none", "it needs a clock"),
    ]
    for first, second, reason in pairs:
        if first and second:
            raise InputError(f"{first} does not go with {second}, because {reason}. Drop one.")
