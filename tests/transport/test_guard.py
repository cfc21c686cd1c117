"""Transfers that hang or are refused. Ranks are forked, so they inherit what a test has patched."""

import ctypes
import itertools
import sys
import time

import pytest
import torch.distributed as dist

import fedrt
from fedrt import RunError
from fedrt.base.errors import BackendError, LinkError
from fedrt.transport.guard import Guard
from tests.support import hashes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")
JOB = {"model": "linear", "rounds": 2, "clients": 4, "workers": 2, "transfer": "pooled"}
JOB |= {"local.steps": 1, "engine.stack": 1, "faults.timeout": 0.5}


def hang():
    time.sleep(600)


def sabotage(monkeypatch, name, rank, call, how, marker=None):
    original, calls = getattr(dist, name), itertools.count(1)

    def broken(*args, **kwargs):
        own = dist.get_rank() if dist.is_initialized() else args[4]
        if own == rank and next(calls) == call and not (marker and marker.exists()):
            if marker:
                marker.touch()
            how()
        return original(*args, **kwargs)

    monkeypatch.setattr(dist, name, broken)


@pytest.mark.parametrize(
    ("name", "rank", "call", "message"),
    [
        ("init_process_group", 2, 1, r"connect over gloo to ranks \d and \d"),
        ("new_group", 1, 1, r"connect over gloo to ranks 0 and \d"),
        ("isend", 0, 4, r"(send tensors to rank \d|receive tensors from rank 0)"),
        ("isend", 2, 2, "receive tensors from rank 2"),
        ("broadcast", 1, 2, r"share a download with rank \d"),
        ("reduce", 2, 2, r"sum uploads with rank \d"),
    ],
)
def test_a_hang_ends_and_names_the_ranks(train, monkeypatch, name, rank, call, message):
    sabotage(monkeypatch, name, rank, call, hang)
    with pytest.raises(RunError, match=rf"Rank \d on .* could not {message} in 2 seconds"):
        train(
            **JOB
            | {"faults.restarts": 0, "transfer": "per_client" if name == "isend" else "pooled"}
        )


def test_a_hang_that_holds_the_interpreter_s_lock_ends_too(train, monkeypatch):
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: ctypes.PyDLL(None).sleep(600))
    with pytest.raises(RunError, match=r"Rank \d ended with status 1"):
        train(**JOB | {"faults.restarts": 0})


def test_a_restart_after_a_hang_reaches_the_same_bits(train, monkeypatch, tmp_path, capfd):
    unbroken = train(**JOB)
    sabotage(monkeypatch, "reduce", 2, 3, hang, tmp_path / "once")
    assert hashes(train(**JOB)) == hashes(unbroken)
    assert "Restart 1 of 3" in capfd.readouterr().err


class Slow(fedrt.FedAvg):
    def server(self, fed):
        time.sleep(2.5 * (fed.round == 1))
        super().server(fed)

    async def client(self, device, model):
        time.sleep(2.5 * (device.round == 2 and device.id == 0))
        return await super().client(device, model)


def test_a_busy_server_or_client_has_no_deadline(train):
    assert len(train(algorithm=Slow, **JOB | {"faults.restarts": 0}).rounds) == 2


@pytest.mark.parametrize(("name", "call"), [("irecv", 2), ("broadcast", 2), ("new_group", 1)])
def test_a_misuse_is_no_broken_link_and_is_not_tried_again(train, monkeypatch, capfd, name, call):
    def refuse():
        raise RuntimeError("Expected tensor on cuda:1 but found tensor on cuda:0")

    sabotage(monkeypatch, name, 1, call, refuse)
    with pytest.raises(RunError, match=r"Rank 1 .* refused the call.*found tensor on cuda:0"):
        train(**JOB)
    assert "Restart" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("NCCL error in: x.cpp\nncclRemoteError: A call failed", LinkError),
        ("NCCL Send failed: remote process exited or there was a network error", LinkError),
        ("[gloo/transport/tcp/pair.cc:534] Connection closed by peer", LinkError),
        ("NCCL error in: x.cpp\nncclInvalidUsage: Duplicate GPU detected", BackendError),
        ("NCCL communicator was aborted on rank 0", LinkError),
        ("ncclSystemError: Error while creating shared memory segment", BackendError),
        ("NCCL Recv failed: invalid argument", BackendError),
        ("CUDA error: an illegal memory access was encountered", BackendError),
    ],
)
def test_errors_are_told_apart_by_the_backend_s_words(text, kind):
    guard = Guard(0, 30, print)
    with pytest.raises(kind, match=text.rpartition("\n")[2][-20:]), guard.errors("greet", [1]):
        raise dist.DistBackendError(text)
    guard.close()
