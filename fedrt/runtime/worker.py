"""The worker: turns a task into a reply. It keeps nothing about a client between tasks."""

import functools
import hashlib
import time
from typing import Any

import numpy as np
import torch

from fedrt.plugin.messages import Upload
from fedrt.plugin.weights import Weights
from fedrt.runtime.assessment import assess, score
from fedrt.runtime.device import SimulatedDevice, Site
from fedrt.runtime.driver import Work, blame, drive
from fedrt.runtime.folding import Fold, split_marks
from fedrt.runtime.job import Job
from fedrt.transport.packing import Message, Packer, Packet, pack, unpack

# Procedures of the runtime's own, beside the algorithm's. Neither can be an attribute's name.
ASSESS, EXPORT = "assess model", "export model"
NO_STATE = Packet(None)


class Worker:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.config, self.engine = job, job.config, job.engine(device)
        architecture = self.engine.architecture("")
        self.site = Site(job, self.engine, Weights.of(architecture.module, architecture.layout))

    def handle(self, task: Message) -> Message:
        started, clock = time.time(), time.perf_counter()
        handlers = {"start": self._start, "visit": self._visit, "test": self._test}
        with blame(task.body.get("round", 0), task.body.get("clients", ())):
            reply = handlers[task.body["kind"]](task)
        if self.engine.device.type == "cuda":
            torch.cuda.synchronize()
        reply.body.update(started=started, seconds=time.perf_counter() - clock)
        return reply

    def unpack(self, packet: Packet) -> Any:
        return unpack(
            packet, lambda name: self.engine.architecture(name).layout, self.engine.device
        )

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
        rows = np.arange(*task.body["rows"])
        predictions = self.engine.predict(self.unpack(task.packets[0]), self.engine.test_data, rows)
        hits = None if predictions.accuracy is None else predictions.hits
        return Message({}, [pack([predictions.losses, hits])])

    def _visit(self, task: Message) -> Message:
        """The packets are the shared downloads, then each client's own download and its state."""
        body, clients = task.body, task.body["clients"]
        shared, own = task.packets[: -2 * len(clients)], task.packets[-2 * len(clients) :]
        if body["pooled"]:
            shared = [shared[0].copy(self.engine.device) for _ in clients]
        devices, works = [], []
        for client, common, personal, state in zip(
            clients, shared, own[::2], own[1::2], strict=True
        ):
            rows = functools.partial(self.job.partition.rows, client)
            role = "evaluate" if body["evaluating"] else "train"
            device = SimulatedDevice(self.site, client, body["round"], rows, role)
            if state.header is not None:
                device.state, last = self.unpack(state)
                device.local_model = last if body["evaluating"] else None
            else:
                last = None
            download = self.unpack(common) | self.unpack(personal)
            devices.append((device, last))
            works.append(Work(client, device.key, self._call(body["procedure"], device, download)))

        reports, packets, fold = [], [], Fold()
        results = drive(self.engine, works, body["round"])
        for (device, last), (upload, report) in zip(devices, results, strict=True):
            with blame(body["round"], [device.id]):
                values, marks = split_marks(upload, device.size)
                sent, kept = Packer(values), None
                if not body["evaluating"]:
                    report |= self._report(device)
                    kept = self._state_to_keep(device, last)
                    report["finite"] = sent.finite and (kept is None or kept.finite)
                report |= {"size": sent.size, "marks": {} if body["pooled"] else marks}
                if body["pooled"]:
                    fold.add(values, marks if report.get("finite", True) else {})
                    sent = Packer({name: values[name] for name in values if name not in marks})
                reports.append(report)
                packets += [sent.packet(), kept.packet() if kept else NO_STATE]
        return Message({"reports": reports, "marks": fold.marks}, [*packets, pack(fold.values())])

    async def _call(
        self, procedure: str, device: SimulatedDevice, download: dict[str, Any]
    ) -> tuple[Upload, dict[str, Any]]:
        if procedure in (ASSESS, EXPORT):
            newcomer = device.id >= self.job.members
            model, scores = await assess(self.config, device, download, newcomer)
            return {"model": model} if procedure == EXPORT else {}, {"scores": scores}
        upload = await getattr(self.config.algorithm, procedure)(device, **download)
        if not isinstance(upload, dict | None):
            raise TypeError(
                f"{procedure} returned a {type(upload).__name__}. "
                'Return a dict such as {"update": Mean(update)}, or None.'
            )
        return upload or {}, {}

    def _report(self, device: SimulatedDevice) -> dict[str, Any]:
        report: dict[str, Any] = {"steps": device.steps, "loss_sum": device.loss_sum}
        if self.config.eval.convergence and device.local_model:
            report["validation"] = score(device, device.local_model, "validation").accuracy
        return report

    def _state_to_keep(self, device: SimulatedDevice, last: Any) -> Packer | None:
        if self.config.eval.name == "last_local":
            last = device.local_model or last
        return Packer([device.state, last], payload=False) if device.state or last else None
