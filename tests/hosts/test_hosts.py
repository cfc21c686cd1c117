import contextlib

import pytest
import torch

import fedrt
from tests.hosts.jobs import FORKED, ROUNDS, furnish, model, records, summary, torchrun
from tests.hosts.network import network

# Ethernet, IPv4, and TCP with timestamps.
HEADERS = 14 + 20 + 32


class Cluster:
    """Hosts that share no folder. The first runs the coordinator."""

    def __init__(self, net, root, launch):
        self.net, self.launch = net, launch
        self.folders = [furnish(root / f"host{index}") for index in range(len(net.names))]

    def start(self, index, ranks, *words, options=(), static=False, secret="sesame", **environment):
        first, own = self.net.addresses[0], self.net.addresses[index]
        if static:
            meeting = f"--master-addr={first} --master-port=29500 --node-rank={index}"
        else:
            meeting = (
                f"--rdzv-backend=c10d --rdzv-endpoint={first}:29400 --rdzv-id=job "
                f"--local-addr={own} --rdzv-conf=is_host={int(index == 0)}"
            )
        size = f"--nnodes={len(self.folders)}", f"--nproc-per-node={ranks}"
        run = torchrun(*meeting.split(), *size, *options, *FORKED, *words)
        environment["FEDRT_SECRET"] = secret
        return self.launch(run, self.folders[index], environment, self.net.names[index])

    def start_all(self, ranks, *words, **options):
        return [self.start(index, own, *words, **options) for index, own in enumerate(ranks)]


@pytest.fixture
def cluster(tmp_path, launch, unbroken):
    with contextlib.ExitStack() as stack:
        yield lambda hosts: Cluster(stack.enter_context(network(hosts)), tmp_path, launch)


def test_three_hosts_reach_the_unbroken_state_and_count_what_the_interfaces_count(
    cluster, unbroken
):
    hosts = cluster(3)
    first = hosts.folders[0]
    for round in (2, ROUNDS):
        (first / f"hold-server-{round}").touch()
    jobs = hosts.start_all([1, 2, 1], "run", "job.toml", "out=run")
    readings = []
    for round in (2, ROUNDS):
        jobs[0].reach(f"server-{round}")
        readings.append(hosts.net.counters())
        (first / f"hold-server-{round}").unlink()
    assert [job.wait() for job in jobs] == [0, 0, 0]

    assert summary(first / "run")["state_sha256"] == unbroken
    assert [(folder / "run").exists() for folder in hosts.folders] == [True, False, False]
    size, packets = (after - before for before, after in zip(*readings, strict=True))
    counted = [record["bytes"] for record in records(first / "run")[1 : ROUNDS - 1]]
    kernel = sum(own["kernel"] for own in counted)
    assert all(own["state"] for own in counted)
    assert sum(own["tensor"] + own["control"] for own in counted) <= kernel <= size
    # The rest is torchrun's own polling.
    assert size - HEADERS * packets == pytest.approx(kernel, rel=0.01)
    for path in (own for folder in hosts.folders for own in folder.rglob("*") if own.is_file()):
        assert b"sesame" not in path.read_bytes()


def test_pooled_sums_cross_hosts_and_spare_the_coordinator(cluster, first_host):
    hosts = cluster(3)
    words = "run", "job.toml", "out=run", "transfer=pooled"
    assert [job.wait() for job in hosts.start_all([1, 1, 2], *words, static=True)] == [0, 0, 0]
    pooled, plain = hosts.folders[0] / "run", first_host / "unbroken"
    torch.testing.assert_close(model(pooled), model(plain))
    for ours, theirs in zip(records(pooled), records(plain), strict=True):
        traffic = ours["bytes"]
        payload = traffic["payload_down"] + traffic["payload_up"]
        assert payload == theirs["bytes"]["payload_down"] + theirs["bytes"]["payload_up"]
        # One download and one sum, for a cohort of 4.
        assert traffic["tensor"] - traffic["state"] - traffic["evaluation"] == payload / 4
        assert traffic["collective"]


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
def test_transfer_seconds_follow_bytes_over_rate(cluster, transfer):
    hosts, rate = cluster(2), 4_000_000
    hosts.net.limit(rate)
    words = "run", "job.toml", "out=run", "rounds=3", "eval.every=0", f"transfer={transfer}"
    assert [job.wait() for job in hosts.start_all([1, 1], *words, static=True)] == [0, 0]
    ratios = [
        record["seconds"]["transfer"] * rate / record["bytes"]["tensor"]
        for record in records(hosts.folders[0] / "run")[:2]
    ]
    # Wide bounds, because a loaded machine delays both the link and the clock's readings.
    assert max(ratios) > 0.85
    assert min(ratios) < 2


