import contextlib
import ctypes
import multiprocessing
import os
import queue
import signal
import socket
import time

import msgpack
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from fedrt.base.errors import RunError
from fedrt.transport import control
from fedrt.transport.control import Channel, Hub, Spoke

LIMIT = 10_000
PATIENCE = 30


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(control, "LARGEST_MESSAGE", LIMIT)


@pytest.fixture
def opened():
    """Makes channels that are closed afterwards, and whose losses go to `channel.lost`."""
    channels = []

    def make(kind):
        channels.append(channel := kind())
        channel.socket.linger, channel.socket.rcvtimeo = 0, PATIENCE * 1000
        channel.lost = queue.Queue()
        channel.on_loss = channel.lost.put
        return channel

    yield make
    for channel in channels:
        if not channel.socket.closed:
            channel.close()


@pytest.fixture
def pair(opened):
    hub, spoke = opened(Hub), opened(Spoke)
    hub.endpoint = hub.listen("127.0.0.1", {3: spoke.public_key}, PATIENCE)
    spoke.connect(hub.endpoint, hub.public_key, PATIENCE)
    assert_talk(hub, spoke)
    return hub, spoke


def assert_talk(hub, spoke):
    spoke.send({"up": 1})
    assert hub.receive() == (3, {"up": 1})
    hub.send(3, {"down": 2})
    assert spoke.receive() == {"down": 2}
    assert hub.lost.empty()
    assert spoke.lost.empty()


def await_drop(hub):
    deadline = time.monotonic() + PATIENCE
    while not hub.dropped:
        assert not hub.ready(0.01)
        assert time.monotonic() < deadline


def test_a_rank_is_known_by_its_key_and_bytes_are_counted(pair):
    # A map's marker, a string's marker, the letters, and the number.
    assert [own.bytes for own in pair] == [(3 + 2) + (3 + 4)] * 2


@pytest.mark.parametrize("encrypted", [True, False])
def test_a_peer_without_an_admitted_key_is_dropped(pair, opened, encrypted):
    hub, spoke = pair
    if encrypted:
        stranger = opened(Spoke)
        stranger.connect(hub.endpoint, hub.public_key, PATIENCE)
        stranger.send({"up": "stray"})
        await_drop(hub)
    else:
        with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
            plain.linger = 0
            plain.connect(hub.endpoint)
            plain.send(msgpack.packb({"up": "stray"}))
            await_drop(hub)
    assert_talk(hub, spoke)


@pytest.mark.parametrize(
    "stray",
    [
        b"",
        b"GET /metrics HTTP/1.1\r\n\r\n",
        # A well-formed message in ZeroMQ's oldest protocol, which has no authentication.
        b"\x01\x00\x06\x00" + msgpack.packb({"up": 9}),
        # Its current greeting, then a frame that claims a terabyte.
        b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE" + bytes(47) + b"\x06" + (2**40).to_bytes(8),
    ],
    ids=["silent", "http", "old protocol", "oversized"],
)
def test_a_stray_connection_is_counted_and_is_no_lost_rank(pair, stray):
    hub, spoke = pair
    port = int(hub.endpoint.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(stray)
        if not stray:
            connection.close()
        await_drop(hub)
    assert_talk(hub, spoke)
    assert hub.dropped == 1


def test_malformed_and_oversized_messages_are_dropped_at_both_ends(pair):
    hub, spoke = pair
    good = msgpack.packb({"a": 1})
    bad = [
        [b""],
        [b"\xc1"],
        [good[:-1]],
        [good + b"\x00"],
        [good, good],
        [msgpack.packb([1])],
        [msgpack.packb({1: 2})],
        [b"\x91" * 5000],
        [b"\xdd\xff\xff\xff\xff"],
        [msgpack.packb({"a": bytes(LIMIT)})],
    ]
    for frames in bad:
        spoke.socket.send_multipart(frames)
        hub.socket.send_multipart([hub._routes[3], *frames])
    assert not hub.ready(0.1)
    assert_talk(hub, spoke)
    assert hub.dropped == spoke.dropped == len(bad)


def test_the_largest_message_arrives_and_a_larger_one_is_refused_by_its_sender(pair):
    hub, spoke = pair
    # The map, its key and the length of its value take 6 bytes.
    spoke.send({"a": bytes(LIMIT - 6)})
    assert hub.receive() == (3, {"a": bytes(LIMIT - 6)})
    with pytest.raises(RunError, match="10,001 bytes is past the limit"):
        spoke.send({"a": bytes(LIMIT - 5)})
    assert_talk(hub, spoke)


@given(st.binary(max_size=64))
def test_any_bytes_give_a_message_or_are_counted(data):
    with contextlib.closing(Channel(zmq.DEALER)) as channel:
        body = channel._decode([zmq.Frame(data)])
        assert isinstance(body, dict) != (channel.dropped == 1)


def test_each_end_notices_when_the_other_closes(pair, opened):
    hub, spoke = pair
    spoke.close()
    assert hub.lost.get(timeout=PATIENCE) == 3

    hub, spoke = opened(Hub), opened(Spoke)
    spoke.connect(hub.listen("127.0.0.1", {3: spoke.public_key}, PATIENCE), hub.public_key, 30)
    assert_talk(hub, spoke)
    hub.close()
    assert spoke.lost.get(timeout=PATIENCE) == 0


def test_a_peer_that_never_makes_contact_is_lost(opened, monkeypatch):
    monkeypatch.setattr(control, "GRACE_SECONDS", 0)
    hub, spoke = opened(Hub), opened(Spoke)
    hub.listen("127.0.0.1", {3: spoke.public_key}, 0.1)
    assert hub.lost.get(timeout=PATIENCE) == 3
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        spoke.connect(f"tcp://127.0.0.1:{deaf.getsockname()[1]}", hub.public_key, 0.1)
        assert spoke.lost.get(timeout=PATIENCE) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork and SIGSTOP.")
def test_a_rank_that_holds_the_interpreter_lives_and_a_frozen_one_is_lost(opened):
    def worker():
        spoke = Spoke()
        theirs.send(spoke.public_key)
        spoke.connect(*theirs.recv(), PATIENCE)
        spoke.send({"busy": True})
        ctypes.PyDLL(None).sleep(2)
        spoke.send({"busy": False})
        spoke.receive()

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=worker)
    process.start()
    try:
        hub = opened(Hub)
        ours.send((hub.listen("127.0.0.1", {1: ours.recv()}, 0.8), hub.public_key))
        assert hub.receive() == (1, {"busy": True})
        assert hub.receive() == (1, {"busy": False})
        assert hub.lost.empty()
        os.kill(process.pid, signal.SIGSTOP)
        assert hub.lost.get(timeout=PATIENCE) == 1
    finally:
        process.kill()
        process.join()
