"""Runs over ten million devices, whose cost and records follow the devices that were seen."""

import tracemalloc

import pytest

import fedrt

POPULATIONS = {
    "synthetic": {"data": {"name": "synthetic", "examples": 40, "iid": True}, "model": "linear"},
    "resample": {"partition": {"name": "resample", "examples": 40, "alpha": 1}, "model": "linear"},
}


def run(out, source=None, **settings):
    usual = {"clients": 10**7, "cohort": 5, "rounds": 3, "eval": {"clients": 20}}
    return fedrt.run(source, **(usual | settings), workers=0, quiet=True, out=out)


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "ditto"])
@pytest.mark.parametrize("name", POPULATIONS)
def test_the_records_hold_only_the_devices_that_were_seen(tmp_path, name, algorithm):
    result = run(tmp_path / "first", algorithm=algorithm, **POPULATIONS[name])
    trained = {client for record in result.rounds for client in record["clients"]}
    counted = result.summary["clients"]
    assert len(trained) == 15
    assert max(trained) > 10**6
    assert (counted["evaluated"], counted["evaluated_subset"]) == (20, True)
    assert counted["never_sampled"] == 10**7 - 15
    assert {row["client"] for row in result.clients if row["rounds"]} == trained
    assert [row["train_size"] for row in result.clients] == [40] * 35
    again = run(tmp_path / "again", result.folder / "config.toml")
    assert again.summary["state_sha256"] == result.summary["state_sha256"]


@pytest.mark.parametrize("name", POPULATIONS)
def test_a_run_allocates_under_a_byte_for_each_device(tmp_path, name):
    run(tmp_path / "imports", clients=100, **POPULATIONS[name])
    tracemalloc.start()
    run(tmp_path / "traced", **POPULATIONS[name])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 / 2


@pytest.mark.parametrize("name", POPULATIONS)
def test_the_model_learns_from_devices_that_it_sees_once(tmp_path, name):
    settings = {"rounds": 20, "local": {"lr": 0.2, "epochs": 2}, "eval": {"clients": 200}}
    summary = run(tmp_path, **POPULATIONS[name], **settings).summary
    assert summary["final_accuracy"] > 60
    # No evaluated device has trained, so theirs is a second estimate of the global accuracy.
    assert summary["personalized_accuracy"] == pytest.approx(summary["final_accuracy"], abs=6)
