"""What is run: the named sweeps, each narrowed to what two cores can do in hours."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

FEDBENCH = ("fb_femnist", "fb_shakespeare", "fb_sent140", "fb_mnist", "fb_cifar10")
FEDZOO = {"gfl1": "fz_global", "gfl2": "fz_global"} | dict.fromkeys(
    ("pfl1", "pfl2"), "fz_personalized"
)


# The paper gives only plots and thresholds. These lie around the values that its text names.
LEVELS = {"dirichlet": [0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1.0], "label_skew": [3, 5, 7, 8, 9]}
RATES = [0.05, 0.1, 0.2, 0.4, 1.0]


@dataclass(frozen=True)
class Study:
    sweep: str
    preset: str
    table: str
    """Which of the document's tables it fills."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Changes to the sweep. A list is an axis."""
    scale: Literal["full", "cut"] = "full"
    variant: Literal["definition", "code"] = "definition"
    """Whether methods follow their papers, or mimic the benchmark's code where that differs."""


def _brief(preset: str, **settings: Any) -> Study:
    """Two rounds, since the first also pays for warming up."""
    common = {"seed": 42, "rounds": 2, "checkpoint.every": 0}
    return Study("fb_accuracy", preset, "cost", common | settings, "cut")


def _one_round(preset: str) -> Study:
    settings = {"seed": 0, "rounds": 1, "local.steps": 2, "eval.clients": 2, "checkpoint.every": 0}
    pool = {"methods.feddf.partition.unlabelled": 50}
    return Study(FEDZOO[preset], preset, "one_round", settings | pool, "cut")


def _mimic(study: Study, options: dict[str, dict[str, Any]]) -> Study:
    settings = {f"methods.{m}.{key}": v for m, own in options.items() for key, v in own.items()}
    methods = {"algorithm": list(options)}
    return replace(study, settings=study.settings | methods | settings, variant="code")


# One seed, and no curve: a test pass costs more than an epoch.
_STUDY = {"seed": 0, "eval.every": 0}
_THRESHOLDS = {"local.epochs": [1, 10]} | _STUDY

# In this order, when no study is named.
DEFAULT = {
    "gfl1": Study("fz_global", "gfl1", "main"),
    "pfl1": Study("fz_personalized", "pfl1", "main"),
    "pfl1_newcomers": Study("fz_newcomers", "pfl1", "newcomers", _STUDY),
    "dirichlet": Study("fz_dirichlet", "pfl1", "thresholds", _THRESHOLDS),
    "label_skew": Study(
        "fz_label_skew",
        "pfl1",
        "thresholds",
        _THRESHOLDS | {"partition.classes": LEVELS["label_skew"], "algorithm": "fedavg+ft"},
    ),
    "metric": Study("fz_metric", "pfl1", "metric", {"local.epochs": 10} | _STUDY),
    "sample_rate": Study(
        "fz_sample_rate", "pfl1", "sample_rate", {"local.epochs": 1, "sample_rate": RATES} | _STUDY
    ),
    "fb_femnist_cost": _brief("fb_femnist"),
    "fb_shakespeare_cost": _brief("fb_shakespeare", clients=4, **{"local.steps": 8}),
    "fb_sent140_cost": _brief("fb_sent140"),
    "fb_mnist_cost": _brief("fb_mnist", **{"partition.fraction": 0.05}),
    "fb_cifar10_cost": _brief(
        "fb_cifar10", clients=4, **{"partition.fraction": 0.03, "local.steps": 2}
    ),
    "fb_mnist_cut": Study(
        "fb_accuracy",
        "fb_mnist",
        "main",
        {
            "seed": 42,
            "rounds": 10,
            "partition.fraction": 0.1,
            "methods.fedme.algorithm.cluster_rounds": [[3, 5, 8]],
        },
        "cut",
    ),
    "gfl2_one_round": _one_round("gfl2"),
    "pfl2_one_round": _one_round("pfl2"),
}

_ONE_CLUSTER = {"algorithm.threshold": 89.3}
_PRUNED_AS_ZERO = {"algorithm.aggregate": "dense_mean"}

# Run only when named: the benchmark's own departures, and what needs a GPU.
FURTHER = {
    "gfl1_code": _mimic(
        DEFAULT["gfl1"],
        {
            "fedprox": {"algorithm.mu": 0},
            "scaffold": {
                "algorithm.c_divisor": "sampled",
                "algorithm.term": "outside",
                "algorithm.buffers": "as_parameters",
            },
            "feddf": {"local.optimizer": "adam"},
            "moon": {"algorithm.first_visit": "initial"},
        },
    ),
    "pfl1_code": _mimic(
        DEFAULT["pfl1"],
        {
            "perfedavg": {"algorithm.variant": "shared_momentum"},
            "apfl": {"algorithm.variant": "overwrite", "algorithm.shared_momentum": True},
            "subfedavg": _PRUNED_AS_ZERO,
            "pacfl": _ONE_CLUSTER,
        },
    ),
    "pfl1_newcomers_code": _mimic(
        DEFAULT["pfl1_newcomers"],
        {
            "lgfedavg": {"algorithm.newcomer_start": "mean_personal"},
            "ifca": {"algorithm.newcomer_start": "untrained"},
            "pacfl": _ONE_CLUSTER,
            "subfedavg": _PRUNED_AS_ZERO,
            "fedper": {"algorithm.newcomer_start": "mean_personal"},
            "fedrep": {
                "algorithm.newcomer_start": "mean_personal",
                "algorithm.finetune_part": "body",
            },
        },
    ),
    "gfl2": Study("fz_global", "gfl2", "main"),
    "pfl2": Study("fz_personalized", "pfl2", "main"),
    "pfl2_newcomers": Study("fz_newcomers", "pfl2", "newcomers"),
    **{preset: Study("fb_accuracy", preset, "main") for preset in FEDBENCH},
    **{
        f"{preset}_{table}": Study(f"fb_{table}", preset, table)
        for preset in ("fb_mnist", "fb_cifar10")
        for table in ("clients", "data_ratio", "alpha")
    },
}
STUDIES = DEFAULT | FURTHER
