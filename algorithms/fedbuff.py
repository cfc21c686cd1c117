"""FedBuff (Nguyen et al., 2022, "Federated Learning with Buffered Asynchronous Aggregation").

Clients train without waiting for each other. When K updates have arrived, on the simulated clock:

    w ← w + η_s/K · Σ s(τ_i) Δ_i,  with  s(τ) = (1 + τ)^−a

The staleness τ_i is the number of rounds since client i downloaded. A round is one such step.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fedrt import Algorithm, Device, Federation, Mean, Upload, Weights

# A round ends short after this many lost uploads for each one that it wants.
PATIENCE = 100


class Asynchronous(Algorithm):
    defaults: ClassVar[dict[str, Any]] = {"devices": "phones"}
    asynchronous: ClassVar[bool] = True

    concurrency: PositiveInt | None = None
    """How many clients train at once: by default the cohort."""
    exponent: NonNegativeFloat = 0.5
    """a, in the weight of a stale update. With 0, staleness does not count."""

    def arrivals(self, fed: Federation, count: int) -> Iterator[tuple[float, dict[str, Any]]]:
        """The next uploads, each with its staleness weight. A free client replaces each."""
        flying, arrivals = fed.state.setdefault("flying", []), list[dict[str, Any]]()
        for _ in range(count * PATIENCE):
            busy = {client for pending in flying for client in pending["clients"]}
            for client in fed.sample((self.concurrency or fed.cohort) - len(flying), busy):
                flying.append(fed.dispatch(self.client, [client], model=fed.model))
            if not flying:
                break
            if (reply := fed.collect_first(flying)).clients:
                age = fed.round - reply.round
                arrivals += [{"client": reply.clients[0], "seconds": fed.seconds, "staleness": age}]
                yield (1 + age) ** -self.exponent, reply.values
            if len(arrivals) == count:
                break
        fed.state["version"] = fed.state.get("version", 0) + bool(arrivals)
        fed.record(model_version=fed.state["version"], arrivals=arrivals)

    @abstractmethod
    async def client(self, device: Device, model: Weights) -> Upload: ...


class FedBuff(Asynchronous):
    """The server steps whenever a buffer of updates is full."""

    buffer: PositiveInt = 10
    """K, the updates in a step."""
    server_lr: PositiveFloat = 1.0

    def server(self, fed: Federation) -> None:
        arrivals = self.arrivals(fed, self.buffer)
        steps = [own["update"] | weight * own["update"].parameters for weight, own in arrivals]
        if steps:
            mean = sum(steps[1:], steps[0]) / len(steps)
            fed.model = (fed.model + self.server_lr * mean.parameters) | mean.buffers

    async def client(self, device: Device, model: Weights) -> Upload:
        trained = await device.train(model)
        # Buffers travel as values: stale changes could take a variance below zero.
        return {"update": Mean(trained.update | trained.weights.buffers)}
