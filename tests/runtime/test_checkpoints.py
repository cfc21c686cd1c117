import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedrt
from fedrt import InputError, RunError
from fedrt.algorithms.fedprox import FedProx
from fedrt.results.folder import RunFolder
from fedrt.runtime.checkpoints import Checkpoints
from fedrt.runtime.store import Key, Store
from fedrt.transport.packing import Packet
from tests.runtime.test_faults import STATEFUL
from tests.support import hashes, without_costs


def stop_after(round):
    def on_round(record):
        assert record["round"] < round

    return on_round


@pytest.mark.parametrize("every", [0, 1, 2])
def test_resuming_on_other_workers_gives_the_same_bits(train, tmp_path, every):
    settings = STATEFUL | {"checkpoint": {"every": every}}
    with pytest.raises(RunError):
        train(out=tmp_path / "out", on_round=stop_after(3), **settings)
    with pytest.raises(InputError, match=r"is unfinished. To go on: fedrt resume"):
        fedrt.load(tmp_path / "out").summary  # noqa: B018
    resumed, unbroken = fedrt.resume(tmp_path / "out", workers=3, quiet=True), train(**settings)
    assert hashes(resumed) == hashes(unbroken)
    assert without_costs(resumed.rounds) == without_costs(unbroken.rounds)


def test_a_finished_run_is_extended_but_not_shortened_or_changed(train):
    folder = train(**STATEFUL | {"rounds": 3}).folder
    with pytest.raises(InputError, match="has done 3 rounds"):
        fedrt.resume(folder, rounds=2)
    with pytest.raises(InputError, match=r"cannot go on with another local.lr"):
        fedrt.resume(folder, local={"lr": 1})
    assert fedrt.load(folder).summary["rounds"] == 3
    assert hashes(fedrt.resume(folder, rounds=5, quiet=True)) == hashes(train(**STATEFUL))


def test_a_run_whose_schedule_depends_on_its_length_keeps_its_past(train):
    settings = STATEFUL | {"rounds": 3, "local": {"schedule": "cosine"}}
    with pytest.raises(InputError, match=r"local.schedule"):
        fedrt.resume(train(**settings).folder, rounds=5)


def test_changed_data_or_code_is_refused_unless_forced(train, tmp_path):
    plugin, data = tmp_path / "mine.py", tmp_path / "data.npz"
    plugin.write_text("from fedrt import FedAvg\nclass Mine(FedAvg): ...\n")
    inputs, labels = np.random.default_rng(0).random((60, 3), np.float32), np.arange(60) % 2
    np.savez(data, x=inputs, y=labels)
    folder = train(algorithm=f"{plugin}:Mine", data={"path": str(data)}, rounds=1).folder

    np.savez(data, x=inputs + 1, y=labels)
    with pytest.raises(InputError, match="has changed: the data\\. "):
        fedrt.resume(folder, rounds=2)
    plugin.write_text(plugin.read_text() + "# edited\n")
    with pytest.raises(InputError, match=r"the data, the code in mine.py.*force=true"):
        fedrt.resume(folder, rounds=2)
    assert len(fedrt.load(folder).rounds) == fedrt.load(folder).config["rounds"] == 1
    assert len(fedrt.resume(folder, rounds=2, force=True, quiet=True).rounds) == 2


