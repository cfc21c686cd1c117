"""One client's call of a procedure, in the worker: from its download and state to its upload."""

import functools
from typing import Any, NamedTuple

from fedrt.base.streams import stream
from fedrt.plugin.messages import Upload
from fedrt.runtime.assessment import assess, before_finetune, own_model, personalize
from fedrt.runtime.device import SimulatedDevice, Site
from fedrt.runtime.folding import Fold, split_marks
from fedrt.runtime.outliers import largest_norm
from fedrt.simulation.attacks import Faulty, LabelFlip
from fedrt.simulation.compression import Code
from fedrt.transport.packing import Packer, Packet

# Procedures of the runtime's own, beside the algorithm's. None can be an attribute's name.
ASSESS, ASSESS_TUNED, EXPORT = "assess model", "assess tuned model", "export model"
VALIDATE = "validate model"
NO_STATE = Packet(None)


class Terms(NamedTuple):
    """What a worker is told about a visit."""

    client: int
    round: int
    repeat: int = 0
    """How often the client had been dispatched in that round before."""
    budget: float | None = None
    """The most plain steps that it may take."""


class Stored(NamedTuple):
    """All that is kept of a client between visits."""

    state: dict[str, Any]
    last: Any
    """Its model for `eval=last_local`."""
    residuals: dict[str, Any]
    copies: dict[str, Any]
    """These two are compression's memory of uploads and of downloads."""

    @staticmethod
    def open(site: Site, packet: Packet) -> "Stored":
        return Stored(*site.unpack(packet)) if packet.header else Stored({}, None, {}, {})


def is_wrapped(round: int, evaluating: bool) -> bool:
    """Whether compression, privacy, attacks and losses apply. They spare set-up and evaluation."""
    return round > 0 and not evaluating


class Visit:
    def __init__(self, site: Site, terms: Terms, evaluating: bool, state: Packet) -> None:
        self.site, self.config, self.evaluating = site, site.job.config, evaluating
        rows = functools.partial(site.job.partition.rows, terms.client)
        role = "evaluate" if evaluating else f"train {terms.repeat}" if terms.repeat else "train"
        self.device = device = SimulatedDevice(site, terms.client, terms.round, rows, role)
        self.stored = Stored.open(site, state)
        device.state, device.budget = self.stored.state, terms.budget
        device.local_model = self.stored.last if evaluating else None
        self.report: dict[str, Any] = {}

        self.code, self.attack = None, None
        if is_wrapped(terms.round, evaluating):
            code, attack = self.config.compression, self.config.attack
            self.code = code if isinstance(code, Code) else None
            if isinstance(attack, Faulty) and attack.strikes(
                device.id, site.job.members, self.config.seed
            ):
                self.attack, device.flip_labels = attack, isinstance(attack, LabelFlip)

    async def call(self, procedure: str, download: dict[str, Any]) -> Upload:
        if self.code and self.code.direction != "up":
            download = self.code.receive(download, self.site.layout, self.stored.copies)
        if procedure == VALIDATE:
            model = await own_model(self.config, self.device, download)
            self.report["scores"] = self.device.score(model, "validation").scores
            return {}
        if procedure in (ASSESS, ASSESS_TUNED, EXPORT):
            newcomer = self.device.id >= self.site.job.members
            untuned, model, costs = await personalize(self.config, self.device, download, newcomer)
            if procedure == EXPORT:
                return {"model": model}
            scores = assess(self.device, model)
            if untuned is not None and procedure == ASSESS:
                scores |= before_finetune(assess(self.device, untuned))
            self.report |= {"scores": scores, "untuned": costs}
            return {}
        upload = await getattr(self.config.algorithm, procedure)(self.device, **download)
        if isinstance(upload, dict) and not all(isinstance(name, str) for name in upload):
            raise TypeError(f"{procedure} returned a dict with a key that is not a string.")
        if not isinstance(upload, dict | None):
            raise TypeError(
                f"{procedure} returned a {type(upload).__name__}. "
                'Return a dict such as {"update": Mean(update)}, or None.'
            )
        return upload or {}

    def finish(self, upload: Upload, fold: Fold | None) -> tuple[Packet, Packet]:
        """The upload and the new state. What can be summed goes into `fold`, if there is one."""
        values, marks = split_marks(upload, self.device.size)
        if self.attack:
            values = self.attack.corrupt(values, stream(*self.device.key, "attack"))
        if not self.evaluating:
            self.report["norm"] = largest_norm(values)
        if self.code and self.code.direction != "down":
            values = self.code.upload(values, self.stored.residuals, stream(*self.device.key, "up"))
        sent, kept = Packer(values), None
        self.report |= {"size": sent.size} | self.device.costs()
        if not self.evaluating:
            # A report may wait in the server's state, which must repeat bit for bit.
            del self.report["seconds"]
            kept = self._keep()
            self.report["finite"] = sent.finite and (kept is None or kept.finite)
        if fold is None:
            self.report["marks"] = marks
        else:
            if self.report.get("finite", True):
                fold.add(values, marks)
            sent = Packer({name: values[name] for name in values if name not in marks})
        return sent.packet(), kept.packet() if kept else NO_STATE

    def _keep(self) -> Packer | None:
        device, stored = self.device, self.stored._replace(state=self.device.state)
        self.report |= {"steps": device.steps, "loss_sum": device.loss_sum}
        if self.config.eval.convergence and device.local_model:
            self.report["validation"] = device.score(device.local_model, "validation").scores
        if self.config.eval.name == "last_local":
            stored = stored._replace(last=device.local_model or stored.last)
        return Packer(list(stored), payload=False) if any(stored) else None
