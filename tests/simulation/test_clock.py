import codecs
import time

import pytest
import torch

import fedrt
from fedrt import FedAvg, InputError, Mean, RunError
from fedrt.algorithms.fedbuff import FedBuff
from fedrt.engine.engine import Engine
from fedrt.simulation import profiles
from fedrt.simulation.devices import Fleet, Timed
from tests.runtime.test_checkpoints import stop_after
from tests.support import Add, Vector, constant_clients, final, hashes, without_costs

ONE_STEP = {"epochs": 1, "batch_size": 1}


@pytest.fixture
def table(tmp_path):
    def table(text, **options):
        (tmp_path / "Devices.csv").write_text(text)
        return {"name": str(tmp_path / "Devices.csv"), **options}

    return table


class Numbered(FedAvg):
    """Each step of client i adds i + 1."""

    async def train(self, device, model):
        device.state["visits"] = device.state.get("visits", 0) + 1
        return await device.train(model, Add(torch.tensor(device.id + 1.0)))


def test_a_million_bytes_over_8_mbit_take_one_second(train, table):
    settings = constant_clients(1) | {"model": lambda: Vector(250_000), "rounds": 2}
    result = train(devices=table("step_seconds,up_mbit_per_s\n0,8"), **settings)
    assert result.rounds[0]["bytes"]["payload_up"] == 1_000_000
    assert [record["simulated_seconds"] for record in result.rounds] == [1, 2]
    assert result.summary["simulated_seconds"] == 2


def test_a_round_lasts_as_long_as_its_slowest_device(train, table):
    text = "step_seconds,down_mbit_per_s,latency_seconds\n1,1,0\n2,0.000032,0.25"
    # The second device has 3 steps of 2 s, 4 bytes at 32 bit/s, and its latency twice.
    result = train(devices=table(text), local=ONE_STEP, **constant_clients(5, 3))
    assert result.rounds[0]["simulated_seconds"] == pytest.approx(6 + 1 + 0.5)


def test_the_clock_alone_changes_no_result(train):
    settings = {"model": "linear", "rounds": 2, "cohort": 4}
    assert hashes(train(devices="phones", **settings)) == hashes(train(**settings))


def test_late_work_is_discarded_and_booked(train, table):
    devices = table("step_seconds\n1\n5\n2", deadline_seconds=2)
    result = train(algorithm=Numbered, devices=devices, local=ONE_STEP, **constant_clients(1, 1, 1))
    (record,) = result.rounds
    assert (final(result).item(), record["simulated_seconds"], record["discarded"]) == (2, 2, [1])
    assert (record["bytes"]["discarded"], record["bytes"]["payload_up"]) == (8, 12)
    with result._restored() as coordinator:
        assert [key.number for key in coordinator.store.keys("client")] == [0, 2]


def test_partial_work_takes_the_steps_that_fit_in_one_stack(train, table, monkeypatch):
    stacks, original = [], Engine.train

    def watched(engine, trainings):
        stacks.append(len({training.kind for training in trainings}))
        return original(engine, trainings)

    monkeypatch.setattr(Engine, "train", watched)
    devices = table("step_seconds\n0.5\n2", deadline_seconds=7, partial=True)
    result = train(algorithm=Numbered, devices=devices, local=ONE_STEP, **constant_clients(10, 10))
    assert final(result).item() == (10 * 1 + 3 * 2) / 2
    assert (result.rounds[0]["simulated_seconds"], result.rounds[0]["discarded"]) == (6, [])
    assert max(stacks) == 1


def test_partial_work_allows_for_an_upload_that_is_not_compressed(train, table):
    # 2,000 bytes down and 4,000 up take 6 s at 8 kbit/s, which leaves time for 4 steps.
    text = "step_seconds,down_mbit_per_s,up_mbit_per_s\n1,0.008,0.008"
    settings = constant_clients(10) | {"model": lambda: Vector(1000), "local": ONE_STEP}
    devices = table(text, deadline_seconds=10, partial=True)
    result = train(devices=devices, compression={"name": "fp16", "direction": "down"}, **settings)
    assert (result.rounds[0]["simulated_seconds"], result.rounds[0]["discarded"]) == (10, [])


def test_overselection_keeps_the_first_to_finish(train, table):
    devices = table("step_seconds\n4\n1\n9\n3", overselect=2)
    settings = constant_clients(1, 1, 1, 1) | {"cohort": 2, "local": ONE_STEP}
    result = train(algorithm=Numbered, devices=devices, **settings)
    (record,) = result.rounds
    assert (final(result).item(), record["simulated_seconds"], record["discarded"]) == (
        3,
        3,
        [0, 2],
    )


def test_absent_devices_are_not_sampled_and_dropouts_send_nothing(train, table):
    devices = table("step_seconds,availability,dropout\n1,0,0\n1,1,1\n1,1,0")
    settings = constant_clients(1, 1, 1) | {"cohort": 2, "rounds": 4, "local": ONE_STEP}
    result = train(algorithm=Numbered, devices=devices, **settings)
    assert [(r["clients"], r["discarded"]) for r in result.rounds] == [([1, 2], [1])] * 4
    assert final(result).item() == 4 * 3
    assert [row["payload_up"] for row in result.clients] == [0, 0, 16]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedbuff"])
@pytest.mark.parametrize("trait", ["availability", "dropout"])
def test_a_round_in_which_nobody_answers_changes_nothing(train, trait, algorithm):
    devices = {"name": "uniform", trait: float(trait == "dropout")}
    method = FedBuff(buffer=1) if algorithm == "fedbuff" else algorithm
    result = train(algorithm=method, devices=devices, **constant_clients(1, 1))
    assert (final(result).item(), result.rounds[0]["train_loss"]) == (0, None)