def test_a_lost_host_is_restarted_and_a_run_resumes_from_the_first_host_s_folder(cluster, unbroken):
    hosts = cluster(2)
    first, second = hosts.folders
    (second / "hold-client-2").touch()
    jobs = hosts.start_all([1, 2], "run", "job.toml", "rounds=3", options=["--max-restarts=2"])
    jobs[1].reach("client-2")[0].kill()
    (second / "hold-client-2").unlink()
    assert [job.wait() for job in jobs] == [0, 0]
    assert "Going on from the checkpoint of round 1." in jobs[0].output

    (folder,) = (first / "runs").iterdir()
    words = "resume", folder.relative_to(first), f"rounds={ROUNDS}", "data.path=data.npz"
    assert [job.wait() for job in hosts.start_all([2, 1], *words, static=True)] == [0, 0]
    assert summary(folder)["state_sha256"] == unbroken
    assert not (second / "runs").exists()


def test_both_sides_of_a_cut_link_stop_and_say_so(cluster):
    hosts = cluster(2)
    (hosts.folders[1] / "hold-client-2").touch()
    words = "run", "job.toml", "out=run", "faults.timeout=1"
    jobs = hosts.start_all([1, 1], *words, static=True)
    jobs[1].reach("client-2")
    hosts.net.cut(1)
    assert 0 not in [job.wait() for job in jobs]
    assert jobs[0].messages == [
        "fedrt: Rank 1 died or stopped answering. To go on: fedrt resume run"
    ]
    (said,) = jobs[1].messages
    assert "has ended or stopped answering" in said


def test_a_host_that_differs_is_refused_with_every_difference_named(cluster):
    hosts = cluster(2)
    furnish(hosts.folders[1], seed=1)
    with (hosts.folders[1] / "plugin.py").open("a") as file:
        file.write("Steered.changed = True\n")
    jobs = [
        hosts.start(0, 2, "run", "job.toml", static=True),
        hosts.start(1, 2, "run", "job.toml", "seed=7", static=True, PRETENDED_VERSION="0.0.1"),
    ]
    for job in jobs:
        assert job.wait() != 0
        (said,) = job.messages
        assert said.startswith("fedrt: Rank 2 on ")
        assert said.endswith(
            f" in the data, the split among the clients, the code in plugin.py, "
            "the version of fedrt (0.0.1, not "
            f"{fedrt.__version__}), seed (7, not 0). Give every host the same."
        )
    assert not (hosts.folders[0] / "runs").exists()


@pytest.mark.parametrize("lacking", ["job.toml", "data.npz", "FEDRT_SECRET"])
def test_one_host_s_refusal_is_heard_on_every_host(cluster, lacking):
    hosts = cluster(2)
    (hosts.folders[1] / lacking).unlink(missing_ok=True)
    secret = "wrong" if lacking == "FEDRT_SECRET" else "sesame"
    jobs = [
        hosts.start(0, 1, "run", "job.toml", static=True),
        hosts.start(1, 1, "run", "job.toml", static=True, secret=secret),
    ]
    for job in jobs:
        assert job.wait() != 0
        (said,) = job.messages
        assert lacking in said


@pytest.mark.parametrize("secrets", [("", ""), ("sesame", ""), ("", "sesame")])
def test_several_hosts_need_a_secret(cluster, secrets):
    hosts = cluster(2)
    jobs = [hosts.start(n, 1, "run", "job.toml", static=True, secret=secrets[n]) for n in (0, 1)]
    assert 0 not in [job.wait() for job in jobs]
    assert "export FEDRT_SECRET=" in jobs[secrets.index("")].messages[0]
    assert not (hosts.folders[0] / "runs").exists()
