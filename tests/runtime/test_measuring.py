import json
import sys
import time

import pytest

from fedrt import FedAvg
from tests.support import Vector, constant_clients

THOUSAND = constant_clients(*[2] * 5) | {"model": lambda: Vector(1000), "rounds": 2}


@pytest.mark.parametrize("transfer", ["per_client", "pooled"])
@pytest.mark.parametrize(("algorithm", "size"), [("fedavg", 20_000), ("scaffold", 40_000)])
def test_bytes_of_a_thousand_weights_and_five_clients(train, algorithm, size, transfer):
    result = train(algorithm=algorithm, workers=2, transfer=transfer, **THOUSAND)
    for traffic in (record["bytes"] for record in result.rounds):
        assert traffic["payload_down"] == traffic["payload_up"] == size
        moved = 2 * size if transfer == "per_client" else 2 * size // 5
        assert traffic["tensor"] == moved + traffic["state"] + traffic["evaluation"]
        assert traffic["collective"] == (0 if transfer == "per_client" else moved)
        if sys.platform == "linux":
            assert traffic["kernel"] >= traffic["tensor"] + traffic["control"] > traffic["tensor"]
    # SCAFFOLD's control goes to the coordinator after each visit, and comes back for the next.
    states = [record["bytes"]["state"] for record in result.rounds]
    assert states == ([20_000, 40_000] if algorithm == "scaffold" else [0, 0])
    assert [row["payload_up"] for row in result.clients] == [2 * size // 5] * 5
    assert result.summary["bytes"]["payload_up"] == 2 * size


def test_one_process_claims_no_transport(train):
    traffic = train(**THOUSAND).rounds[0]["bytes"]
    assert (traffic["payload_up"], traffic["tensor"], traffic["kernel"]) == (20_000, 0, None)


def test_the_coordinators_pooled_tensors_do_not_grow_with_the_cohort(train):
    settings = constant_clients(*[1] * 40) | {"model": lambda: Vector(1000), "transfer": "pooled"}
    small, large = (train(workers=2, cohort=n, **settings).rounds[0]["bytes"] for n in (4, 40))
    assert large["payload_up"] == 10 * small["payload_up"]
    assert large["tensor"] == small["tensor"]


class Sleeping(FedAvg):
    async def train(self, device, model):
        time.sleep(0.2)
        return await device.train(model)


@pytest.mark.parametrize(
    ("workers", "transfer"), [(0, "per_client"), (2, "per_client"), (2, "pooled")]
)
def test_a_sleep_in_training_is_never_booked_as_transfer(train, workers, transfer):
    # Of two workers, one gets two clients and the other waits.
    settings = constant_clients(1, 1, 1) | {"rounds": 4, "engine.stack": 1, "transfer": transfer}
    times = [
        record["seconds"]
        for record in train(algorithm=Sleeping, workers=workers, **settings).rounds
    ]
    for seconds in times:
        assert seconds["compute"] + seconds["wait"] > 0.3
        assert seconds["total"] == pytest.approx(sum(seconds.values()) / 2)
    # A busy machine can delay any one transfer. A booked sleep would show in every round.
    assert min(seconds["transfer"] for seconds in times) < 0.2


def test_a_profile_has_the_coordinator_and_each_worker(train):
    result = train(workers=2, profile=True, **THOUSAND)
    trace = json.loads((result.folder / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    spans = [event for event in events if event["ph"] == "X"]
    assert {event["pid"] for event in spans} == {1, 2, 3}
    assert {"compute", "transfer", "evaluate"} <= {event["name"] for event in spans}
    assert all(event["dur"] >= 0 for event in spans)
