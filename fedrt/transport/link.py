"""Whole messages between the coordinator and a worker: an announcement, then the buffers."""

from collections.abc import Callable
from typing import Any

from fedrt.transport.packing import Message, Packet
from fedrt.transport.tensors import TensorLink


def announcement(message: Message) -> dict[str, Any]:
    # Packets that repeat, as a shared download does, have their header sent once.
    places: dict[int, int] = {}
    distinct: list[list[Any]] = []
    for packet in message.packets:
        if id(packet) not in places:
            places[id(packet)] = len(distinct)
            distinct.append([packet.header, packet.size])
    order = [places[id(packet)] for packet in message.packets]
    return {"body": message.body, "packets": distinct, "order": order}


def send_buffers(tensors: TensorLink, peer: int, message: Message) -> None:
    tensors.send(peer, [packet.buffer for packet in message.packets])


def expect(tensors: TensorLink, peer: int, announced: dict[str, Any]) -> Callable[[], Message]:
    """Starts to receive a message's buffers. The function that it returns waits for them."""
    expected = [announced["packets"][place] for place in announced["order"]]
    buffers = tensors.expect(peer, [size for _, size in expected])

    def wait() -> Message:
        arrived = zip(expected, buffers(), strict=True)
        return Message(announced["body"], [Packet(head, buffer) for (head, _), buffer in arrived])

    return wait
