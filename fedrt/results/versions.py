"""The version of configurations and run folders, and how older ones are brought up to it."""

from collections.abc import Iterable, Iterator
from typing import Any

from fedrt.base.references import is_reference
from fedrt.base.toml import Layer

FORMAT_VERSION = 2

_BY_LABEL = ("dirichlet", "dirichlet_client", "label_skew", "shards")
_FREE = ("apfl", "cfl", "ditto", "fedper", "fml", "lgfedavg", "local", "mtl", "pacfl", "subfedavg")
_UNKNOWN_COSTS = {"client_flops": None, "server_flops": None}
RENAMED = {"data.target": "task.name", "algorithm.patience": "stop.patience"}
"""Keys of format 1, and what they are called now."""
CENTRALIZED = ("centralized", "fedrt.algorithms.centralized:Centralized")


def renamed(key: str, centralized: bool) -> str:
    """Only Centralized has given up an option. Another method's is its own."""
    stays = key.startswith("algorithm.") and not centralized
    return key if stays else RENAMED.get(key.lower(), key)


def first_defaults(settings: Layer) -> Layer:
    """What format 1 took for granted for these parts: later keys, and defaults that changed."""
    found: Layer = {"data.scale": "pooled", "data.text": "listed", "eval.validation": "own"}
    # No table with a gap was read then, so filling them changes nothing.
    found |= {"data.missing": "median", "data.names": "auto", "keep": "last"}
    found |= {"local.accumulate": 1, "local.drop_last": False, "local.label_smoothing": 0.0}
    found |= {"local.nesterov": False, "local.betas": [0.9, 0.999], "local.warmup": 0}
    if settings.get("partition.name") in _BY_LABEL:
        found["partition.local_test"] = "by_class"
    if settings.get("devices.name", "none") != "none":
        found["devices.charge"] = "steps"
    if settings.get("privacy.name") == "gaussian":
        found |= {"privacy.seed": settings.get("seed", 0), "privacy.delta": 1e-5}
    if settings.get("data.name") == "femnist":
        found |= {"data.mean": [0.1307], "data.std": [0.3081]}
    if settings.get("task.name") == "values":
        found["task.quantiles"] = 10
    return found


def migrate_settings(settings: Layer) -> Layer:
    """Settings that name an older format keep the meaning that they had in it."""
    if settings.get("format_version") != 1:
        return settings
    if settings.get("loss") == "cross_entropy":
        settings["loss"] = "auto"
    if any(is_reference(settings.get(key, "")) for key in ("loss", "model.name")):
        settings = {"task.recode": True} | settings
    if isinstance(settings.get("stop.patience"), int):
        settings = {"stop.metric": "loss"} | settings
    if is_reference(settings.get("data.name", "")):
        # Every dataset was stored, with one draw of its random transforms.
        settings = {"data.lazy": False} | settings
    # There, "none" asked for the set's own normalisation.
    unset = {key for key in ("data.mean", "data.std") if str(settings.get(key)).lower() == "none"}
    given = settings.keys() - unset
    lacking = {key: own for key, own in first_defaults(settings).items() if key not in given}
    return settings | lacking | {"format_version": FORMAT_VERSION}


def migrate_transform(transform: dict[str, Any]) -> Layer:
    """The settings that keep a transform of format 1, which took -1 and -100 for classes."""
    classes = transform.get("classes", []) if transform.get("format_version") == 1 else []
    marks = {-1, -100}.intersection(classes)
    return {"data.classes": classes} if marks and len(classes) > 2 else {}


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """A round of format 1 may lie in a later folder, once its run has been resumed."""
    if "client_flops" not in record:
        record = migrate_figures(record)
    if record.get("test_loss") is not None and "metrics" not in record:
        record = record | {"metrics": migrate_scores(record["accuracy"])}
    return record | {key: record.get(key) for key in _UNKNOWN_COSTS}


def migrate_figures(figures: dict[str, Any]) -> dict[str, Any]:
    """Those of a method, to which format 1 left the name `metrics`."""
    return {"recorded_metrics" if key == "metrics" else key: own for key, own in figures.items()}


def former_validation_losses(records: Iterable[dict[str, Any]]) -> Iterator[tuple[int, float]]:
    """By round, those that Centralized took for its own patience in format 1."""
    for record in records:
        if "validation_loss" in record and not record["clients"] and "client_flops" not in record:
            yield record["round"], record["validation_loss"]


def migrate_scores(scores: dict[str, Any] | float | None) -> dict[str, Any]:
    """Format 1 had one metric."""
    return scores if isinstance(scores, dict) else {} if scores is None else {"accuracy": scores}


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """What an older run did not record is unknown."""
    if "scored" in summary:
        return summary
    lacking = ["personalization", "finetuning", "split_sha256", "model_code"]
    lacking += ["chance_accuracy", "chance_loss", "repeatable", "nondeterministic_operators"]
    lacking += ["shared_machine", "outputs", "global_loss", "validation_loss", "newcomer_loss"]
    lacking += ["stop_metric", "best_round", "best_validation"]
    noise = "public" if summary.get("delta") else None
    clustered = {"personalizes": True} if summary.get("algorithm") in ("cfl", "pacfl") else {}
    known = {"noise": noise, "stopped_by": "rounds", "keep": "last"} | _metrics_of(summary)
    return _UNKNOWN_COSTS | dict.fromkeys(lacking) | known | summary | clustered


def _metrics_of(summary: dict[str, Any]) -> dict[str, Any]:
    scored = {"loss": {"higher": False, "unit": ""}}
    found = {"task": "values", "scored": scored, "metrics": {}, "fairness_metric": "loss"}
    if any(summary.get(f"{kind}_accuracy") is not None for kind in ("final", "personalized")):
        found = {
            "task": "classes",
            "scored": {"accuracy": {"higher": True, "unit": "%"}} | scored,
            "metrics": {"accuracy": summary.get("final_accuracy")},
            "fairness_metric": "accuracy",
        }
    return found | {"undefined": []}


def had_free_personal_models(settings: Layer) -> bool:
    """Whether a personalized run of format 1, which did not count that, ran no pass for them."""
    free = settings["algorithm.name"] in _FREE and not settings.get("algorithm.final_update")
    return free or settings.get("eval.name") == "last_local"
