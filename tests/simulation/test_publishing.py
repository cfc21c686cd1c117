"""What a private run publishes must tell no more than its epsilon allows."""

import json
import shutil
import stat
import urllib.request
import zlib

import numpy as np
import pytest
import torch

import fedrt
from fedrt import Each, FedAvg, InputError, RunError, Weights
from fedrt.simulation.noise import SecretNoise
from fedrt.simulation.privacy import Gaussian
from tests.hosts.jobs import free_port
from tests.runtime.test_checkpoints import stop_after
from tests.support import Vector, hashes

pytest.importorskip("dp_accounting")

NOISE = {"name": "gaussian", "noise_multiplier": 0.3}
SMALL = {"model": "linear", "clients": 20, "cohort": 10, "rounds": 3, "privacy": NOISE}


def cohorts(result):
    return [record["clients"] for record in result.rounds]


def test_the_configuration_gives_neither_the_noise_nor_the_cohorts(train):
    first = train(**SMALL)
    again = train(first.folder / "config.toml")
    assert hashes(first) != hashes(again)
    assert cohorts(first) != cohorts(again)
    assert first.summary["noise"] == "secret"
    assert stat.S_IMODE(first.folder.stat().st_mode) == 0o700


def test_a_seed_makes_a_simulation_that_repeats_and_says_so(train, capsys):
    settings = SMALL | {"privacy": NOISE | {"seed": 7}}
    first = train(quiet=False, **settings)
    assert hashes(train(first.folder / "config.toml", workers=2)) == hashes(first)
    assert first.summary["noise"] == "public"
    assert "the noise is public" in capsys.readouterr().out
    assert cohorts(train(seed=1, **settings)) != cohorts(first)


def test_the_secret_serves_a_resume_and_ends_with_the_run(train, tmp_path):
    with pytest.raises(RunError):
        train(on_round=stop_after(2), checkpoint={"every": 1}, out=tmp_path / "a", **SMALL)
    secret = json.loads((tmp_path / "a" / "privacy.secret").read_text())["secret"]
    assert len(bytes.fromhex(secret)) == 32
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "b" / "checkpoints")
    first, second = (fedrt.resume(tmp_path / name, quiet=True) for name in "ab")
    assert hashes(first) == hashes(second)
    for path in filter(lambda path: path.is_file(), first.folder.rglob("*")):
        assert not any(own in path.read_bytes() for own in (secret.encode(), bytes.fromhex(secret)))


def test_published_rounds_are_never_trained_again_with_other_noise(train):
    first = train(checkpoint={"every": 0}, **SMALL)
    with pytest.raises(InputError, match="budget twice"):
        fedrt.resume(first.folder, force=True)
    assert hashes(fedrt.load(first.folder)) == hashes(first)


def test_secret_noise_is_standard_normal_and_new_in_every_round_and_block():
    noise = SecretNoise(bytes(32))
    values = noise.normal(1, 2**21).numpy()
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.003)
    assert np.mean(np.abs(values) > 1.959964) == pytest.approx(0.05, abs=0.001)
    for other in (values[2**20 :], noise.normal(2, 2**20), SecretNoise(b"1").normal(1, 2**20)):
        assert abs(np.corrcoef(values[: 2**20], other)[0, 1]) < 0.005


def test_extending_a_run_needs_a_larger_budget(train):
    result = train(**SMALL | {"privacy": {"name": "gaussian", "epsilon": 5}})
    assert result.config["privacy"]["epsilon"] == 5
    with pytest.raises(InputError, match=r"past the budget privacy\.epsilon=5"):
        fedrt.resume(result.folder, rounds=6)
    assert fedrt.load(result.folder).summary["epsilon"] == pytest.approx(5, abs=0.01)
    longer = fedrt.resume(result.folder, rounds=6, quiet=True, privacy={"epsilon": 9})
    assert longer.config["privacy"] == result.config["privacy"] | {"epsilon": 9}
    assert 6 < longer.summary["epsilon"] < 9


@pytest.mark.parametrize(("population", "delta"), [(100, 1e-5), (10**7, 1e-8)])
def test_delta_is_well_below_one_over_the_population(population, delta):
    assert Gaussian(noise_multiplier=1).settled(10, population, 5).delta == pytest.approx(delta)


