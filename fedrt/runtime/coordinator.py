"""The round loop. Every way of starting a run ends up here."""

import contextlib
import time
from typing import Any

import numpy as np

from fedrt.base.errors import Diverged, InputError, RunError
from fedrt.base.streams import seeded
from fedrt.engine.arithmetic import NONDETERMINISTIC
from fedrt.results import metrics
from fedrt.results.folder import RunFolder, serialize
from fedrt.results.identity import FILE, Identity, differences, release_hint
from fedrt.results.observers import Observer
from fedrt.results.stored import Damaged, StoredRun
from fedrt.results.versions import migrate_figures
from fedrt.runtime import outliers
from fedrt.runtime.checkpoints import Checkpoints
from fedrt.runtime.conclusion import conclude
from fedrt.runtime.driver import blame
from fedrt.runtime.evaluation import Evaluator
from fedrt.runtime.placement import Placement
from fedrt.runtime.pool import Pool
from fedrt.runtime.private import PrivateServer
from fedrt.runtime.server import NobodyContributed, Server
from fedrt.runtime.snapshot import Snapshot
from fedrt.runtime.steering import Steer
from fedrt.runtime.stopping import Stopping
from fedrt.runtime.store import Key, Store
from fedrt.scoring import Tally
from fedrt.transport.packing import Message, pack

# By default a checkpoint waits until the run has spent this many times the last one's cost.
CHECKPOINT_SPACING = 50
SERVER, INITIAL, IDENTITY, CLOCK = map(Key, ["server", "initial", "identity", "clock"])
NORMS, CONDITIONS = Key("norms"), Key("conditions")


