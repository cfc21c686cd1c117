"""What a deployment would spend, after the last round, to give clients their personal models."""

from collections.abc import Sequence
from typing import Any

from fedrt.simulation.devices import Fleet

Visits = Sequence[tuple[int, dict[str, Any]]]
"""Clients, each with the report of one visit that the last evaluation made."""


def closing_costs(visits: Visits, fleet: Fleet | None, workers: int) -> dict[str, dict[str, Any]]:
    """Those of `personal`, and what fine-tuning adds to them."""
    untuned = [(client, report | (report.get("untuned") or {})) for client, report in visits]
    before, after = (_costs(own, fleet, workers) for own in (untuned, visits))
    added = {key: own and own - before[key] for key, own in after.items()}
    return {"personalization": before, "finetuning": added}


def _costs(visits: Visits, fleet: Fleet | None, workers: int) -> dict[str, Any]:
    # Fetching a model only to be scored with it is the simulator's doing.
    charged = [(client, own) for client, own in visits if own["passes"] or own["size"]]

    def total(key: str) -> Any:
        return sum(report[key] for _, report in charged)

    slowest = fleet and max(
        (fleet.traits(c).seconds(own["down"], own["passes"], own["size"]) for c, own in charged),
        default=0.0,
    )
    return {
        "payload_down": total("down"),
        "payload_up": total("size"),
        "client_flops": total("flops"),
        "seconds": total("seconds") / workers,
        "simulated_seconds": slowest,
    }