def test_clipping_holds_for_millions_of_weights():
    update = Weights.of(Vector(25_000_000))
    update.flat.normal_()
    norm = Gaussian(noise_multiplier=1, clip=2).clipped(update).flat.double().norm()
    assert norm == pytest.approx(2, rel=2e-7)


PEEKS = {
    "reply": lambda fed, reply: len(reply.clients),
    "sample": lambda fed, reply: sorted(fed.sample()),
    "member": lambda fed, reply: 3 in fed.sample(),
    "empty": lambda fed, reply: reply.clients == [],
    "record": lambda fed, reply: fed.record(who=reply.clients),
    "size": lambda fed, reply: fed.size(0),
    "clock": lambda fed, reply: fed.seconds,
}


@pytest.mark.parametrize("peek", PEEKS.values(), ids=list(PEEKS))
def test_a_server_that_looks_past_the_release_is_refused_before_round_1(train, tmp_path, peek):
    class Curious(FedAvg):
        def server(self, fed):
            reply = fed.ask(self.client, fed.sample(), model=fed.model)
            if fed.round == 3:
                peek(fed, reply)

    seen = []
    with pytest.raises(InputError, match="cannot protect"):
        train(algorithm=Curious, on_round=seen.append, out=tmp_path / "run", **SMALL)
    assert not seen
    assert not (tmp_path / "run").exists()


class Addressed(FedAvg):
    def server(self, fed):
        fed.ask(self.client, fed.sample(), model=fed.model, own=Each(print))


class Asking(FedAvg):
    def global_model(self, fed):
        return fed.model + fed.ask(self.client, fed.everyone(), model=fed.model)["update"]


class Serving(FedAvg):
    def serve(self, fed, clients):
        return {"model": fed.model * fed.size(clients[0])}


@pytest.mark.parametrize("method", [Addressed, Asking, Serving, "examples/feddyn.py:FedDyn"])
def test_other_ways_to_the_clients_are_shut(train, method):
    with pytest.raises(InputError, match="cannot protect"):
        train(algorithm=method, on_round=pytest.fail, **SMALL)


def test_pending_work_names_nobody(train):
    class Halves(FedAvg):
        def server(self, fed):
            pending = fed.dispatch(self.client, fed.sample(), model=fed.model)
            fed.record(pending=pending)
            fed.model += fed.collect(pending)["update"]

    settings = SMALL | {"privacy": NOISE | {"seed": 1}}
    result = train(algorithm=Halves, **settings)
    assert result.rounds[0]["pending"] == {"round": 1}
    assert hashes(result) == hashes(train(**settings))


@pytest.mark.parametrize("method", ["fedadam", "fedbn", "fedper", "ditto", "lgfedavg"])
def test_methods_that_need_only_the_release_run(train, method):
    settings = SMALL | {"model": "mlp_bn" if method == "fedbn" else "mlp", "cohort": 4}
    settings |= {"algorithm.warmup_rounds": 0} if method == "lgfedavg" else {}
    assert train(algorithm=method, **settings).summary["epsilon"] > 0


def test_reports_and_dashboards_show_nothing_of_the_clients(train, capsys):
    port, scrapes = free_port(), []

    def scrape(record):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            scrapes.append(page.read().decode())

    settings = SMALL | {"devices": "phones", "eval.personal_every": 1, "finetune.epochs": 1}
    result = train(metrics={"port": port}, on_round=scrape, quiet=False, **settings)
    series = {line.split()[0] for line in scrapes[-1].splitlines() if line[0] != "#"}
    score = 'score{kind="global",metric="accuracy"}'
    assert series == {
        f"fedrt_{n}" for n in ("planned_rounds", "round", "test_loss", "accuracy_ratio", score)
    }
    printed = capsys.readouterr().out
    assert not any(word in printed for word in ("  loss", "down", "personalized", "simulated"))

    report = fedrt.report(result.folder, metric="global")
    assert report.clients == []
    shown = {key for own in report.rounds for key, value in own.items() if value is not None}
    assert shown == {"setting", "method", "seed", "round", "accuracy", "test_loss"}
    row = next(own for own in report.rows if own["method"] == "FedAvg")
    assert row["global_accuracy"] == result.summary["global_accuracy"]
    hidden = ("personalized_accuracy", "fairness_std", "bytes", "client_flops", "simulated_seconds")
    assert [row[figure] for figure in (*hidden, "seconds", "bytes_to_target")] == [None] * 7
    page = report.render("html").decode()
    assert not any(title in page for title in ("Per-client", "The partition", "time goes"))