def test_two_processes_cannot_write_one_folder(train):
    folder = train(**STATEFUL | {"rounds": 1}).folder
    with RunFolder(folder).lock(), pytest.raises(InputError, match="Another process is writing"):
        fedrt.resume(folder, rounds=2)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + b"?" + b[100:]]
)
@pytest.mark.parametrize("rounds", [1, 2, 3, 4])
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(train, capsys, rounds, damage):
    folder = train(**STATEFUL | {"rounds": rounds}).folder
    newest = max((folder / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    assert hashes(fedrt.resume(folder, rounds=5)) == hashes(train(**STATEFUL))
    printed = capsys.readouterr().out
    assert f"{newest} is damaged" in printed
    assert f"from the checkpoint of round {rounds - 1}" in printed


def test_a_checkpoint_costs_what_changed(tmp_path):
    store, saved = Store(tmp_path / "spill", 10**9), Checkpoints(tmp_path)
    for client in range(100):
        store.put(Key("client", client), Packet("state", torch.zeros(1000, dtype=torch.uint8)))
    saved.save(store, 0)
    store.put(Key("client", 3), Packet("state", torch.ones(1000, dtype=torch.uint8)))
    saved.save(store, 1)
    full, changes = (path.stat().st_size for path in sorted(saved.folder.iterdir()))
    assert full > 100_000
    assert 1000 < changes < 1100


@given(
    st.lists(st.dictionaries(st.integers(0, 6), st.binary(max_size=300)), min_size=1, max_size=12),
    st.sampled_from([0, 700, 10**6]),
)
def test_store_and_checkpoints_behave_as_a_dict(rounds, capacity):
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected = Path(scratch), {}
        store, saved = Store(folder / "spill", capacity), Checkpoints(folder)
        for round, changes in enumerate(rounds):
            for client, data in changes.items():
                store.put(Key("client", client), Packet(round, torch.tensor(list(data)).byte()))
                expected[client] = round, data
            saved.save(store, round)
        restored = Store(folder / "other", capacity)
        assert Checkpoints(folder).restore(restored) == len(rounds) - 1
        for own in (store, restored):
            packets = {key.number: own.get(key) for key in own.keys("client")}
            assert {
                c: (p.header, p.buffer.numpy().tobytes()) for c, p in packets.items()
            } == expected
            own.close()


@given(st.binary(max_size=200))
def test_no_stray_file_is_taken_for_a_checkpoint(data):
    with tempfile.TemporaryDirectory() as scratch:
        saved = Checkpoints(Path(scratch))
        saved.folder.mkdir()
        (saved.folder / "000001.ckpt").write_bytes(b"fedrt checkpoint 1\n" + data)
        assert saved.restore(Store(Path(scratch, "spill"), 1000)) is None
        assert saved.damaged == [saved.folder / "000001.ckpt"]


@pytest.mark.parametrize("fixture", sorted((Path(__file__).parent / "formats").glob("v*")))
def test_a_folder_of_each_format_opens_and_resumes(tmp_path, fixture):
    """Each was made by `fedrt run FOLDER/config.toml`. Never make one again."""
    old = fedrt.load(shutil.copytree(fixture, tmp_path / "old"))
    summary, records = old.summary, old.rounds
    assert (summary["rounds"], len(records), len(old.clients)) == (2, 2, 3)
    assert old.model() is not None
    # With no round to add, the restored state is written out again as it was.
    assert hashes(fedrt.resume(old.folder, quiet=True)) == hashes(old)
    longer = fedrt.resume(old.folder, rounds=3, quiet=True)
    assert longer.rounds[:2] == records
    # Another processor may round differently.
    fresh = fedrt.run(old.folder / "config.toml", out=tmp_path / "fresh", quiet=True)
    torch.testing.assert_close(longer.model().state_dict(), fresh.model().state_dict())


def test_a_resumed_run_keeps_its_devices_and_its_method(train):
    folder = train(model="linear", rounds=1, devices="phones").folder
    for change in ({"devices": "silos"}, {"devices.dropout": 0.5}, {"algorithm": FedProx}):
        with pytest.raises(InputError, match=f"another {next(iter(change))}"):
            fedrt.resume(folder, rounds=2, **change)


def test_without_a_checkpoint_results_are_replaced_only_by_the_same(train):
    first = train(model="linear", rounds=3, checkpoint={"every": 0})
    expected = hashes(first)
    with pytest.raises(InputError, match=r"no checkpoint.*changed: rounds"):
        fedrt.resume(first.folder, rounds=2)
    assert len(fedrt.load(first.folder).rounds) == 3
    assert hashes(fedrt.resume(first.folder, quiet=True)) == expected


def test_an_extended_run_averages_the_rounds_that_an_unbroken_one_tests(train):
    settings = {"model": "linear", "eval": {"every": 0, "window": 2}}
    extended = fedrt.resume(train(rounds=2, **settings).folder, rounds=3, quiet=True)
    first, second, third = (record["accuracy"] for record in extended.rounds)
    assert first != (second + third) / 2 == extended.summary["global_accuracy"]


def stored(tmp_path, name):
    return fedrt.load(shutil.copytree(Path(__file__).parent / "formats" / name, tmp_path / "old"))


def test_a_run_of_format_1_keeps_its_settings_and_its_costs_stay_unknown(tmp_path):
    old = stored(tmp_path, "v1-clock")
    assert old.summary["client_flops"] is old.summary["split_sha256"] is None
    first, second = (record["simulated_seconds"] for record in old.rounds)
    longer = fedrt.resume(old.folder, rounds=3, quiet=True)
    assert longer.config["partition"]["local_test"] == "by_class"
    assert longer.rounds[2]["simulated_seconds"] - second == pytest.approx(first)
    assert [bool(record["client_flops"]) for record in longer.rounds] == [False, False, True]
    assert longer.summary["client_flops"] is None


def test_a_private_run_of_format_1_becomes_a_simulation_with_the_same_noise(tmp_path):
    old = stored(tmp_path, "v1-private")
    assert (old.config["privacy"]["seed"], old.summary["noise"]) == (5, "public")
    again = fedrt.run(old.folder / "config.toml", out=tmp_path / "again", quiet=True)
    torch.testing.assert_close(again.model().state_dict(), old.model().state_dict())


def test_downloads_in_flight_in_format_1_are_booked_when_they_are_answered(tmp_path):
    longer = fedrt.resume(stored(tmp_path, "v1-asynchronous").folder, rounds=9, quiet=True)
    fresh = fedrt.run(longer.folder / "config.toml", out=tmp_path / "fresh", quiet=True)
    assert longer.summary["bytes"]["payload_down"] == fresh.summary["bytes"]["payload_down"]
