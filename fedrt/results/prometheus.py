"""Live metrics. No series is labelled by client or round, so their number stays fixed."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedrt.base.errors import InputError
from fedrt.results.metrics import ALWAYS
from fedrt.results.observers import Observer

GAUGES = {
    "planned_rounds": "The rounds that the run will have.",
    "round": "The last finished round.",
    "round_duration_seconds": "How long the last round took.",
    "round_timestamp_seconds": "When the last round ended, in Unix time.",
    "simulated_seconds": "The time on the simulated devices' clock.",
    "train_loss": "The mean loss of the last round's local steps.",
    "test_loss": "The global model's loss at its last test.",
    f"{ALWAYS}_ratio": f"The global model's {ALWAYS} at its last test.",
    f"personalized_{ALWAYS}_ratio": f"The clients' mean {ALWAYS} at their last test.",
}
SCORE = "A metric at its last test, in its own unit. `class` is set for one with a value for each."
# From a counter to its help and its labels.
COUNTERS = {
    "client_visits": ("Clients that took part in a round.", []),
    "dropped_updates": ("Updates that were dropped for holding NaN or infinity.", []),
    "client_flops": ("The clients' floating-point operations.", []),
    "traffic_bytes": ("Traffic, by how it is counted. The kinds overlap.", ["kind"]),
    "phase_seconds": ("The rounds' time, by phase.", ["phase"]),
}


class Prometheus(Observer, Collector):
    """A scrape sees whole rounds. A series appears with its first value, so none is a false 0."""

    def __init__(self, host: str, port: int, rounds: int) -> None:
        self._gauges: dict[str, float] = {"planned_rounds": rounds}
        self._scores: dict[tuple[str, str], Any] = {}
        self._counts: dict[tuple[str, ...], float] = defaultdict(float)
        self._lock = threading.Lock()
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, self._thread = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}. "
                "Change metrics.port or metrics.host."
            ) from error
        self.url = (
            f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"
        )

    def round(self, record: dict[str, Any]) -> None:
        plain = "round", "simulated_seconds", "train_loss", "test_loss"
        gauges = {key: record.get(key) for key in plain}
        for key in (ALWAYS, f"personalized_{ALWAYS}"):
            gauges[f"{key}_ratio"] = record.get(key) and record[key] / 100
        scores = {(kind, name): value for kind, name, value in _scores_in(record)}
        counts: dict[tuple[str, ...], float | None] = {}
        # A private run withholds its costs, and a round's time would tell the size of its cohort.
        if phases := dict(record.get("seconds", {})):
            gauges["round_duration_seconds"] = phases.pop("total")
            gauges["round_timestamp_seconds"] = time.time()
            counts = {
                ("client_visits",): len(record["clients"]),
                ("dropped_updates",): len(record.get("dropped", ())),
                ("client_flops",): record.get("client_flops"),
                **{("traffic_bytes", kind): size for kind, size in record["bytes"].items()},
                **{("phase_seconds", phase): seconds for phase, seconds in phases.items()},
            }
        with self._lock:
            self._gauges |= {name: value for name, value in gauges.items() if value is not None}
            self._scores |= scores
            for series, count in counts.items():
                if count is not None:
                    # Rounding can leave a phase just below 0, which would read as a reset.
                    self._counts[series] += max(count, 0)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            gauges, scores, counts = dict(self._gauges), dict(self._scores), dict(self._counts)
        for name, value in gauges.items():
            yield GaugeMetricFamily(f"fedrt_{name}", GAUGES[name], value)
        scored = GaugeMetricFamily("fedrt_score", SCORE, labels=["kind", "metric", "class"])
        for labels, score in scores.items():
            for place, value in enumerate(score) if isinstance(score, list) else [(None, score)]:
                # One that has become undefined goes, or its last value would seem to hold.
                if isinstance(value, int | float):
                    scored.add_metric(labels if place is None else [*labels, str(place)], value)
        yield scored
        for name, (help, labels) in COUNTERS.items():
            family = CounterMetricFamily(f"fedrt_{name}", help, labels=labels)
            for (counter, *values), count in counts.items():
                if counter == name:
                    family.add_metric(values, count)
            yield family

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


def _scores_in(record: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """A round's scores, each with its kind and its metric."""
    for key, kind in (("metrics", "global"), ("validation", "global_validation")):
        if isinstance(found := record.get(key), dict):
            yield from ((kind, name, value) for name, value in found.items())
    for key, value in record.items():
        kind, _, name = key.partition("_")
        if name and kind in ("personalized", "validation"):
            yield kind, name, value