def table(tmp_path, last="7,north,0"):
    rows = [
        f"site{i % 4},{i % 9 + 100 * (i % 4)},{('north', 'south')[i % 3 % 2]},{i % 9 // 5}"
        for i in range(160)
    ]
    path = tmp_path / f"table{zlib.crc32(last.encode())}.csv"
    path.write_text("\n".join(["client,age,region,label", *rows, *[f"lone,{last}"] * 10]))
    return {"data": {"path": path}, "model": "linear", "rounds": 1, "privacy": NOISE}


def test_the_transform_is_the_same_whatever_one_client_holds(train, tmp_path):
    usual, odd = (train(**table(tmp_path, last)) for last in ("7,north,0", "9999,atlantis,1"))
    assert usual.transform == odd.transform
    assert usual.transform["columns"] == [
        {"name": "age", "scale": "client"},
        {"name": "region", "hash_bits": 32},
    ]
    assert (usual.config["data"]["scale"], usual.config["data"]["text"]) == ("client", "hashed")


def test_scores_on_the_clients_own_test_rows_stay_in_the_folder(train, tmp_path, capsys):
    result = train(quiet=False, **table(tmp_path))
    assert result.summary["global_accuracy"] is not None
    assert "%" not in capsys.readouterr().out.partition("round 1/1")[2]
    report = fedrt.report(result.folder)
    assert report.rows[0]["global_accuracy"] is report.rounds[0]["accuracy"] is None
    assert b"site1" not in report.render("html")


@pytest.mark.parametrize(
    ("last", "options", "remedy"),
    [
        ("7,north,0", {"scale": "pooled"}, "data.scale=client"),
        ("7,north,0", {"text": "listed"}, "data.text=hashed"),
        ("7,north,5", {}, "class '5', which one client alone has"),
    ],
)
def test_what_cannot_be_protected_is_refused(train, tmp_path, last, options, remedy):
    settings = table(tmp_path, last)
    settings["data"] |= options
    with pytest.raises(InputError, match=remedy):
        train(**settings)


def test_a_public_list_of_classes_covers_a_rare_one(train, tmp_path):
    settings = table(tmp_path, "7,north,5")
    settings["data"] |= {"classes": [5, 1, 0, 9]}
    result = train(**settings)
    assert result.transform["classes"] == [5, 1, 0, 9]
    assert result.clients[0]["class_counts"] == [8, 0, 0, 0]


@pytest.mark.parametrize("vectors", [False, True])
def test_words_are_hashed_or_come_from_a_whole_public_list(train, tmp_path, vectors):
    rows = [f"site{i % 3},all is {('well', 'bad')[i % 2]} on day {i},{i % 2}" for i in range(30)]
    (tmp_path / "notes.csv").write_text(
        "\n".join(["client,text,label", *rows, "x,so it is rare,1"])
    )
    (tmp_path / "glove.txt").write_text("well 1 0\nunused 0 1\nrare 1 1\n")
    data = {"path": tmp_path / "notes.csv"} | ({"glove": tmp_path / "glove.txt"} if vectors else {})
    result = train(data=data, privacy=NOISE, rounds=1, local={"steps": 1})
    assert result.transform.get("words") == (["well", "unused", "rare"] if vectors else None)
    if not vectors:
        first = result._job.dataset.train.inputs[0, :2].tolist()
        assert first == [zlib.crc32(word) % 20_000 for word in (b"all", b"is")]


def test_tokens_need_a_stated_vocabulary(train):
    data = torch.arange(200).view(50, 4), torch.arange(50) % 2
    with pytest.raises(InputError, match=r"Set data\.vocabulary"):
        train(data=data, privacy=NOISE, clients=2)
