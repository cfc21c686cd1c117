"""Each reported figure against the same figure worked from plain modules."""

import statistics

import pytest
import safetensors.torch
import torch
from torch.nn import functional

import fedrt
from fedrt.launcher.commands import export_command
from fedrt.results.metrics import window
from tests.methods.harness import Run, assert_differ, assert_same, make_data, normed

TEN = make_data([12, 7, 10, 18, 6, 14, 8, 11, 15, 10])


def accuracy(module, inputs, labels):
    return 100 * (module.eval()(inputs).argmax(1) == labels).double().mean().item()


def column(run, name):
    return [row[name] for row in run.result.clients]


def fedavg_models(run):
    models = [run.start()]
    for round in range(1, len(run.rounds) + 1):
        models.append(run.fedavg(models[-1], round))
    return models


@pytest.mark.parametrize(
    ("options", "counted"),
    [
        ({"window": 3}, [3, 4, 5]),
        ({"window": 2, "every": 0}, [4, 5]),
        ({"window": 9, "every": 2}, [1, 2, 3, 4, 5]),
    ],
)
def test_global_accuracy_is_the_mean_over_the_last_rounds(options, counted):
    run = Run("fedavg", data=TEN, cohort=3, rounds=5, eval=options)
    test = torch.tensor(TEN.test.inputs).double(), torch.tensor(TEN.test.labels)
    models = fedavg_models(run)
    expected = [accuracy(models[round], *test) for round in counted]
    assert len(set(expected)) > 1
    assert [run.rounds[round - 1]["accuracy"] for round in counted] == pytest.approx(expected)
    assert run.summary["global_accuracy"] == pytest.approx(statistics.mean(expected))
    assert run.summary["final_accuracy"] == pytest.approx(expected[-1])
    loss = functional.cross_entropy(models[5](test[0]), test[1]).item()
    assert run.summary["final_loss"] == pytest.approx(loss)


@pytest.mark.parametrize(("every", "tested"), [(0, [6, 7]), (2, [2, 4, 6, 7])])
def test_rounds_before_the_window_are_tested_as_often_as_asked(every, tested):
    run = Run("fedavg", data=TEN, cohort=3, rounds=7, eval={"every": every, "window": 2})
    assert [own["round"] for own in run.rounds if own.get("accuracy") is not None] == tested


@pytest.mark.parametrize("mode", ["current", "last_local"])
def test_personalized_accuracy_and_fairness(mode):
    """`by_class` gives test sets of unequal size, and each client still counts once."""
    split = {"name": "label_skew", "classes": 2}
    run = Run("fedavg", data=TEN, partition=split, cohort=4, rounds=3, eval=mode)
    models = fedavg_models(run)
    held = dict.fromkeys(range(10), models[-1] if mode == "current" else models[0])
    for round, cohort in enumerate(run.cohorts, 1) if mode == "last_local" else []:
        held |= {c: run.sgd(models[round - 1], run.batches(round, c)) for c in cohort}
    expected = [accuracy(held[client], *run.examples(client, "test")) for client in range(10)]
    assert len(set(column(run, "test_size"))) > 1
    assert column(run, "accuracy") == pytest.approx(expected)
    assert run.summary["personalized_accuracy"] == pytest.approx(statistics.mean(expected))
    assert run.summary["fairness_std"] == pytest.approx(statistics.pstdev(expected))
    low, *_, high = statistics.quantiles(expected, n=10, method="inclusive")
    worst, best = min(expected), max(expected)
    assert run.summary["fairness"] == pytest.approx(
        {"percentile_10": low, "percentile_90": high}
        | {"worst_tenth": worst, "best_tenth": best, "gap": best - worst}
    )
    visits = [sum(client in cohort for cohort in run.cohorts) for client in range(10)]
    assert column(run, "rounds") == visits
    assert run.summary["clients"]["never_sampled"] == visits.count(0) > 0


def test_newcomers_take_no_part_and_then_make_one_epoch_calls():
    protocol = {"newcomers": 0.2, "newcomer_epochs": 2}
    run = Run("fedavg", data=TEN, sample_rate=0.5, rounds=3, eval=protocol)
    assert all(len(cohort) == 4 and max(cohort) < 8 for cohort in run.cohorts)
    final, expected = fedavg_models(run)[-1], []
    for client in (8, 9):
        module = final
        for call in (0, 1):
            module = run.sgd(module, run.batches(3, client, 1, phase=f"newcomer {call}"))
        assert_same(run.personal(client), module)
        expected.append(accuracy(module, *run.examples(client, "test")))
    members = [accuracy(final, *run.examples(client, "test")) for client in range(8)]
    assert column(run, "newcomer") == [0] * 8 + [1] * 2
    assert run.summary["newcomer_accuracy"] == pytest.approx(statistics.mean(expected))
    assert run.summary["personalized_accuracy"] == pytest.approx(statistics.mean(members))


