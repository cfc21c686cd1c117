"""The coordinator's side of visits: their tasks go out, and their outcomes stream back."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedrt.base.streams import stream
from fedrt.runtime.folding import Fold
from fedrt.runtime.pool import Pool
from fedrt.runtime.scheduling import make_stacks
from fedrt.runtime.store import Key, Store
from fedrt.runtime.visit import NO_STATE, Stored, Terms, is_wrapped
from fedrt.simulation.compression import Code
from fedrt.simulation.devices import Fleet
from fedrt.transport.packing import Message, Packer, Packet, pack
from fedrt.transport.tensors import LEADER

Pending = dict[str, Any]
"""What `Federation.dispatch` returns."""

NO_DOWNLOAD = pack({})


@dataclass(frozen=True)
class Outcome:
    """What came of a visit. Nothing of it is committed yet."""

    client: int
    report: dict[str, Any]
    upload: Packet
    state: Packet
    lost: bool = False
    """Whether the simulated device dropped out or came too late."""

    def freeze(self) -> list[Any]:
        """As plain data, to wait in a method's state."""
        text = json.dumps([self.client, self.report, self.upload.header, self.state.header])
        return [text, self.upload.buffer, self.state.buffer]

    @staticmethod
    def thaw(frozen: list[Any]) -> "Outcome":
        text, upload, state = frozen
        client, report, sent, kept = json.loads(text)
        # Copies, since a view into a checkpoint is not aligned for its values.
        return Outcome(client, report, Packet(sent, upload.clone()), Packet(kept, state.clone()))


class Exchange:
    """Runs dispatches of one procedure, in stacks."""

    def __init__(
        self, pool: Pool, store: Store, fleet: Fleet | None, pendings: Sequence[Pending], round: int
    ) -> None:
        self.pool, self.store, self.ledger, self.site = pool, store, pool.ledger, pool.own.site
        self.config, self.round, self.procedure = pool.own.config, round, pendings[0]["procedure"]
        wrapped, code = is_wrapped(round, self.ledger.evaluating), self.config.compression
        self.fleet = fleet if wrapped else None
        self.code = code if wrapped and isinstance(code, Code) and code.direction != "up" else None
        # Evaluation is the simulator's own traffic, so it need not mimic a deployment.
        self.transfer = "per_stack" if self.ledger.evaluating else self.config.transfer
        self.calls = {
            client: (pending, shared)
            for pending, shared in zip(pendings, map(self._shared, pendings), strict=True)
            for client in pending["clients"]
        }
        if len(self.calls) < sum(len(pending["clients"]) for pending in pendings):
            raise ValueError("A client was dispatched again before its last work was collected.")
        self._downloads: dict[int, int] = {}

    def outcomes(self, fold: Fold) -> Iterator[Outcome]:
        """In the order of the stacks. Sums that the workers form go straight into `fold`."""
        if not self.calls:
            return
        size, pooled = self.site.job.partition.size, self.transfer == "pooled"
        stacks = make_stacks(list(self.calls), size, self.config.engine.stack or 1)
        if pooled:
            self._share(next(iter(self.calls.values()))[1])
        held: dict[str, Any] = {}
        # Dealt in turn, a worker's sums are the same in every run with that many workers.
        replies = self.pool.map(map(self._task, stacks), in_turn=pooled)
        for reply, stack in zip(replies, stacks, strict=True):
            *packets, sums = reply.packets
            fold.merge(self.site.unpack(sums), reply.body["marks"])
            for name, form in reply.body["held"].items():
                if held.setdefault(name, form) != form:
                    raise ValueError(f"Clients upload values of different shapes as '{name}'.")
            visits = zip(stack, reply.body["reports"], packets[::2], packets[1::2], strict=True)
            for client, report, upload, state in visits:
                self.ledger.book("state", state.size)
                yield Outcome(client, report | {"down": self._downloads.pop(client)}, upload, state)
        if pooled:
            self._reduce(held, fold)

    def download_sizes(self) -> dict[int, int]:
        """Without running anything. Only a code with a memory needs the client's state."""
        remembers = self.code and self.code.error_feedback
        return {
            client: shared.size
            + self._own(pending, client, self._state(client) if remembers else NO_STATE).size
            for client, (pending, shared) in self.calls.items()
        }

    def _state(self, client: int) -> Packet:
        return self.store.get(Key("client", client)) or NO_STATE

    def _shared(self, pending: Pending) -> Packet:
        if not self.code:
            return pack(pending["shared"])
        if self.code.error_feedback:
            return NO_DOWNLOAD
        random = stream(self.config.seed, pending["round"], pending["procedure"], "down")
        return pack(self.code.download(pending["shared"], {}, random))

    def _own(self, pending: Pending, client: int, state: Packet) -> Packet:
        own = pending["own"].get(client, {})
        if self.code:
            # With error feedback each device has its own copy, so no download is shared.
            own = pending["shared"] | own if self.code.error_feedback else own
            random = stream(self.config.seed, pending["round"], client, "down")
            own = self.code.download(own, Stored.open(self.site, state).copies, random)
        return pack(own) if own else NO_DOWNLOAD

    def _task(self, stack: list[int]) -> Message:
        """Made when a worker is ready for it, so that only the states in flight are in memory."""
        terms, common, personal = [], [], []
        for client in stack:
            pending, shared = self.calls[client]
            state = self._state(client)
            own = self._own(pending, client, state)
            down = self._downloads[client] = shared.size + own.size
            budget = None
            if self.fleet and self.fleet.options.partial:
                # The upload is taken to be as large as the download would be under its own code.
                whole = self.code and self.code.direction == "down"
                up = Packer([pending["shared"], pending["own"].get(client)]).size if whole else down
                budget = self.fleet.budget(client, down, up)
            terms.append(Terms(client, pending["round"], pending["repeats"].get(client, 0), budget))
            common.append(shared)
            personal.append((own, state))
            self.ledger.book("state", state.size)
        common = common[: {"per_client": len(stack), "per_stack": 1, "pooled": 0}[self.transfer]]
        if self.ledger.evaluating:
            self.ledger.book("evaluation", common[0].size + sum(own.size for own, _ in personal))
        body = {"kind": "visit", "procedure": self.procedure, "round": self.round, "terms": terms}
        body |= {"evaluating": self.ledger.evaluating, "transfer": self.transfer}
        return Message(body, [*common, *itertools.chain(*personal)])

    def _share(self, shared: Packet) -> None:
        body = {"kind": "share", "shared": [shared.header, shared.size]}
        with self.ledger.phase("transfer", whole=True):
            self.pool.everyone(lambda rank: Message(body, [shared] * (rank <= LEADER)))
        self._book_collective(shared.size)

    def _reduce(self, held: dict[str, Any], fold: Fold) -> None:
        body = {"kind": "reduce", "held": held}
        with self.ledger.phase("transfer", whole=True):
            replies = self.pool.everyone(lambda rank: Message(body | {"answer": rank <= LEADER}))
        for reply in replies:
            fold.merge(self.site.unpack(reply.packets[0]), {})
        self._book_collective(sum(size for _, size in held.values()))

    def _book_collective(self, size: int) -> None:
        self.ledger.book("collective", size * sum(rank > LEADER for rank in self.pool.ranks))
