"""The server's half of evaluation. It changes no training state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrt.base.streams import seeded, stream
from fedrt.engine.judge import LOSS, Judge, Verdict
from fedrt.plugin.algorithm import Algorithm
from fedrt.plugin.weights import Weights
from fedrt.results.metrics import Scores, mean
from fedrt.runtime.assessment import Personal, before_finetune, of_test
from fedrt.runtime.driver import blame
from fedrt.runtime.server import Server
from fedrt.runtime.visit import ASSESS, ASSESS_TUNED, EXPORT, VALIDATE
from fedrt.scoring import Tally, join
from fedrt.transport.packing import Message, pack, unpack

CPU = torch.device("cpu")


class Evaluator:
    def __init__(self, server: Server) -> None:
        self.server, self.job, self.config = server, server.job, server.config
        self.algorithm = server.config.algorithm

    @property
    def judge(self) -> Judge:
        return self.server.worker.engine.judge

    @property
    def personalizes(self) -> bool:
        """Whether a client is scored with another model than the server's one."""
        return self.config.eval.name == "last_local" or self._overrides("serve", "personal")

    def global_model(self) -> Weights | None:
        with self._evaluating():
            return self.algorithm.global_model(self.server)

    def global_module(self) -> nn.Module | None:
        if not (model := self.global_model()):
            return None
        return self.server.worker.engine.architecture(model.architecture).instantiate(model)

    def test(self) -> Tally | None:
        """The global model on the whole test set."""
        model, size = self.global_model(), len(self.job.test_rows)
        return None if model is None or not size else self._tally("test", model, size)

    def validate(self) -> Scores:
        """The global model on the members' pooled rows, or the mean over their own models."""
        model = None if self._overrides("serve", "personal") else self.global_model()
        if model is None or not len(self.job.pooled_validation_rows):
            clients = self.clients()
            scores = self._ask(VALIDATE, clients)[1].values() if clients else ()
            return {name: mean(own[name] for own in scores) for name in self.judge.described}
        tally = self._tally("validate", model, len(self.job.pooled_validation_rows))
        with self._evaluating():
            pooled = self.judge.verdict(tally).scores
        # Rounded as format 1 did, since on a plateau the last bit decides when a run stops.
        return pooled if "weights" in tally else pooled | {LOSS: tally["losses"].mean().item()}

    def verdict(self, test: Tally) -> Verdict:
        with self.server.ledger.phase("evaluate", whole=True), blame(self.server.round):
            return self.judge.verdict(test)

    def clients(self, newcomers: bool = False) -> list[int]:
        """Those to evaluate: the same ones every time."""
        members, limit = self.job.members, self.config.eval.clients
        start, count = (
            (members, self.job.partition.clients - members) if newcomers else (0, members)
        )
        if count <= limit:
            return list(range(start, start + count))
        drawn = stream(self.config.seed, "evaluated", start).choice(count, limit, replace=False)
        return sorted((drawn + start).tolist())

    def assess(self, clients: list[int], test: Tally | None = None) -> dict[int, Scores]:
        if not clients:
            return {}
        if not (test and self._serves_global_model(clients)):
            return self._ask(ASSESS, clients)[1]
        with self._evaluating():
            shared = dict(zip(clients, self._shares(test, clients), strict=True))
        if not self.config.finetune.epochs:
            return shared
        tuned = self._ask(ASSESS_TUNED, clients)[1]
        return {client: before_finetune(shared[client]) | own for client, own in tuned.items()}

    def export(self, client: int) -> Personal:
        model: Personal = self._ask(EXPORT, [client])[0]["model"][client]
        return model

    def _shares(self, test: Tally, clients: list[int]) -> Iterator[Scores]:
        """Clients often have one test set, which is then scored once."""
        scored, scores = None, Scores()
        for client in clients:
            rows = self.job.partition.rows(client, "test")
            if scored is None or not np.array_equal(rows, scored):
                scored, scores = rows, of_test(self.judge.verdict(test, rows))
            yield dict(scores)

    def _tally(self, kind: str, model: Weights, size: int) -> Tally:
        """Each worker takes a share of the rows."""
        # Shares are whole batches, so every example meets the same arithmetic on any worker count.
        pool = self.server.pool
        batch = pool.own.engine.test_batch
        share = -(-size // (len(pool.ranks) * batch)) * batch
        with self._evaluating():
            packet, body = pack(model), {"kind": kind, "round": self.server.round}
            spans = [(start, min(start + share, size)) for start in range(0, size, share)]
            replies = list(pool.map(Message(body | {"rows": span}, [packet]) for span in spans))
            pool.ledger.book("evaluation", sum(packet.size + r.packets[0].size for r in replies))
            return join([unpack(r.packets[0], pool.own.site.layout, CPU) for r in replies])

    def _ask(self, procedure: str, clients: list[int]) -> tuple[Any, dict[int, Scores]]:
        with self._evaluating():
            needed = self.config.eval.name == "current" or clients[-1] >= self.job.members
            download = self.algorithm.serve(self.server, clients) if needed else {}
            return self.server.exchange(self.server.describe(procedure, clients, download))

    def _overrides(self, *hooks: str) -> bool:
        kind = type(self.algorithm)
        return any(getattr(kind, hook) is not getattr(Algorithm, hook) for hook in hooks)

    def _serves_global_model(self, clients: list[int]) -> bool:
        """If so, one test pass answers for every client, however much their test sets overlap."""
        return (
            not (self.personalizes or self._overrides("global_model"))
            and self.judge.by_example
            and self.job.partition.test_sample is None
            and clients[-1] < self.job.members
            and not any(len(self.job.partition.rows(client, "validation")) for client in clients)
        )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        server = self.server
        model, state = server.model, server.state
        with server.ledger.phase("evaluate", whole=True), blame(server.round):
            server.state = _copy_containers(state)
            try:
                with seeded(self.config.seed, server.round, "evaluate"):
                    yield
            finally:
                server.model, server.state = model, state


def _copy_containers(value: Any) -> Any:
    """Weights and tensors are shared, since a server may hold one for every client."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    return copy.copy(value) if isinstance(value, np.ndarray) and value.size < 2**16 else value
