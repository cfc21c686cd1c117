"""Live metrics. No series is labelled by client or round, so their number stays fixed."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from fedrt.base.errors import InputError
from fedrt.results.observers import Observer

# From a record's key to a gauge's name, its help, and the factor to its base unit.
GAUGES = {
    "round": ("round", "The last finished round.", 1),
    "train_loss": ("train_loss", "The mean loss of the last round's local steps.", 1),
    "test_loss": ("test_loss", "The global model's loss at its last test.", 1),
    "accuracy": ("accuracy_ratio", "The global model's accuracy at its last test.", 0.01),
    "personalized_accuracy": ("personalized_accuracy_ratio", "The clients' mean accuracy.", 0.01),
}


class Prometheus(Observer):
    def __init__(self, host: str, port: int, rounds: int) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "fedrt", "registry": self.registry}
        Gauge("planned_rounds", "The rounds that the run will have.", **common).set(rounds)
        self.visits = Counter("client_visits", "Clients that took part in a round.", **common)
        self.bytes = Counter("traffic_bytes", "Traffic, by how it is counted.", ["kind"], **common)
        self.seconds = Counter("phase_seconds", "The rounds' time, by phase.", ["phase"], **common)
        self.gauges: dict[str, Gauge] = {}
        try:
            self.server, self.thread = start_http_server(port, host, self.registry)
        except OSError as error:
            raise InputError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. "
                "Change metrics.port or metrics.host."
            ) from error
        self.url = f"http://{host}:{self.server.server_port}/metrics"

    def round(self, record: dict[str, Any]) -> None:
        self.visits.inc(len(record["clients"]))
        for kind, size in record["bytes"].items():
            if size is not None:
                self.bytes.labels(kind).inc(size)
        for phase, seconds in record["seconds"].items():
            if phase != "total":
                self.seconds.labels(phase).inc(max(seconds, 0))
        for key, (name, help, factor) in GAUGES.items():
            # A gauge appears with its first value, so that nothing unmeasured reads as 0.
            if record.get(key) is not None:
                if key not in self.gauges:
                    self.gauges[key] = Gauge(name, help, namespace="fedrt", registry=self.registry)
                self.gauges[key].set(record[key] * factor)

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()
        self.thread.join()
