"""Hands tasks to workers, and gives back their replies in the order of the tasks.

A worker hears from the coordinator once after each reply: any new tasks, which also means "now do
your oldest". So both ends post their transfers in one order, as NCCL demands, even though a task
may travel while the one before it is computed.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fedrt.base import reads
from fedrt.base.errors import InputError, RunError
from fedrt.engine.arithmetic import NONDETERMINISTIC
from fedrt.runtime.ledger import Ledger
from fedrt.runtime.worker import Worker
from fedrt.transport.control import Hub
from fedrt.transport.link import announcement, expect, send_buffers
from fedrt.transport.packing import Message
from fedrt.transport.sockets import SocketCounters
from fedrt.transport.tensors import TensorLink


@dataclass(frozen=True)
class Links:
    hub: Hub
    tensors: TensorLink
    counters: SocketCounters | None
    """None where the kernel cannot see the tensors."""
    depth: int = 1
    """The tasks that a worker holds at once."""


class Pool:
    """Rank 0 stands for the coordinator's own worker, which needs no link."""

    def __init__(self, own: Worker, ranks: list[int], links: Links | None, ledger: Ledger) -> None:
        self.own, self.links, self.ledger = own, links, ledger
        # The coordinator takes its own task last, when the others are under way.
        self.ranks = sorted(ranks, key=lambda rank: rank == 0)
        self._depths = {rank: links.depth if links and rank else 1 for rank in ranks}
        self._own_task: Message | None = None

    def map(self, tasks: Iterable[Message], in_turn: bool = False) -> Iterator[Message]:
        """A task goes to whichever worker is free or, `in_turn`, to the next of `ranks`."""
        pending, listening = iter(tasks), list(self.ranks)
        held: dict[int, deque[int]] = {rank: deque() for rank in self.ranks}
        finished: dict[int, Message] = {}
        sending: dict[int, float] = {}
        # How far the tasks may run ahead of the oldest reply. This bounds the coordinator's memory.
        lead = sum(self._depths.values()) + len(self.ranks)
        issued = returned = 0
        with self.ledger.exchange() as spent:
            while True:
                dealt: dict[int, list[Message]] = {rank: [] for rank in listening}
                while listening and issued < returned + lead:
                    rank = min(listening, key=lambda rank: (len(held[rank]), -self._depths[rank]))
                    rank = self.ranks[issued % len(self.ranks)] if in_turn else rank
                    has_room = rank in dealt and len(held[rank]) < self._depths[rank]
                    if not has_room or (task := next(pending, None)) is None:
                        break
                    held[rank].append(issued)
                    dealt[rank].append(task)
                    issued += 1
                for rank in filter(held.__getitem__, dealt):
                    listening.remove(rank)
                    started = time.perf_counter()
                    self._send(rank, dealt[rank])
                    sending[rank] = time.perf_counter() - started
                if returned in finished:
                    yield finished.pop(returned)
                    returned += 1
                elif issued > returned:
                    rank, reply = self._receive()
                    finished[held[rank].popleft()] = reply
                    listening.append(rank)
                    spent["compute"][rank] += reply.body["seconds"]
                    # A send returns once the kernel has the bytes. Only the worker sees them come.
                    spent["transfer"][rank] += max(
                        reply.body.get("receiving", 0) - sending[rank], 0
                    )
                else:
                    return

    def everyone(self, task: Callable[[int], Message]) -> list[Message]:
        """Gives each rank its task at once, as a collective needs."""
        return list(self.map(map(task, self.ranks), in_turn=True))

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

    def _send(self, rank: int, tasks: list[Message]) -> None:
        # The worker is listening, so none of this is waiting for it.
        with self.ledger.phase("transfer"):
            if rank == 0 or not self.links:
                self._own_task = self._copy(tasks[0])
                return
            self.links.hub.send(rank, {"tasks": [announcement(task) for task in tasks]})
            for task in tasks:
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
            reply = expect(self.links.tensors, rank, announced)()
        reads.note(map(tuple, reply.body.get("reads", ())))
        NONDETERMINISTIC.update(reply.body.get("nondeterministic", ()))
        if self.ledger.trace:
            name = self.ledger.whole or "compute"
            self.ledger.trace.add(rank, name, reply.body["started"], reply.body["seconds"])
        return rank, reply

    def _copy(self, message: Message) -> Message:
        """Fresh buffers, as a transfer gives: shared with no one, and aligned alike."""
        return Message(message.body, [p.copy(self.own.engine.device) for p in message.packets])