def test_the_convergence_curve_scores_local_models_before_aggregation():
    held_out = {"partition.validation": 0.4, "eval.convergence": True}
    run = Run("fedavg", data=TEN, cohort=5, rounds=3, **held_out)
    for record, model in zip(run.rounds, fedavg_models(run), strict=False):
        trained = {c: run.sgd(model, run.batches(record["round"], c)) for c in record["clients"]}
        scores = [accuracy(own, *run.examples(c, "validation")) for c, own in trained.items()]
        assert record["validation_accuracy"] == pytest.approx(statistics.mean(scores))


def test_fine_tuning_reports_before_and_after_for_every_client():
    run = Run("fedavg", data=TEN, cohort=2, finetune={"epochs": 3})
    final = fedavg_models(run)[-1]
    tuned = [run.sgd(final, run.batches(2, c, 3, phase="finetune")) for c in range(10)]
    before = [accuracy(final, *run.examples(c, "test")) for c in range(10)]
    after = [accuracy(tuned[c], *run.examples(c, "test")) for c in range(10)]
    assert before != after
    assert column(run, "accuracy_before_finetune") == pytest.approx(before)
    assert column(run, "accuracy") == pytest.approx(after)
    means = [run.summary[f"personalized_accuracy{when}"] for when in ("_before_finetune", "")]
    assert means == pytest.approx([statistics.mean(before), statistics.mean(after)])


@pytest.mark.parametrize("name", ["scaffold", "fedbn", "fedrep", "fedem", "hypcluster", "fedfomo"])
def test_evaluation_and_fine_tuning_change_no_training_state(name):
    common = {"model": normed, "cohort": 2, "rounds": 3, "partition.validation": 0.2}
    bare = Run(name, eval={"every": 0}, **common)
    watched = {"personal_every": 1, "convergence": True}
    busy = Run(name, eval=watched, finetune={"epochs": 1}, **common)
    assert busy.summary["state_sha256"] == bare.summary["state_sha256"]
    for kind in ("payload_down", "payload_up"):
        assert busy.summary["bytes"][kind] == bare.summary["bytes"][kind]
    assert column(busy, "accuracy_before_finetune") == column(bare, "accuracy")
    assert busy.rounds[-1]["personalized_accuracy"] == busy.summary["personalized_accuracy"]


def test_what_a_method_changes_in_evaluation_is_discarded():
    class Meddling(fedrt.FedAvg):
        def serve(self, fed, clients):
            fed.state["served"] = clients
            fed.model = 2 * fed.model
            return {"model": fed.model}

        async def personal(self, device, model):
            device.state["seen"] = model.add_(model)
            return model

    meddling = Run(Meddling, eval={"personal_every": 1})
    assert meddling.summary["state_sha256"] == Run("fedavg").summary["state_sha256"]


def test_a_personal_model_is_exported_by_python_and_by_the_command(tmp_path):
    settings = {"algorithm": "ditto", "model": "linear", "clients": 3, "rounds": 1, "workers": 0}
    settings |= {"local.steps": 4, "finetune.epochs": 1, "engine.threads": 1}
    fedrt.run(out=tmp_path / "run", quiet=True, **settings)
    result = fedrt.load(tmp_path / "run")
    export_command([str(result.folder), "client=1", f"out={tmp_path / 'one.safetensors'}"])
    module = result.model()
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "one.safetensors"))
    assert_same(module, result.personal_model(1))
    assert_differ(module, result.personal_model(2))
    data = result._job.dataset
    inputs = torch.tensor(data.test.inputs) * data.scale[0] + data.shift[0]
    expected = accuracy(module, inputs, torch.tensor(data.test.labels))
    assert result.clients[1]["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cohort", "rounds", "expected"), [(10, 100, 10), (4, 100, 4), (100, 30, 3), (10, 5, 1)]
)
def test_the_default_window_is_the_cohort_but_spares_the_early_rounds(cohort, rounds, expected):
    assert window(None, cohort, rounds) == expected