class Coordinator:
    def __init__(
        self, pool: Pool, folder: RunFolder, store: Store, shared_machine: bool = False
    ) -> None:
        self.shared_machine = shared_machine
        self.pool, self.folder, self.store, self.ledger = pool, folder, store, pool.ledger
        self.worker, self.job, self.config = pool.own, pool.own.job, pool.own.config
        privacy = self.job.privacy
        self.server = PrivateServer(pool, store, privacy) if privacy else Server(pool, store)
        self.evaluator = Evaluator(self.server)
        self.stopping = Stopping(self.job, store, folder)
        self.checkpoints = Checkpoints(folder.path)
        self.identity = self.job.identity | {"frozen": self.worker.frozen_digest()}
        self._traffic = pool.traffic()
        self._next_checkpoint = 0.0
        self._stored_round: int | None = None

    def restore(self) -> int | None:
        """Takes up the models that are a run's result, and returns how many rounds it has done."""
        done = self._take_up_checkpoint()
        self._return_to_best()
        return done

    def _take_up_checkpoint(self, force: bool | None = None) -> int | None:
        """Takes up the newest whole checkpoint, if any, and returns its round.

        Without `force`, the caller has no such option to offer.
        """
        round = self.checkpoints.restore(self.store)
        if round is None:
            return None
        earlier = self._presumed_identity() | self.store.recall(IDENTITY)
        hint = release_hint(earlier, self.identity)
        initial = self.store.get(INITIAL)
        if not (initial and self.store.read(SERVER)):
            raise InputError(f"The checkpoints in {self.folder.path} lack the server's state.")
        weights = self.worker.unpack(initial)
        fits = weights.flat.numel() == weights.size
        if (changed := differences(earlier, self.identity)) and not force:
            way = ", or add force=true to go on with the change" * (fits and force is not None)
            raise InputError(
                f"Since {self.folder.path} was started, this has changed: {changed}. "
                f"Put it back{way}.{hint}"
            )
        if round > self.config.rounds:
            raise InputError(
                f"The run has done {round} rounds already. Set rounds to at least that."
            )
        if not fits:
            raise InputError(
                f"The checkpoints in {self.folder.path} hold {weights.flat.numel():,} weights, but "
                f"the model now has {weights.size:,}, so the run cannot go on. Start a new one."
            )
        self.worker.site.initial = weights
        self._load_server(round)
        if self.server.clock:
            self.server.clock.now = self.store.recall(CLOCK)
        return round

    def run(
        self,
        placement: Placement,
        observer: Observer,
        steer: Steer | None,
        force: bool,
        resync: bool,
    ) -> None:
        """`resync` says that some worker's frozen weights are not the coordinator's."""
        done = self._take_up_checkpoint(force)
        if done is None and not force:
            self._protect_results()
        self.stopping.resume(force)
        if isinstance(self.server, PrivateServer):
            self.server.prepare(self.folder, done or 0)
            if done is not None:
                self.server.rehearse()
        for path in self.checkpoints.damaged:
            observer.note(f"{path} is damaged, and is not used.")
        self.checkpoints.discard_unused()
        self.folder.begin(self.config, self.store.notes("round"))
        if force:
            self.store.note(IDENTITY, self.identity)
        start = pack([self.worker.site.initial, self.worker.frozen() if resync else []])
        self.pool.everyone(lambda _: Message({"kind": "start"}, [start]))
        self._settle()
        if done is None:
            self._set_up()
        else:
            observer.note(f"Going on from the checkpoint of round {done}.")
        observer.begin(self.evaluator.judge.described)
        test, round = None, done or 0
        while not self.stopping.reason(round):
            round += 1
            try:
                record, test = self._round(round, steer)
            except Diverged:
                self.folder.write_divergence(round)
                raise
            self.folder.append(record)
            observer.round(record)
            for warning in self.stopping.undefined() if round == 1 else ():
                observer.note(warning)
        self._keep_server()
        if self._return_to_best() or not test:
            test = self.evaluator.test()
        observer.finish(conclude(self, placement, round, test, self._settle))

    def observed(self, identity: Identity) -> Identity:
        """With the files that the user's code has opened, before an interruption too."""
        code, earlier = self.job.code, self.store.recall(IDENTITY, {})
        files = {key: mark for key, mark in earlier.items() if key.startswith(FILE)} | code.reads()
        moved = code.moved()
        return {key: mark for key, mark in identity.items() if key not in moved} | files

    def conditions(self) -> dict[str, Any]:
        """What makes the run's bits or its seconds unfit to compare, before an interruption too."""
        earlier = self.store.recall(CONDITIONS, {})
        operators = sorted({*earlier.get("nondeterministic_operators", ()), *NONDETERMINISTIC})
        lazy = self.job.dataset.lazy
        return {
            "repeatable": not (
                operators or self.config.keeps_secret or (lazy and not lazy.repeats)
            ),
            "nondeterministic_operators": operators,
            "shared_machine": self.shared_machine or earlier.get("shared_machine", False),
        }

    def _presumed_identity(self) -> Identity:
        """Checkpoints of format 1 lack the normalisation, but a saved model's transform has it."""
        with contextlib.suppress(Damaged):
            saved, now = StoredRun(self.folder.path).transform, self.job.dataset.transform
            if saved.get("format_version") == 1 and any(
                not np.array_equal(saved.get(key, []), now.get(key, [])) for key in ("mean", "std")
            ):
                return {"normalisation": "another"}
        return {}

    def _protect_results(self) -> None:
        """Without a checkpoint, a finished run may only be trained again to the same results."""
        if not (stored := StoredRun(self.folder.path)).finished:
            return
        try:
            old = stored.summary
            changed = differences(old["identity"], self.job.identity)
            changed = changed or "rounds" * (old["rounds"] > self.config.rounds)
        except (Damaged, KeyError, TypeError):
            return
        if changed:
            raise InputError(
                f"{self.folder.path} has no checkpoint, so it would be trained again, and this has "
                f"changed: {changed}. Start a new run, or add force=true to replace its results."
                + release_hint(old["identity"], self.identity)
            )

    def _set_up(self) -> None:
        self.store.put(INITIAL, pack(self.worker.site.initial, payload=False))
        with blame(0), seeded(self.config.seed, 0, "server"):
            self.config.algorithm.setup(self.server)
        self.store.note(Key("setup"), self._settle())
        if isinstance(self.server, PrivateServer):
            self.server.rehearse()
        self._checkpoint(0)
        self._settle()

    def _round(self, round: int, steer: Steer | None) -> tuple[dict[str, Any], Tally | None]:
        server, options = self.server, self.config.eval
        server.begin(round)
        with (
            blame(round),
            seeded(self.config.seed, round, "server"),
            contextlib.suppress(NobodyContributed),
        ):
            self.config.algorithm.server(server)
        activity = server.activity
        validation = self._validate(round) if self.stopping.metric else None
        tests = self.job.tests(round) or self.stopping.reason(round)
        test = self.evaluator.test() if tests else None
        names = list(self.evaluator.judge.described)
        record: dict[str, Any] = {
            "round": round,
            "clients": sorted(activity.clients),
            "train_loss": activity.loss_sum / activity.steps if activity.steps else None,
            **metrics.of_round(*self.evaluator.verdict(test) if test else ()),
        }
        if validation:
            record["validation"] = validation
        if activity.dropped:
            record["dropped"] = sorted(activity.dropped)
        if activity.sent and not server.private:
            found, memory = outliers.find(activity.sent, self.store.recall(NORMS))
            self.store.note(NORMS, memory)
            record |= {"outliers": found} if found else {}
        if server.clock:
            record |= {"simulated_seconds": server.now, "discarded": sorted(activity.discarded)}
        if options.convergence:
            record |= metrics.curves("validation", names, activity.validation)
        if options.personal_every and round % options.personal_every == 0:
            scores = self.evaluator.assess(self.evaluator.clients(), test).values()
            record |= metrics.curves("personalized", names, scores)
        # A checkpoint holds its own round's record, so its time is booked to the next round.
        record |= self._settle()
        figures = migrate_figures(activity.figures)
        # A note that few rounds have must not end a run halfway.
        if taken := (record.keys() - {"undefined"}) & figures.keys():
            raise RunError(f"fed.record cannot set '{min(taken)}', which fedrt records. Rename it.")
        record |= figures
        if validation:
            # The key that Centralized's records have always had.
            record.setdefault("validation_loss", validation["loss"])
        self.store.note(Key("round", round), record)
        # Before the checkpoint, so that no restart gets past a round without its answer.
        if steer:
            self._consult(steer, record)
        self._checkpoint(round)
        return record, test

    def _validate(self, round: int) -> metrics.Scores:
        scores, name = self.evaluator.validate(), str(self.stopping.metric)
        higher = self.evaluator.judge.described[name]["higher"]
        if self.stopping.rank(round, scores[name], higher) and self.config.keep == "best":
            with self.ledger.phase("evaluate"):
                self._store_server()
                self.stopping.keep()
        return scores

    def _consult(self, steer: Steer, record: dict[str, Any]) -> None:
        with self.ledger.phase("evaluate", whole=True):
            module = self.evaluator.global_module()
            if steer(record, None if module is None else serialize(module)):
                self.stopping.request(record["round"])

    def _return_to_best(self) -> bool:
        """Whether the result is an earlier round's, to which all models have now gone back."""
        best = self.stopping.kept_round
        if best is None or best == self.server.round:
            return False
        Snapshot(self.store).roll_back()
        self._load_server(best)
        return True

    def _checkpoint(self, round: int) -> None:
        every, now = self.config.checkpoint.every, time.perf_counter()
        due = now >= self._next_checkpoint if every is None else every and round % every == 0
        if due or (every != 0 and self.stopping.reason(round)):
            with self.ledger.phase("checkpoint"):
                self._keep_server()
                self.checkpoints.save(self.store, round)
            self._next_checkpoint = now + CHECKPOINT_SPACING * (time.perf_counter() - now)

    def _load_server(self, round: int) -> None:
        saved = self.store.get(SERVER)
        assert saved
        self.server.model, self.server.state = self.worker.unpack(saved.copy("cpu"))
        self.server.begin(round)
        self._stored_round = round

    def _store_server(self) -> None:
        """Once a round, or a snapshot would hold the same state twice."""
        if self._stored_round != self.server.round:
            with blame(self.server.round):
                packet = pack([self.server.model, self.server.state], payload=False)
            self.store.put(SERVER, packet.copy("cpu"))
            self._stored_round = self.server.round

    def _keep_server(self) -> None:
        self._store_server()
        self.store.note(CLOCK, self.server.now)
        self.store.note(CONDITIONS, self.conditions())
        self.store.note(IDENTITY, self.observed(self.identity))

    def _settle(self) -> dict[str, Any]:
        """The costs since the last call."""
        costs = self.ledger.settle()
        before, self._traffic = self._traffic, self.pool.traffic()
        for kind, total in self._traffic.items():
            costs["bytes"][kind] = None if total is None else total - (before[kind] or 0)
        return costs
