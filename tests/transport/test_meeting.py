import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from fedrt.base.errors import InputError, RunError
from fedrt.transport import meeting as module
from fedrt.transport.meeting import Abandoned, Meeting, address_toward, use_interface_of
from fedrt.transport.signing import SignedStore


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 20)


def meet(store, *secrets):
    with ThreadPoolExecutor(len(secrets)) as threads:
        join = lambda rank: Meeting(store, rank, len(secrets), secrets[rank])  # noqa: E731
        return list(threads.map(join, range(len(secrets))))


def test_every_rank_gets_every_value_and_the_store_never_gets_the_secret(tmp_path):
    meetings = meet(dist.FileStore(str(tmp_path / "store"), -1), *["sesame"] * 3)
    with ThreadPoolExecutor(3) as threads:
        shared = list(threads.map(lambda own: own.share("square", own.rank**2), meetings))
    assert shared == [[0, 1, 4]] * 3
    written = (tmp_path / "store").read_bytes()
    assert b"square" in written
    assert b"sesame" not in written


def test_a_new_attempt_sees_nothing_of_a_dead_one():
    store = dist.HashStore()
    _, dead = meet(store, "", "")
    dead.post("key", "old")
    dead.withdraw(InputError("old"))
    first, second = meet(store, "", "")
    assert not first.store.check(["key/1"])
    assert not first.store.check(["withdrawn"])
    second.post("key", "new")
    assert first.read("key", 1) == "new"


@pytest.mark.parametrize("secrets", [("sesame", "Sesame"), ("sesame", ""), ("", "sesame")])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_wrong_secret_is_refused_both_ways(secrets, rank):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        joining = [threads.submit(Meeting, store, own, 2, secrets[own]) for own in range(2)]
    with pytest.raises(InputError, match="does not hold the same FEDRT_SECRET") as caught:
        joining[rank].result()
    assert "sesame" not in str(caught.value).lower()


def test_on_one_host_the_ranks_make_a_secret_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = dist.HashStore()
    first, second = meet(store, "", "")
    second.post("key", "public")
    assert first.read("key", 1) == "public"
    assert not list(tmp_path.iterdir())
    # What a rank signs who knows the attempt, and takes the secret to be empty.
    attempt = store.get(f"fedrt/answer/{store.get('fedrt/greeting/1').hex()}").decode()
    SignedStore(store, attempt, "").set("key/1", '"other"')
    with pytest.raises(InputError, match="stranger"):
        first.read("key", 1)


def test_a_secret_that_others_can_read_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with module._handing_out("attempt") as secret:
        assert module._handed_out("attempt") == secret
        next(tmp_path.iterdir()).chmod(0o644)
        assert module._handed_out("attempt") != secret


def test_a_value_holds_only_as_it_was_posted_and_where():
    store = dist.HashStore()
    _, earlier, _ = meet(store, *["sesame"] * 3)
    first, second, third = meet(store, *["sesame"] * 3)
    for own in (earlier, second, third):
        own.post("key", "public")
    second.post("other", "public")
    for entry in (
        second.store.open.get("key/1").replace(b"public", b"edited"),
        earlier.store.open.get("key/1"),
        third.store.open.get("key/2"),
        second.store.open.get("other/1"),
        b"\xff" * 80,
    ):
        first.store.open.set("key/1", entry)
        with pytest.raises(InputError, match="FEDRT_SECRET"):
            first.read("key", 1)


@pytest.mark.parametrize("secret", ["sesame", "another"])
def test_gloo_takes_only_signed_addresses(secret, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    views = [SignedStore(store, "attempt", own) for own in ("sesame", secret)]
    with ThreadPoolExecutor(2) as threads:
        patience = timedelta(seconds=5)
        groups = [threads.submit(dist.ProcessGroupGloo, views[r], r, 2, patience) for r in (0, 1)]
    refused = ["FEDRT_SECRET" in str(group.exception()) for group in groups]
    assert refused == [secret != "sesame"] * 2


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (InputError("No such file."), InputError, r"Rank 2 on .*: No such file\."),
        (MemoryError(), Abandoned, "Rank 2 on .* has stopped"),
    ],
)
def test_a_rank_that_withdraws_ends_every_wait(error, kind, message):
    first, _, third = meet(dist.HashStore(), "", "", "")
    third.withdraw(error)
    with pytest.raises(kind, match=message):
        first.read("key", 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_no_wait_is_endless_or_silent(monkeypatch, caplog, rank):
    monkeypatch.setattr(module, "SILENT_SECONDS", 0)
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(RunError, match="Gave up waiting"):
        Meeting(dist.HashStore(), rank, 2, "")
    assert caplog.messages == ([] if rank else ["Still waiting for rank 1."])


def test_the_backends_use_the_address_s_interface_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "ib0"})
    use_interface_of(address_toward("127.0.0.1"))
    addresses = psutil.net_if_addrs()[os.environ["GLOO_SOCKET_IFNAME"]]
    assert "127.0.0.1" in [own.address for own in addresses]
    assert os.environ["NCCL_SOCKET_IFNAME"] == "ib0"