def test_kinds_and_failures_come_in_their_shares_in_any_population():
    fleet = Fleet(Timed(name="phones", dropout=0.3), seed=0, clients=10**10)
    clients = range(10**10 - 4000, 10**10)
    slowest = sum(fleet.traits(client).step_seconds == 0.15 for client in clients)
    assert slowest / 4000 == pytest.approx(0.1, abs=0.02)
    assert sum(fleet.drops(client, 1) for client in clients) / 4000 == pytest.approx(0.3, abs=0.03)


CLEAN = "name,step_seconds,up_mbit_per_s,share\nold,0.25,1.5,0.7\nnew,0.125,20,0.3\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        f"Our devices,,,\n\n{CLEAN},,,\n".encode(),
        CLEAN.replace("step_seconds", "Step Seconds").replace("0.7", "70%").encode(),
    ],
)
def test_profiles_as_spreadsheets_save_them(tmp_path, data):
    (tmp_path / "devices.csv").write_bytes(data)
    rows = profiles.read(tmp_path / "devices.csv")
    assert [(r.step_seconds, r.up_mbit_per_s, r.share) for r in rows] == [
        (0.25, 1.5, 0.7),
        (0.125, 20, 0.3),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("step_seconds,up_mbps\n1,2", "Did you mean 'up_mbit_per_s'"),
        ("step_seconds,dropout\n1,0\n1,20", "line 3: dropout=20.0 is impossible"),
        ("step_seconds,dropout\nfast,0", "line 2, has 'fast'"),
        ("step_seconds;up_mbit_per_s\n1;1.000", "line 2, has '1.000'"),
        ("step_seconds,up_mbit_per_s\n1,2\n1,", "line 3, has nothing in column 'up_mbit_per_s'"),
        ("step_seconds,dropout\n,0\n1,0", "line 2, has nothing in column 'step_seconds'"),
        ("step_seconds,client\n1,0\n2,0", "two rows for one client"),
        ("step_seconds,client\n1,0", "no row for client 1"),
        ("step_seconds,share\n1,1\n2,", "needs a share in every row"),
        ("name,step_seconds,notes\nold,1,\nnew,2,dear\nTotal,3,", "line 4, sums up"),
        ("", "has no column step_seconds"),
    ],
)
def test_bad_profiles_are_refused_with_the_place(train, table, text, complaint):
    with pytest.raises(InputError, match=complaint):
        train(devices=table(text), **constant_clients(1, 1))


def test_a_wholly_empty_column_and_a_row_for_all_other_clients_are_read(table):
    path = table("step_seconds,dropout,client,share\n1,,0,\n2,,,1")["name"]
    fleet = Fleet(Timed(name=path), seed=0, clients=2)
    assert [(own.step_seconds, own.dropout) for own in map(fleet.traits, (0, 1))] == [
        (1, None),
        (2, None),
    ]


class Buffered(FedBuff):
    """Client i adds i + 1. The device that is quick in simulated time is slow in real time."""

    async def client(self, device, model):
        await device.train(model)
        time.sleep(0.05 * (device.id == 0))
        return {"update": Mean(model.zeros() + device.id + 1)}


def test_devices_of_3_and_10_seconds_with_a_buffer_of_one(train, table):
    settings = constant_clients(1, 1) | {"rounds": 4, "local": ONE_STEP}
    result = train(algorithm=Buffered(buffer=1), devices=table("step_seconds\n3\n10"), **settings)
    assert [record["simulated_seconds"] for record in result.rounds] == [3, 6, 9, 10]
    assert [record["arrivals"][0]["staleness"] for record in result.rounds] == [0, 0, 0, 3]
    assert final(result).item() == 1 + 1 + 1 + 2 * (1 + 3) ** -0.5


def test_fedasync_mixes_in_each_model_by_its_staleness(train, table):
    # Loss (w - 1)², lr 0.25 and one step take w to (w + 1) / 2.
    settings = constant_clients(1, 1) | {"rounds": 4, "local": ONE_STEP | {"lr": 0.25}}
    result = train(algorithm="fedasync", devices=table("step_seconds\n3\n10"), **settings)
    w = 0
    for _ in range(3):
        w = 0.4 * w + 0.6 * (w + 1) / 2
    assert final(result).item() == pytest.approx(0.7 * w + 0.3 * 0.5)


@pytest.mark.parametrize("concurrency", [5, 20])
def test_a_buffer_of_ten_stacks_repeats_and_resumes(train, tmp_path, monkeypatch, concurrency):
    method = {"name": "fedbuff", "buffer": 10, "concurrency": concurrency}
    settings = {"algorithm": method, "model": "linear", "clients": 40, "rounds": 4}
    settings |= {"devices": {"name": "phones", "dropout": 0.1}, "compression": "qsgd"}
    settings |= {"engine": {"stack": 5}, "checkpoint": {"every": 1}}
    sizes, original = [], Engine.train
    monkeypatch.setattr(Engine, "train", lambda e, own: sizes.append(len(own)) or original(e, own))
    result = train(**settings)
    assert sum(sizes) / sum(map(bool, sizes)) > 2
    assert [(r["model_version"], len(r["arrivals"])) for r in result.rounds] == [
        (n, 10) for n in (1, 2, 3, 4)
    ]
    assert result.rounds[-1]["accuracy"] > 60
    times = [own["seconds"] for record in result.rounds for own in record["arrivals"]]
    assert times == sorted(times)

    with pytest.raises(RunError):
        train(out=tmp_path / "out", on_round=stop_after(2), **settings)
    resumed = fedrt.resume(tmp_path / "out", workers=2, quiet=True)
    assert hashes(resumed) == hashes(result)
    assert without_costs(resumed.rounds) == without_costs(result.rounds)
