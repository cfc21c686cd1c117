"""The federation that a method's server half is handed."""

import inspect
import json
import math
from collections import Counter
from collections.abc import Collection, Coroutine, Iterable
from typing import Any, TypeVar

import numpy as np

from fedrt.base.errors import InputError, RunError
from fedrt.base.streams import seeded, stream
from fedrt.engine.effort import Effort
from fedrt.engine.feed import Rows
from fedrt.partitions import Split
from fedrt.plugin.device import Device
from fedrt.plugin.federation import Federation, Procedure
from fedrt.plugin.messages import Each, Reply
from fedrt.plugin.weights import Weights
from fedrt.runtime.activity import Activity
from fedrt.runtime.clock import Clock
from fedrt.runtime.device import SimulatedDevice
from fedrt.runtime.driver import Work, drive
from fedrt.runtime.exchange import Exchange, Outcome, Pending
from fedrt.runtime.folding import Fold, new_fold
from fedrt.runtime.pool import Pool
from fedrt.runtime.store import Store
from fedrt.runtime.visit import is_wrapped
from fedrt.simulation.compression import Code

T = TypeVar("T")
UNLABELLED, POOLED = -1, -2


class NobodyContributed(RunError):
    """No client was available, or every upload was lost. It ends the round."""


class Server(Federation):
    def __init__(self, pool: Pool, store: Store) -> None:
        self.pool, self.store, self.ledger = pool, store, pool.ledger
        self.worker, self.job, self.config = pool.own, pool.own.job, pool.own.config
        self.rounds = self.config.rounds
        self.population, self.cohort = self.job.population, self.job.cohort
        self.model, self.state = self.worker.site.initial.clone(), {}
        self.fleet = self.job.fleet
        self.clock = Clock(self.job, self.fleet) if self.fleet else None
        self.begin(0)

    def begin(self, round: int) -> None:
        self.round, self.local = round, self.config.local.in_round(round, self.rounds)
        drops = self.config.faults.nonfinite == "drop"
        self.activity = Activity(round, self.store, self.ledger, drops)
        self._hosted: list[SimulatedDevice] = []
        self._sampled: list[int] | None = None
        self._dispatched: Counter[int] = Counter()
        self._draws = 0
        self.evaluation_visits: list[tuple[int, dict[str, Any]]] | None = None
        """While this is a list, it gets each evaluated client with its report."""

    @property
    def now(self) -> float:
        return self.clock.now if self.clock else 0.0

    @property
    def seconds(self) -> float:
        return self.now

    def sample(self, count: int | None = None, busy: Collection[int] | None = None) -> list[int]:
        if self.ledger.evaluating or not self.round or (count is not None and busy is None):
            return self.job.sample(self.round, self.cohort if count is None else count)
        if busy is not None:
            self._draws += 1
            return self._draw(self.cohort if count is None else count, busy, self._draws)
        factor = self.fleet.options.overselect if self.fleet else 1
        self._sampled = self._draw(math.ceil(round(self.cohort * factor, 6)), (), 0)
        if not self._sampled:
            raise NobodyContributed(f"No client is available in round {self.round}.")
        return list(self._sampled)

    def size(self, client: int) -> int:
        return self.job.partition.size(client)

    def initial(self, client: int) -> Weights:
        return self.worker.site.start(client)

    def ask(self, procedure: Procedure, clients: Iterable[int], /, **download: Any) -> Reply:
        pending = self.describe(self._name(procedure), clients, download)
        reply = self.collect(pending)
        if pending["clients"] and not (reply.clients or reply.values):
            raise NobodyContributed(f"Every client returned NaN or infinity in round {self.round}.")
        return reply

    def dispatch(self, procedure: Procedure, clients: Iterable[int], /, **download: Any) -> Pending:
        pending = self.describe(self._name(procedure), clients, download)
        pending["repeats"] = {client: self._dispatched[client] for client in pending["clients"]}
        self._dispatched.update(pending["clients"])
        if self.clock:
            pending["due"] = self.clock.due(pending)
        if not self.ledger.evaluating:
            # The devices download now, even if the run ends before they answer.
            for client, size in self._exchange([pending]).download_sizes().items():
                self.activity.book(client, size)
            pending["booked"] = True
        return pending

    def describe(self, name: str, clients: Iterable[int], download: dict[str, Any]) -> Pending:
        ids = sorted(set(map(int, clients)))
        each = {key: value for key, value in download.items() if isinstance(value, Each)}
        return {
            "procedure": name,
            "round": self.round,
            "sent": self.now,
            "clients": ids,
            "repeats": {},
            "shared": {key: value for key, value in download.items() if key not in each},
            "own": {client: {key: each[key][client] for key in each} for client in ids if each},
        }

    def collect(self, pending: Pending) -> Reply:
        return self.exchange(pending)[0]

    def collect_first(self, pendings: list[Pending]) -> Reply:
        if not self.clock or not self.config.algorithm.asynchronous:
            raise InputError(
                "fed.collect_first needs a clock. Give the method `asynchronous = True`, and set "
                "devices, as in devices=phones."
            )
        while "outcomes" not in (first := min(pendings, key=lambda pending: pending["due"])):
            # All that wait for this procedure run now, so that they share stacks.
            unrun = [
                p for p in pendings if "outcomes" not in p and p["procedure"] == first["procedure"]
            ]
            with self._seeded():
                done = {own.client: own for own in self._exchange(unrun).outcomes(Fold())}
            for pending in unrun:
                frozen = [done[client].freeze() for client in pending["clients"]]
                pending.update(outcomes=frozen, shared={}, own={})
                pending["due"] = self.clock.due(pending)
        pendings[:] = [pending for pending in pendings if pending is not first]
        return self.collect(first)

    def exchange(self, pending: Pending) -> tuple[Reply, dict[int, dict[str, Any]]]:
        """The uploads, and the scores if the procedure was an assessment."""
        evaluating = self.ledger.evaluating
        wrapped, code = is_wrapped(pending["round"], evaluating), self.config.compression
        fold, keep = new_fold(self.config, wrapped), None
        if pending["clients"] == self._sampled and not evaluating:
            keep = self.cohort if self.fleet and self.fleet.options.overselect > 1 else None
            self._sampled = None
        outcomes: Iterable[Outcome] = (
            map(Outcome.thaw, pending["outcomes"])
            if "outcomes" in pending
            else self._exchange([pending]).outcomes(fold)
        )
        if self.clock and not evaluating:
            outcomes = self.clock.judge(pending, outcomes, keep)
        individual: dict[str, dict[int, Any]] = {}
        scores, contributors = {}, []
        with self._seeded():
            for outcome in outcomes:
                if evaluating:
                    self.ledger.book("evaluation", outcome.report["size"])
                    scores[outcome.client] = outcome.report.get("scores", {})
                    if self.evaluation_visits is not None:
                        self.evaluation_visits.append((outcome.client, outcome.report))
                elif not self.activity.commit(outcome, "booked" in pending):
                    continue
                contributors.append(outcome.client)
                values, marks = self.worker.unpack(outcome.upload), outcome.report.get("marks")
                if wrapped and isinstance(code, Code):
                    values = code.receive(values, self.worker.site.layout)
                if marks is not None:
                    fold.add(values, marks)
                for name in values.keys() - (marks or {}).keys():
                    individual.setdefault(name, {})[outcome.client] = values[name]
        values = fold.values()
        values |= {name: dict(sorted(individual[name].items())) for name in sorted(individual)}
        return Reply(sorted(contributors), values, pending["round"]), scores

    def record(self, **figures: Any) -> None:
        if not self.ledger.evaluating:
            self.activity.figures |= json.loads(json.dumps(figures, default=lambda v: v.tolist()))

    def new_model(self, purpose: str, architecture: str = "") -> Weights:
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
            self.ledger.count("server_flops", device.costs()["flops"])
            device.steps, device.loss_sum, device.effort = 0, 0.0, Effort()
        return result

    def _name(self, procedure: Procedure) -> str:
        name = getattr(procedure, "__name__", "")
        own = getattr(self.config.algorithm, name, None)
        if own != procedure or not inspect.iscoroutinefunction(own):
            raise TypeError(
                "ask takes an `async def` method of the algorithm, such as self.client."
            )
        return name

    def _draw(self, count: int, busy: Collection[int], draw: int) -> list[int]:
        def free(client: int) -> bool:
            there = not self.fleet or self.fleet.available(client, self.round)
            return there and client not in busy

        return self.job.sample(self.round, count, free if busy or self.fleet else None, draw)

    def _exchange(self, pendings: list[Pending]) -> Exchange:
        return Exchange(self.pool, self.store, self.fleet, pendings, self.round)

    def _seeded(self) -> Any:
        # The workers seed the global generators too, and one of them may share this process.
        return seeded(self.config.seed, self.round, "exchange")

    def _host(self, id: int, rows: dict[Split, Rows]) -> Device:
        site, hidden = self.worker.site, id == UNLABELLED
        self._hosted.append(
            SimulatedDevice(site, id, self.round, rows.__getitem__, "train", hidden)
        )
        return self._hosted[-1]
