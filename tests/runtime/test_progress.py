from pathlib import Path

from fedrt.results.observers import Discreet, Progress

UNITS = {"auc": "", "accuracy": "%", "per_class_accuracy": "%", "loss": ""}
RECORD = {
    "round": 7,
    "train_loss": 0.5,
    "accuracy": 9.5,
    "test_loss": 0.25,
    "metrics": {"auc": 0.75, "accuracy": 9.5, "per_class_accuracy": [19.0, None]},
    "personalized_accuracy": 80.0,
    "validation": {"auc": 0.625},
}
SUMMARY = {
    "noise": None,
    "rounds": 7,
    "global_auc": 0.75,
    "global_accuracy": 9.5,
    "final_accuracy": 9.5,
    "global_per_class_accuracy": [19.0, None],
    "global_loss": 0.25,
    "personalized_accuracy": 80.0,
    "fairness_metric": "accuracy",
    "fairness_std": 1.5,
}
STOPPED = SUMMARY | {
    "stopped_by": "patience",
    "keep": "best",
    "stop_metric": "auc",
    "best_round": 4,
    "best_validation": 0.7,
    "undefined": ["auc is undefined for 2 of 3 clients."],
}


def printed(capsys, observer, names, summary):
    observer.begin({name: {"unit": UNITS[name]} for name in names})
    observer.round(RECORD)
    observer.finish(summary)
    return capsys.readouterr().out.splitlines()[:-1]


def test_one_metric_or_only_the_loss(capsys):
    assert printed(capsys, Progress(Path(), 7), ["accuracy", "loss"], SUMMARY) == [
        "round 7/7  loss 0.5000  accuracy  9.50%  personalized 80.00%",
        "accuracy: global 9.50%, last round 9.50%, personalized 80.00%, spread 1.50",
    ]
    assert printed(capsys, Progress(Path(), 7), ["loss"], SUMMARY) == [
        "round 7/7  loss 0.5000  test loss 0.2500",
        "loss: global 0.2500",
    ]


def test_several_metrics_and_an_early_stop(capsys):
    assert printed(capsys, Progress(Path(), 900, "auc"), UNITS, STOPPED) == [
        "round   7/900  loss 0.5000  auc 0.7500  accuracy  9.50%  personalized accuracy 80.00%  "
        "validation auc 0.6250",
        "auc: global 0.7500",
        "accuracy: global 9.50%, personalized 80.00%, spread 1.50",
        "per_class_accuracy: global [19.00% -]",
        "undefined: auc is undefined for 2 of 3 clients.",
        "stopped: after round 7, by stop.patience",
        "best round: 4, with validation auc 0.7000; its models are kept",
    ]


def test_a_private_run_shows_no_score_on_its_clients_rows(capsys):
    discreet = Discreet([Progress(Path(), 7, "auc")], public_test=False)
    lines = printed(capsys, discreet, UNITS, STOPPED)
    assert lines[0] == "round 7/7"
    assert not any(name in line for line in lines for name in UNITS)
