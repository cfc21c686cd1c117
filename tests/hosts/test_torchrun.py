import ipaddress
import os
import signal
import time

import psutil
import pytest

import fedrt
from tests.hosts.jobs import (
    MODULE,
    ROUNDS,
    alive,
    free_port,
    on_one_host,
    records,
    summary,
    until,
)

# Far below any timeout that could end a rank instead, and far above a loaded machine's delay.
PROMPTLY = 10


def test_a_restarted_job_finds_its_folder_and_reaches_the_unbroken_state(
    launch, host, first_host, unbroken
):
    saved = first_host / "unbroken" / "config.toml"
    (host / "hold-client-3").touch()
    job = launch(on_one_host(3, "run", saved, entry=MODULE, options=["--max-restarts=1"]), host)
    job.reach("client-3")[2].kill()
    (host / "hold-client-3").unlink()
    assert job.wait() == 0
    (folder,) = (host / "runs").iterdir()
    assert summary(folder)["state_sha256"] == unbroken
    assert [record["round"] for record in records(folder)] == list(range(1, ROUNDS + 1))
    assert "Going on from the checkpoint of round 2." in job.output
    assert [seat["trains"] for seat in summary(folder)["placement"]["seats"]] == [False, True, True]


def test_a_restart_that_finds_no_folder_does_not_start_anew(launch, host):
    (host / "hold-client-2").touch()
    job = launch(on_one_host(2, "run", "job.toml", "out=run", options=["--max-restarts=1"]), host)
    ranks = job.reach("client-2")
    (host / "run").rename(host / "elsewhere")
    ranks[1].kill()
    (host / "hold-client-2").unlink()
    assert job.wait() != 0
    assert "does not find the run in run on " in job.messages[-1]
    assert not (host / "run").exists()


def test_a_later_launch_with_the_same_run_id_starts_its_own_folder(launch, host, unbroken):
    for _ in range(2):
        job = launch(on_one_host(1, "run", "job.toml", options=["--rdzv-id=same"]), host)
        assert job.wait() == 0
        assert "coordinator and worker" in job.output
    states = [summary(folder)["state_sha256"] for folder in (host / "runs").iterdir()]
    assert states == [unbroken, unbroken]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("ronuds=2", "Did you mean 'rounds'?"),
        ("data.path=missing.npz", "missing.npz"),
        # Only the coordinator can see this one.
        ("out=job.toml", "job.toml exists, and is never overwritten."),
    ],
)
def test_bad_input_is_said_once(launch, host, word, message):
    job = launch(on_one_host(3, "run", "job.toml", word), host)
    assert job.wait() != 0
    (said,) = job.messages
    assert message in said
    assert "InputError" not in job.output
    assert not (host / "runs").exists()


def test_an_exception_in_a_plugin_is_shown_once_with_its_place(launch, host):
    for client in range(6):
        (host / f"fail-2-{client}").touch()
    job = launch(on_one_host(3, "run", "job.toml"), host)
    assert job.wait() != 0
    (said,) = job.messages
    assert said.startswith("fedrt: Round 2 failed on client ")
    assert job.output.count("ZeroDivisionError: the method's own fault") == 1
    assert 'plugin.py", line' in job.output


@pytest.mark.parametrize(
    ("number", "place", "entry"),
    [(signal.SIGINT, "server-3", {}), (signal.SIGTERM, "client-3", {"entry": MODULE})],
)
def test_a_signal_prints_the_command_that_resumes(launch, host, unbroken, number, place, entry):
    (host / f"hold-{place}").touch()
    job = launch(on_one_host(2, "run", "job.toml", "out=my run", **entry), host)
    ranks = job.reach(place)
    os.kill(job.process.pid, number)
    until(lambda: not any(map(alive, ranks)), PROMPTLY)
    assert job.wait() != 0
    assert job.messages == ["fedrt: Interrupted. To go on: fedrt resume 'my run'"]

    (host / f"hold-{place}").unlink()
    assert launch(on_one_host(4, "resume", "my run"), host).wait() == 0
    assert summary(host / "my run")["state_sha256"] == unbroken


def test_every_rank_ends_with_the_coordinator(launch, host):
    (host / "hold-client-2").touch()
    job = launch(on_one_host(3, "run", "job.toml"), host)
    coordinator, *workers = job.reach("client-2")
    # With torchrun stopped, the workers have to notice by themselves.
    os.kill(job.process.pid, signal.SIGSTOP)
    coordinator.kill()
    until(lambda: not any(map(alive, workers)), PROMPTLY)


@pytest.mark.parametrize("moment", ["importing", "training"])
def test_every_rank_ends_with_torchrun(launch, host, moment):
    (host / "hold-client-2").touch()
    job = launch(on_one_host(2, "run", "job.toml", entry=MODULE), host)
    if moment == "importing":
        ranks = until(lambda: len(found := job.ranks()) == 2 and found)
        for rank in ranks:
            until(lambda rank=rank: any("libtorch" in own.path for own in rank.memory_maps()))
    else:
        ranks = job.reach("client-2")
    job.process.kill()
    until(lambda: not any(map(alive, ranks)), PROMPTLY)


def test_heartbeats_tell_a_frozen_rank_from_a_busy_one(launch, host):
    (host / "hold-client-2").touch()
    words = "run", "job.toml", "out=run", "faults.timeout=1"
    job = launch(on_one_host(3, *words), host)
    ranks = job.reach("client-2")
    time.sleep(2.5)
    assert all(map(alive, ranks))
    ranks[2].suspend()
    until(lambda: job.messages)
    # torchrun would wait half a minute for it.
    ranks[2].kill()
    assert job.wait() != 0
    assert job.messages == ["fedrt: Rank 2 died or stopped answering. To go on: fedrt resume run"]


def test_on_one_host_all_that_the_ranks_open_is_on_loopback(launch, host):
    (host / "hold-server-2").touch()
    job = launch(on_one_host(3, "run", "job.toml", "metrics.port=0"), host)
    ranks = job.reach("server-2")

    def listeners(process):
        found = process.net_connections()
        return {own.laddr for own in found if own.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}

    # A forked rank inherits the listener of torchrun's own store.
    ours = [listeners(rank) - listeners(psutil.Process(job.process.pid)) for rank in ranks]
    # Gloo on every rank; the control channel and the metrics on the coordinator.
    assert list(map(len, ours)) == [3, 1, 1]
    assert all(ipaddress.ip_address(own.ip).is_loopback for own in set.union(*ours))


def test_ranks_from_another_launcher_need_only_the_standard_variables(launch, host, unbroken):
    def rank():
        fedrt.run("job.toml", out="first")
        fedrt.run("job.toml", out="second")

    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [launch(rank, host, common | {"RANK": str(number)}) for number in range(2)]
    assert [own.wait() for own in ranks] == [0, 0]
    for out in ("first", "second"):
        assert summary(host / out)["state_sha256"] == unbroken
