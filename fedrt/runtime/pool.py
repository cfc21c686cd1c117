"""Hands tasks to idle workers, and gives back their replies in the order of the tasks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fedrt.base.errors import InputError, RunError
from fedrt.runtime.ledger import Ledger
from fedrt.runtime.worker import Worker
from fedrt.transport.control import Hub
from fedrt.transport.link import announcement, receive_buffers, send_buffers
from fedrt.transport.packing import Message
from fedrt.transport.sockets import SocketCounters
from fedrt.transport.tensors import TensorLink

# How many replies a worker may be ahead of the oldest task. This bounds the coordinator's memory.
LEAD = 2


@dataclass(frozen=True)
class Links:
    hub: Hub
    tensors: TensorLink
    counters: SocketCounters | None
    """None where the kernel cannot see the tensors."""


class Pool:
    """Rank 0 stands for the coordinator's own worker, which needs no link."""

    def __init__(self, own: Worker, ranks: list[int], links: Links | None, ledger: Ledger) -> None:
        self.own, self.links, self.ledger = own, links, ledger
        # The coordinator takes its own task last, when the others are under way.
        self.ranks = sorted(ranks, key=lambda rank: rank == 0)
        self._own_task: Message | None = None

    def map(self, tasks: Iterable[Message]) -> Iterator[Message]:
        pending, idle = iter(tasks), list(self.ranks)
        running: dict[int, int] = {}
        finished: dict[int, Message] = {}
        busy: dict[int, float] = {}
        issued = returned = 0
        with self.ledger.exchange(busy):
            while True:
                while idle and issued < returned + LEAD * len(self.ranks):
                    if (task := next(pending, None)) is None:
                        break
                    running[idle[0]], issued = issued, issued + 1
                    self._send(idle.pop(0), task)
                if returned in finished:
                    yield finished.pop(returned)
                    returned += 1
                elif running:
                    rank, reply = self._receive()
                    finished[running.pop(rank)] = reply
                    idle.append(rank)
                    busy[rank] = busy.get(rank, 0) + reply.body["seconds"]
                else:
                    return

    def traffic(self) -> dict[str, int | None]:
        """Running totals."""
        if not self.links:
            return {"tensor": 0, "control": 0, "kernel": None}
        counters = self.links.counters
        kernel = counters.total() if counters else None
        return {
            "tensor": self.links.tensors.bytes,
            "control": self.links.hub.bytes,
            "kernel": kernel,
        }

    def _send(self, rank: int, task: Message) -> None:
        # The worker is idle, so none of this is waiting for it.
        with self.ledger.phase("transfer"):
            if rank == 0 or not self.links:
                self._own_task = self._copy(task)
            else:
                self.links.hub.send(rank, announcement(task))
                send_buffers(self.links.tensors, rank, task)

    def _receive(self) -> tuple[int, Message]:
        if self._own_task and not (self.links and self.links.hub.ready()):
            task, self._own_task = self._own_task, None
            with self.ledger.phase("compute"):
                reply = self.own.handle(task)
            with self.ledger.phase("transfer"):
                return 0, self._copy(reply)
        assert self.links
        with self.ledger.phase("wait"):
            rank, announced = self.links.hub.receive()
        if "error" in announced:
            raise (InputError if announced["refused"] else RunError)(announced["error"])
        # The worker has announced its buffers and is posting them.
        with self.ledger.phase("transfer"):
            reply = receive_buffers(self.links.tensors, rank, announced)
        if self.ledger.trace:
            name = "evaluate" if self.ledger.evaluating else "compute"
            self.ledger.trace.add(rank, name, reply.body["started"], reply.body["seconds"])
        return rank, reply

    def _copy(self, message: Message) -> Message:
        """Fresh buffers, as a transfer gives: shared with no one, and aligned alike."""
        return Message(message.body, [p.copy(self.own.engine.device) for p in message.packets])
