"""The federation that a method's server half is handed, and the exchanges that it asks for."""

import inspect
import itertools
import json
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fedrt.base.errors import InputError, RunError
from fedrt.base.streams import seeded, stream
from fedrt.engine.feed import Rows
from fedrt.partitions import Split
from fedrt.plugin.device import Device
from fedrt.plugin.federation import Federation, Procedure
from fedrt.plugin.messages import Each, Reply
from fedrt.plugin.weights import Weights
from fedrt.runtime.device import SimulatedDevice
from fedrt.runtime.driver import Work, drive
from fedrt.runtime.folding import Fold
from fedrt.runtime.pool import Pool
from fedrt.runtime.scheduling import make_stacks
from fedrt.runtime.store import Key, Store
from fedrt.runtime.worker import NO_STATE
from fedrt.transport.packing import Message, Packet, pack

T = TypeVar("T")
UNLABELLED, POOLED = -1, -2


class NobodyContributed(RunError):
    """Every update of an exchange was dropped, which ends the round."""


@dataclass
class Activity:
    """What the clients did in the round so far."""

    clients: set[int] = field(default_factory=set)
    dropped: set[int] = field(default_factory=set)
    steps: int = 0
    loss_sum: float = 0.0
    validation: list[float] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Server(Federation):
    def __init__(self, pool: Pool, store: Store) -> None:
        self.pool, self.store, self.ledger = pool, store, pool.ledger
        self.worker, self.job, self.config = pool.own, pool.own.job, pool.own.config
        self.rounds = self.config.rounds
        self.population, self.cohort = self.job.population, self.job.cohort
        self.model, self.state = self.worker.site.initial.clone(), {}
        self.begin(0)

    def begin(self, round: int) -> None:
        self.round, self.local = round, self.config.local.in_round(round, self.rounds)
        self.activity = Activity()
        self._hosted: list[SimulatedDevice] = []

    def sample(self, count: int | None = None) -> list[int]:
        return self.job.sample(self.round, self.cohort if count is None else count)

    def size(self, client: int) -> int:
        return self.job.partition.size(client)

    def initial(self, client: int) -> Weights:
        return self.worker.site.start(client)

    def dispatch(
        self, procedure: Procedure, clients: Iterable[int], /, **download: Any
    ) -> dict[str, Any]:
        name = getattr(procedure, "__name__", "")
        own = getattr(self.config.algorithm, name, None)
        if own != procedure or not inspect.iscoroutinefunction(own):
            raise TypeError(
                "ask takes an `async def` method of the algorithm, such as self.client."
            )
        return self.describe(name, clients, download)

    def describe(
        self, name: str, clients: Iterable[int], download: dict[str, Any]
    ) -> dict[str, Any]:
        ids = sorted(set(map(int, clients)))
        each = {key: value for key, value in download.items() if isinstance(value, Each)}
        return {
            "procedure": name,
            "round": self.round,
            "clients": ids,
            "shared": {key: value for key, value in download.items() if key not in each},
            "own": {client: {key: each[key][client] for key in each} for client in ids if each},
        }

    def collect(self, pending: dict[str, Any]) -> Reply:
        return self.exchange(pending)[0]

    def exchange(self, pending: dict[str, Any]) -> tuple[Reply, dict[int, dict[str, Any]]]:
        """The uploads, and the scores if the procedure was an assessment."""
        stacks = make_stacks(pending["clients"], self.size, self.config.engine.stack or 1)
        fold, sent = Fold(), dict[int, int]()
        individual: dict[str, dict[int, Any]] = {}
        scores, contributors = {}, []
        # The workers seed the global generators too, and one of them may share this process.
        with seeded(self.config.seed, self.round, "exchange"):
            replies = self.pool.map(self._tasks(pending, stacks, sent))
            for reply, stack in zip(replies, stacks, strict=True):
                *packets, partial = reply.packets
                fold.add(self.worker.unpack(partial), reply.body["marks"])
                visits = zip(stack, reply.body["reports"], packets[::2], packets[1::2], strict=True)
                for client, report, upload, state in visits:
                    self.ledger.book("payload_up", report["size"])
                    self.ledger.book("state", state.size)
                    down = sent.pop(client)
                    if "scores" in report:
                        scores[client] = report["scores"]
                    if self.ledger.evaluating or self._commit(client, report, state, down):
                        contributors.append(client)
                        values = self.worker.unpack(upload)
                        fold.add(values, report["marks"])
                        for name in values.keys() - report["marks"].keys():
                            individual.setdefault(name, {})[client] = values[name]
        if stacks and not contributors:
            raise NobodyContributed(f"Every client returned NaN or infinity in round {self.round}.")
        ordered = {name: dict(sorted(individual[name].items())) for name in sorted(individual)}
        return Reply(sorted(contributors), fold.values() | ordered), scores

    def record(self, **figures: Any) -> None:
        if not self.ledger.evaluating:
            self.activity.figures |= json.loads(json.dumps(figures, default=lambda v: v.tolist()))

    def new_model(self, purpose: str, architecture: str = "") -> Any:
        return self.worker.engine.new_model(architecture, "server", purpose)

    def random(self, purpose: str) -> np.random.Generator:
        return stream(self.config.seed, self.round, "server", purpose)

    @property
    def unlabelled(self) -> Device:
        rows = self.job.partition.unlabelled
        if not len(rows):
            raise InputError(
                "This method needs unlabelled data on the server. Set partition.unlabelled to the "
                "number of training examples to set aside."
            )
        return self._host(UNLABELLED, {"train": rows, "validation": rows[:0]})

    @property
    def pooled(self) -> Device:
        splits: list[Split] = ["train", "validation"]
        rows, everyone = self.job.partition.rows, self.everyone()
        return self._host(
            POOLED, {s: np.concatenate([rows(c, s) for c in everyone]) for s in splits}
        )

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        key = (self.config.seed, self.round, "server")
        with self.ledger.phase("compute"), seeded(*key):
            result: T = drive(self.worker.engine, [Work(POOLED, key, work)], self.round)[0]
        for device in self._hosted:
            if device.id == POOLED and not self.ledger.evaluating:
                self.activity.steps += device.steps
                self.activity.loss_sum += device.loss_sum
            device.steps, device.loss_sum = 0, 0.0
        return result

    def _host(self, id: int, rows: dict[Split, Rows]) -> Device:
        site, hidden = self.worker.site, id == UNLABELLED
        self._hosted.append(
            SimulatedDevice(site, id, self.round, rows.__getitem__, "train", hidden)
        )
        return self._hosted[-1]

    def _tasks(
        self, pending: dict[str, Any], stacks: Sequence[list[int]], sent: dict[int, int]
    ) -> Iterator[Message]:
        """Made one at a time, so that only the states in flight are in memory."""
        shared, nothing = pack(pending["shared"]), pack({})
        # Evaluation is the simulator's own traffic, so it need not mimic a deployment.
        pooled = self.config.transfer == "pooled" or self.ledger.evaluating
        body = {"kind": "visit", "procedure": pending["procedure"], "round": pending["round"]}
        body |= {"evaluating": self.ledger.evaluating, "pooled": pooled}
        for stack in stacks:
            own = [pack(pending["own"][c]) if pending["own"] else nothing for c in stack]
            states = [self.store.get(Key("client", client)) or NO_STATE for client in stack]
            common = [shared] * (1 if pooled else len(stack))
            sent |= {
                client: shared.size + mine.size for client, mine in zip(stack, own, strict=True)
            }
            moved = sum(packet.size for packet in (*common, *own))
            payload = moved if self.ledger.evaluating else sum(sent[client] for client in stack)
            self.ledger.book("payload_down", payload)
            self.ledger.book("state", sum(state.size for state in states))
            packets = [*common, *itertools.chain(*zip(own, states, strict=True))]
            yield Message(body | {"clients": stack}, packets)

    def _commit(self, client: int, report: dict[str, Any], state: Packet, down: int) -> bool:
        """A client's new state is kept exactly when its upload is."""
        activity, tally = self.activity, Key("tally", client)
        rounds, total_down, total_up = self.store.recall(tally, (0, 0, 0))
        rounds += self.round > 0 and client not in activity.clients
        self.store.note(tally, (rounds, total_down + down, total_up + report["size"]))
        activity.clients.add(client)
        if not report["finite"]:
            if self.config.faults.nonfinite == "stop":
                raise RunError(
                    f"Client {client} returned NaN or infinity in round {self.round}. Lower "
                    "local.lr or set local.clip, or set faults.nonfinite=drop to go on without it."
                )
            activity.dropped.add(client)
            return False
        if state.header is not None or self.store.read(Key("client", client)):
            self.store.put(Key("client", client), state)
        activity.steps += report["steps"]
        activity.loss_sum += report["loss_sum"]
        if report.get("validation") is not None:
            activity.validation.append(report["validation"])
        return True
