"""The worker: turns a task into a reply. It keeps nothing about a client between tasks."""

import hashlib
import time
from typing import Any

import torch

from fedrt.base.reads import READS
from fedrt.engine.arithmetic import NONDETERMINISTIC
from fedrt.engine.feed import Feed, Rows
from fedrt.plugin.weights import Weights
from fedrt.runtime.device import Site
from fedrt.runtime.driver import Work, blame, drive
from fedrt.runtime.folding import Fold, new_fold
from fedrt.runtime.job import Job
from fedrt.runtime.placement import release_memory
from fedrt.runtime.visit import NO_STATE, Terms, Visit, is_wrapped
from fedrt.transport.packing import Message, Packet, pack
from fedrt.transport.tensors import Crew


class Worker:
    def __init__(self, job: Job, device: torch.device, crew: Crew | None = None) -> None:
        self.job, self.config, self.engine, self.crew = job, job.config, job.engine(device), crew
        architecture = self.engine.architecture("")
        self.site = Site(job, self.engine, Weights.of(architecture.module, architecture.layout))
        self.unpack = self.site.unpack
        # A pooled exchange's shared download, and its sums so far.
        self._shared, self._sums = NO_STATE, Fold()
        self._reads_told = 0
        release_memory()

    def handle(self, task: Message) -> Message:
        started, clock = time.time(), time.perf_counter()
        with blame(task.body.get("round", 0)):
            reply: Message = getattr(self, f"_{task.body['kind']}")(task)
        if self.engine.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        reply.body.update(started=started, seconds=time.perf_counter() - clock)
        if len(READS) > self._reads_told:
            reply.body["reads"], self._reads_told = READS[self._reads_told :], len(READS)
        if NONDETERMINISTIC:
            reply.body["nondeterministic"] = sorted(NONDETERMINISTIC)
        return reply

    def frozen(self) -> list[torch.Tensor]:
        """The model's tensors that are no part of its weights."""
        architecture = self.engine.architecture("")
        tensors = (*architecture.module.named_parameters(), *architecture.module.named_buffers())
        return [tensor.data for name, tensor in tensors if name not in architecture.layout.spans]

    def frozen_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.frozen():
            digest.update(pack(tensor).buffer.cpu().numpy().data)
        return digest.hexdigest()

    def _start(self, task: Message) -> Message:
        """Takes the coordinator's weights, in case the model's own draw ignores the seed."""
        self.site.initial, frozen = self.unpack(task.packets[0])
        for mine, theirs in zip(self.frozen(), frozen, strict=False):
            mine.copy_(theirs)
        return Message({})

    def _test(self, task: Message) -> Message:
        return self._tally(task, self.engine.test_data, self.job.test_rows)

    def _validate(self, task: Message) -> Message:
        return self._tally(task, self.engine.training_data, self.job.pooled_validation_rows)

    def _tally(self, task: Message, feed: Feed, rows: Rows) -> Message:
        share = rows[slice(*task.body["rows"])]
        return Message({}, [pack(self.engine.tally(self.unpack(task.packets[0]), feed, share))])

    def _visit(self, task: Message) -> Message:
        """The packets are the shared downloads, then each client's own download and its state.

        With "per_client" there is a shared download for each client; with "per_stack" one, and the
        reply holds the stack's sums; with "pooled" none, and the sums wait for `_reduce`.
        """
        body, transfer = task.body, task.body["transfer"]
        terms = [Terms(*own) for own in body["terms"]]
        shared, own = task.packets[: -2 * len(terms)], task.packets[-2 * len(terms) :]
        if transfer != "per_client":
            shared = [[*shared, self._shared][0].copy(self.engine.device) for _ in terms]
        visits, works = [], []
        for call, common, personal, state in zip(terms, shared, own[::2], own[1::2], strict=True):
            visits.append(visit := Visit(self.site, call, body["evaluating"], state))
            download = self.unpack(common) | self.unpack(personal)
            works.append(
                Work(call.client, visit.device.key, visit.call(body["procedure"], download))
            )

        fold = None
        if transfer != "per_client":
            fold = new_fold(self.config, is_wrapped(body["round"], body["evaluating"]))
        packets: list[Packet] = []
        for visit, upload in zip(visits, drive(self.engine, works, body["round"]), strict=True):
            with blame(body["round"], [visit.device.id]):
                packets += visit.finish(upload, fold)
        sums = fold or Fold()
        held = self._hold(sums) if transfer == "pooled" else {}
        reply = {"reports": [visit.report for visit in visits], "marks": sums.marks, "held": held}
        return Message(reply, [*packets, pack(sums.totals)])

    def _hold(self, sums: Fold) -> dict[str, Any]:
        """Takes over the tensors among a stack's sums, and describes them."""
        names = [name for name, total in sums.totals.items() if not isinstance(total, int | float)]
        taken = {name: sums.totals.pop(name) for name in names}
        self._sums.merge(taken, {})
        packets = {name: pack(total) for name, total in taken.items()}
        return {name: [packet.header, packet.size] for name, packet in packets.items()}

    def _share(self, task: Message) -> Message:
        """Only the crew's leader is sent the buffer."""
        header, size = task.body["shared"]
        buffer = task.packets[0].buffer if task.packets else self._blank(size)
        if self.crew and size:
            buffer = self.crew.broadcast(buffer)
        self._shared, self._sums = Packet(header, buffer.to(self.engine.device)), Fold()
        return Message({})

    def _reduce(self, task: Message) -> Message:
        totals = {}
        for name, (header, size) in task.body["held"].items():
            total = self._sums.totals.get(name)
            total = self.unpack(Packet(header, self._blank(size))) if total is None else total
            if self.crew and isinstance(total, Weights):
                total = total.like(self.crew.reduce(total.flat))
            elif self.crew:
                total = self.crew.reduce(total)
            totals[name] = total
        self._shared, self._sums = NO_STATE, Fold()
        return Message({}, [pack(totals if task.body["answer"] else {})])

    def _blank(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.engine.device)
