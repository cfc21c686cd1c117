"""The federation of a private run. A method's server half sees only what has been released."""

from collections.abc import Collection, Iterable
from typing import Any, NoReturn, cast

import torch

from fedrt.base.errors import InputError
from fedrt.base.streams import seeded
from fedrt.plugin.device import Device
from fedrt.plugin.federation import Procedure
from fedrt.plugin.messages import Each, Reply
from fedrt.plugin.weights import Weights
from fedrt.results.folder import RunFolder
from fedrt.runtime.exchange import Pending
from fedrt.runtime.pool import Pool
from fedrt.runtime.server import Server
from fedrt.runtime.store import Store
from fedrt.simulation.noise import PublicNoise, SecretNoise
from fedrt.simulation.privacy import DOWNLOAD, UPLOAD, Gaussian, unprotected
from fedrt.transport.packing import pack

REHEARSED_ROUNDS = 1000


class Unseen:
    """Stands for the round's clients. It can be handed to `ask`, and cannot be looked into."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise unprotected("its server looks at which clients take part, or at how many")

    __iter__ = __len__ = __contains__ = __getitem__ = __add__ = __radd__ = tolist = _refuse

    def __eq__(self, other: object) -> NoReturn:
        self._refuse()


COHORT = cast(list[int], Unseen())


class PrivateServer(Server):
    private = True
    noise: PublicNoise | SecretNoise

    def __init__(self, pool: Pool, store: Store, privacy: Gaussian) -> None:
        self.privacy, self._rehearsing = privacy, False
        super().__init__(pool, store)

    def prepare(self, folder: RunFolder, done: int) -> None:
        seed = self.privacy.seed
        self.noise = (
            SecretNoise(folder.secret(done))
            if seed is None
            else PublicNoise(seed, self.config.seed)
        )

    def rehearse(self) -> None:
        """Runs the server half without clients, so that a round's refusal comes before round 1."""
        kept, done = (self.model, self.state), self.round
        self.model, self.state = self.worker.unpack(pack(kept, payload=False).copy("cpu"))
        self._rehearsing = True
        try:
            for round in range(done + 1, min(self.rounds, done + REHEARSED_ROUNDS) + 1):
                self.begin(round)
                with seeded(self.config.seed, round, "server"):
                    self.config.algorithm.server(self)
            self._asked = True
            with seeded(self.config.seed, self.round, "evaluate"):
                self.config.algorithm.global_model(self)
                self.config.algorithm.serve(self, [0])
        except InputError:
            raise
        except Exception:
            pass  # If it is more than the lack of clients, the real round reports it.
        finally:
            (self.model, self.state), self._rehearsing = kept, False
            self.begin(done)

    def begin(self, round: int) -> None:
        super().begin(round)
        self._asked = False
        self._pending: Pending | None = None

    @property
    def seconds(self) -> float:
        raise unprotected("its server reads the clock, which shows the slowest client")

    def size(self, client: int) -> int:
        raise unprotected("its server reads a client's number of examples")

    @property
    def pooled(self) -> Device:
        raise unprotected("its server reads the clients' data")

    @property
    def unlabelled(self) -> Device:
        if self.job.dataset.train.owners is not None:
            raise unprotected("its server's unlabelled examples are taken from clients")
        return super().unlabelled

    def sample(self, count: int | None = None, busy: Collection[int] | None = None) -> list[int]:
        is_cohort = count is None and busy is None and self.round and not self.ledger.evaluating
        return COHORT if is_cohort else super().sample(count, busy)

    def ask(self, procedure: Procedure, clients: Iterable[int], /, **download: Any) -> Reply:
        return self.collect(self.dispatch(procedure, clients, **download))

    def dispatch(self, procedure: Procedure, clients: Iterable[int], /, **download: Any) -> Pending:
        if clients is not COHORT or self._asked or self.ledger.evaluating:
            raise unprotected("it asks clients outside the round's one sample")
        model = download.get(DOWNLOAD)
        if not isinstance(model, Weights):
            raise unprotected("its clients do not all download one model")
        if any(isinstance(value, Each) for value in download.values()):
            raise unprotected("a download of Each would tell its server who takes part")
        if model.buffers.size:
            raise InputError(
                "privacy=gaussian cannot share a model's buffers: noise would make BatchNorm's "
                "variances negative. Use GroupNorm, or algorithm=fedbn, which keeps them private."
            )
        cohort = [] if self._rehearsing else self._poisson_sample()
        self._asked, self._pending = True, self.describe(self._name(procedure), cohort, download)
        return {"round": self.round}

    def collect(self, pending: Pending) -> Reply:
        """Even an empty cohort gives noise, or its emptiness would show."""
        own, self._pending = self._pending, None
        if not own or pending["round"] != self.round or self.ledger.evaluating:
            raise unprotected("it collects a round's uploads twice, or after that round")
        model: Weights = own["shared"][DOWNLOAD]
        if self._rehearsing:
            return Reply(
                COHORT, {UPLOAD: model.like(torch.full_like(model.flat, 1e-6))}, self.round
            )
        total = super().collect(own).values.get(UPLOAD) or model.zeros()
        if total.layout is not model.layout:
            raise unprotected("its update covers other layers than its download")
        normal = self.noise.normal(self.round, model.size)
        released = self.privacy.release(total, self.job.cohort, normal)
        return Reply(COHORT, {UPLOAD: released}, self.round)

    def _poisson_sample(self) -> list[int]:
        """A binomial number of uniform draws, which is what the accountant assumes."""
        rate = self.job.cohort / self.job.population
        count = self.noise.stream(self.round, "server", "cohort").binomial(
            self.job.population, rate
        )
        return self.job.draw(self.noise.stream(self.round, "cohort"), count)
