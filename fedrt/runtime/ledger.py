"""A round's bytes, arithmetic and seconds, as the coordinator sees them."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fedrt.results.metrics import FLOPS, add
from fedrt.results.trace import Trace

PHASES = ("compute", "transfer", "wait", "aggregate", "evaluate", "checkpoint")
BYTES = ("payload_down", "payload_up", "discarded", "state", "evaluation", "collective")


class Ledger:
    """Each moment belongs to exactly one phase, so the phases add up to the total."""

    def __init__(self, device: torch.device, trace: Trace | None) -> None:
        self.device, self.trace = device, trace
        self.bytes: Counter[str] = Counter()
        self._flops: dict[str, int | None] = dict.fromkeys(FLOPS, 0)
        self._seconds: dict[str, float] = defaultdict(float)
        self._phase = "aggregate"
        self._since = time.perf_counter()
        self.whole: str | None = None
        """The phase that takes in all others for now."""

    @property
    def evaluating(self) -> bool:
        return self._phase == "evaluate"

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """With `whole`, whatever happens inside belongs to this phase."""
        before = self.whole
        outer = self._switch(before or name)
        self.whole = before or (name if whole else None)
        try:
            yield
        finally:
            self.whole = before
            self._switch(outer)

    @contextmanager
    def exchange(self) -> Iterator[dict[str, dict[int, float]]]:
        """Gives tables for what each worker spent while the coordinator waited.

        Their means over the workers leave `wait`, which is then the workers' idle time.
        """
        spent: dict[str, dict[int, float]] = {
            k: defaultdict(float) for k in ("compute", "transfer")
        }
        before = self._seconds.copy()
        yield spent
        counted = {"compute": self._seconds["compute"] - before["compute"], "transfer": 0}
        for phase, by_rank in spent.items():
            if by_rank and not self.whole:
                owed = max(sum(by_rank.values()) / len(by_rank) - counted[phase], 0)
                moved = min(owed, self._seconds["wait"] - before["wait"])
                self._seconds["wait"] -= moved
                self._seconds[phase] += moved

    def book(self, kind: str, size: int) -> None:
        self.bytes["evaluation" if self.evaluating else kind] += size

    def count(self, kind: str, flops: int | None) -> None:
        if not self.evaluating:
            self._flops[kind] = add(self._flops[kind], flops)

    def settle(self) -> dict[str, Any]:
        """The costs since the last call."""
        self._switch(self._phase)
        seconds = {phase: self._seconds[phase] for phase in PHASES}
        costs = self._flops | {
            "bytes": {kind: self.bytes[kind] for kind in BYTES},
            "seconds": {"total": sum(seconds.values())} | seconds,
        }
        self._flops = dict.fromkeys(FLOPS, 0)
        self.bytes.clear()
        self._seconds.clear()
        return costs

    def _switch(self, phase: str) -> str:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        if self.trace:
            self.trace.add(0, self._phase, time.time() - (now - self._since), now - self._since)
        previous, self._phase, self._since = self._phase, phase, now
        return previous
