"""What the clients did in a round, and the commit of their states."""

from dataclasses import dataclass, field
from typing import Any

from fedrt.base.errors import Diverged
from fedrt.results.metrics import Scores
from fedrt.results.versions import migrate_scores
from fedrt.runtime.exchange import Outcome
from fedrt.runtime.ledger import Ledger
from fedrt.runtime.outliers import Sent
from fedrt.runtime.store import Key, Store


@dataclass
class Activity:
    round: int
    store: Store
    ledger: Ledger
    drops_nonfinite: bool
    clients: set[int] = field(default_factory=set)
    dropped: set[int] = field(default_factory=set)
    """Those that returned NaN or infinity."""
    discarded: set[int] = field(default_factory=set)
    """Those whose simulated devices dropped out or came too late."""
    steps: int = 0
    loss_sum: float = 0.0
    validation: list[Scores] = field(default_factory=list)
    sent: list[Sent] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    def book(self, client: int, down: int, up: int = 0, new_round: bool = False) -> None:
        self.ledger.book("payload_down", down)
        self.ledger.book("payload_up", up)
        rounds, total_down, total_up = self.store.recall(Key("tally", client), (0, 0, 0))
        tally = rounds + new_round, total_down + down, total_up + up
        self.store.note(Key("tally", client), tally)

    def commit(self, outcome: Outcome, download_booked: bool) -> bool:
        """Whether the upload counts. A client's new state is kept exactly when it does."""
        client, report = outcome.client, outcome.report
        new_round = self.round > 0 and client not in self.clients
        self.book(client, 0 if download_booked else report["down"], report["size"], new_round)
        self.clients.add(client)
        # Work that was in flight in a checkpoint of format 1 has no count.
        self.ledger.count("client_flops", report.get("flops"))
        if outcome.lost:
            self.ledger.book("discarded", report["down"] + report["size"])
            self.discarded.add(client)
            return False
        if not report["finite"]:
            if not self.drops_nonfinite:
                raise Diverged(
                    f"Client {client} returned NaN or infinity in round {self.round}. Lower "
                    "local.lr or set local.clip, or set faults.nonfinite=drop to go on without it."
                )
            self.dropped.add(client)
            return False
        if outcome.state.header is not None or self.store.read(Key("client", client)):
            self.store.put(Key("client", client), outcome.state)
        self.steps += report["steps"]
        self.loss_sum += report["loss_sum"]
        if report.get("norm"):
            self.sent.append(Sent(client, report["norm"], report["steps"]))
        if report.get("validation") is not None:
            self.validation.append(migrate_scores(report["validation"]))
        return True
