"""Holders are real processes, which may take themselves for another node's."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import fedrt
from fedrt.base import locks
from fedrt.base.errors import InputError, RunError
from fedrt.results.folder import RunFolder
from fedrt.studies.shards import Shard
from tests.support import constant_clients, until

LEASE_SECONDS = 1.5
HOLDER = f"""
import fcntl, os, pathlib, socket, sys, warnings

warnings.simplefilter("ignore", DeprecationWarning)

path, code, node, repeatable = sys.argv[1:]

def missing(*_):
    raise OSError(int(code), "no flock")

fcntl.flock = missing if int(code) else fcntl.flock
socket.gethostname = (lambda: node) if node else socket.gethostname
from fedrt.base import locks

locks.LEASE_SECONDS = {LEASE_SECONDS}
with locks.hold(pathlib.Path(path), "writing", repeatable=bool(repeatable)) as held:
    if not os.fork():
        # A worker, which outlives its launcher.
        os.read(int(os.environ["UNTIL_THE_END"]), 1)
        os._exit(0)
    print("holding", flush=True)
    input()
    print(held(), flush=True)
"""


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.fixture
def flock_fails(monkeypatch):
    def fail_with(code):
        def missing(*_):
            raise OSError(code, "no flock")

        if code:
            monkeypatch.setattr(fcntl, "flock", missing)

    return fail_with


@pytest.fixture
def holder():
    started, (end, ending) = [], os.pipe()

    def start(path, code=errno.ENOSYS, node="another-node", repeatable=""):
        process = subprocess.Popen(
            [sys.executable, "-c", HOLDER, path, str(code), node, repeatable],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            text=True,
            pass_fds=[end],
            env=os.environ | {"UNTIL_THE_END": str(end)},
        )
        started.append(process)
        assert process.stdout.readline() == "holding\n"
        return process

    yield start
    os.close(ending)
    os.close(end)
    for process in started:
        process.kill()
        process.communicate()


def kill(process):
    process.kill()
    process.wait()


def let_go(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline().strip()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (0, 0),
        (0, errno.ENOSYS),
        (errno.ENOSYS, 0),
        *((code, code) for code in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)),
    ],
)
def test_two_live_writers_are_kept_apart(tmp_path, holder, flock_fails, theirs, ours):
    other = holder(tmp_path / ".lock", theirs)
    flock_fails(ours)
    refused = pytest.raises(InputError, match=f"Another process .* the lock {tmp_path}/.lock")
    with refused, RunFolder(tmp_path).lock():
        pass
    assert let_go(other) == "True"
    other.wait()
    with RunFolder(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize("code", [0, errno.ENOSYS])
def test_a_run_that_was_killed_on_another_node_resumes(train, holder, flock_fails, code):
    flock_fails(code)
    folder = train(**constant_clients(1, 1)).folder
    kill(holder(folder / ".lock", code))
    data = {key: constant_clients(1, 1)[key] for key in ("data", "model")}
    assert len(fedrt.resume(folder, rounds=2, quiet=True, **data).rounds) == 2


def test_a_holder_that_died_on_this_node_is_not_waited_for(tmp_path, holder, monkeypatch):
    kill(holder(tmp_path / ".lock", 0, node=""))
    # Under another term than the holder's, its lease cannot simply run out.
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3600.0)
    with RunFolder.create(tmp_path, "").lock():
        pass


def test_a_lease_that_was_never_signed_runs_out(tmp_path):
    (tmp_path / ".lock.lease").touch()
    with RunFolder(tmp_path).lock():
        pass


@pytest.mark.parametrize("code", [0, errno.ENOSYS])
def test_long_work_is_waited_for_by_name(tmp_path, holder, flock_fails, monkeypatch, code):
    said = []
    monkeypatch.setattr(locks, "_say", said.append)
    monkeypatch.setattr(locks, "QUIET_SECONDS", 1.5 * LEASE_SECONDS)
    other = holder(tmp_path / "a.lock", code)
    flock_fails(code)

    def wait():
        with locks.hold(tmp_path / "a.lock", "decoding", 600) as held:
            return held()

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait)
        until(lambda: said or waiting.done())
        assert (let_go(other), waiting.result()) == ("True", True)
    name = "a.lock.lease" if code else "a.lock"
    assert said == [f"Waiting for the lock {tmp_path / name}, whose holder is decoding."]


def test_no_wait_is_for_ever(tmp_path, holder):
    holder(tmp_path / "a.lock", 0).send_signal(signal.SIGSTOP)
    with pytest.raises(InputError, match=r"a\.lock\."), locks.hold(tmp_path / "a.lock", "", 0.3):
        pass


def test_a_suspended_writer_that_lost_its_lease_stops(tmp_path, holder):
    other = holder(tmp_path / ".lock")
    other.send_signal(signal.SIGSTOP)
    with RunFolder(tmp_path).lock() as held:
        other.send_signal(signal.SIGCONT)
        assert (other.wait(60), held()) == (-signal.SIGTERM, True)
    assert f"Lost the lock {tmp_path}/.lock.lease" in other.stderr.readline()


def test_repeatable_work_only_learns_of_its_loss(tmp_path, holder):
    other = holder(tmp_path / ".lock", repeatable="yes")
    other.send_signal(signal.SIGSTOP)
    with RunFolder(tmp_path).lock() as held:
        other.send_signal(signal.SIGCONT)
        assert (let_go(other), other.wait(60), held()) == ("False", 0, True)


def test_a_refused_run_leaves_the_holders_files(tmp_path, train, holder):
    (out := tmp_path / "out").mkdir()
    holder(out / ".lock", 0)
    with pytest.raises(InputError, match="Another process"):
        train(out=out, **constant_clients(1, 1))
    assert sorted(path.name for path in out.iterdir()) == [".lock", ".lock.lease"]


def test_shards_see_each_other_without_flock(tmp_path, holder, flock_fails):
    other = holder(tmp_path / ".lock.0of2")
    flock_fails(errno.ENOSYS)
    Shard(1, 2).refuse_other_divisions(RunFolder(tmp_path))
    with pytest.raises(InputError, match=r"\.lock\.0of2"):
        Shard(1, 3).refuse_other_divisions(RunFolder(tmp_path))
    kill(other)
    Shard().refuse_other_divisions(RunFolder(tmp_path))


def test_a_lock_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / ".lock").mkdir()
    refused = pytest.raises(InputError, match=f"Cannot write the lock {tmp_path}/.lock")
    with refused, RunFolder(tmp_path).lock():
        pass


def test_a_run_that_wakes_without_its_lease_writes_nothing_more(tmp_path, train, monkeypatch):
    # The heartbeat is too slow to be what stops it.
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3000)
    folder, now = tmp_path / "run", time.time

    def sleep_through_a_takeover(record):
        (folder / ".lock.lease").unlink()
        monkeypatch.setattr(locks, "time", SimpleNamespace(time=lambda: now() + 3000))

    with pytest.raises(RunError, match=r"Lost the lock .*\.lock\.lease"):
        train(out=folder, rounds=3, checkpoint={"every": 1}, on_round=sleep_through_a_takeover)
    assert len(fedrt.load(folder).rounds) == 1
