"""Settles the figure by which `stop.patience` and `keep=best` rank a run's rounds."""

from fedrt.base.errors import InputError
from fedrt.engine.judge import LOSS, Judge
from fedrt.results.metrics import Scores
from fedrt.runtime.config import Config
from fedrt.runtime.job import Job
from fedrt.runtime.stopping import one_number_needed
from fedrt.scoring import metric_name
from fedrt.tasks import Task


def with_stop_metric(config: Config, task: Task) -> Config:
    """A built-in metric need not be listed in `eval.metrics` as well."""
    listed = config.eval.metrics or []
    scored = [*map(metric_name, [*listed, *task.metrics]), LOSS]
    if not (given := config.stop.metric) or given in scored:
        return config
    try:
        name = LOSS if given.lower() == LOSS else metric_name(given)
    except InputError as error:
        raise InputError(
            f"stop.metric={given} is neither built in nor among the run's {', '.join(scored)}. "
            "A metric of your own must be in eval.metrics, on a resume too."
        ) from error
    changes: dict[str, object] = {"stop": config.stop.model_copy(update={"metric": name})}
    if name not in scored:
        changes["eval"] = config.eval.model_copy(update={"metrics": [*listed, name]})
    return config.model_copy(update=changes)


def choose_stop_metric(job: Job, judge: Judge, trial: Scores) -> str:
    """`trial` has the scores of a few examples, which show what is one number."""
    given, listed = job.config.stop.metric, map(metric_name, job.config.eval.metrics or ())
    numbers = [name for name in ([given] if given else listed) if not isinstance(trial[name], list)]
    if given and not numbers:
        raise one_number_needed(given)
    for name in numbers or [LOSS]:
        if judge.described[name]["higher"] is not None:
            return name
    raise InputError(
        f"Rounds cannot be ranked by {numbers[0]}, since it does not say which way is better. "
        f"Write {numbers[0]}.higher_is_better = True (or False) after its definition, or set "
        "stop.metric=loss."
    )
