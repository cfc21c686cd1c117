import contextlib
import json
import shutil
import socket
import subprocess
import sys
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import fedrt
from fedrt.base.errors import InputError, RunError
from fedrt.results.prometheus import Prometheus
from tests.hosts.jobs import ROOT, ROUNDS, free_port, on_one_host, records, until

# A proxy in the environment has no business with loopback.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with OPENER.open(url, timeout=30) as response:
        return response.read().decode()


def scrape(url):
    families = text_string_to_metric_families(fetch(url))
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([own.name, *own.labels.values()]): own.value for own in samples}


def run(host, **settings):
    with contextlib.chdir(host):
        return fedrt.run("job.toml", workers=0, quiet=True, out=host / "run", **settings)


def test_counters_add_up_and_nothing_unmeasured_reads_as_zero():
    first = {
        "round": 1,
        "clients": [4, 7],
        "dropped": [7],
        "train_loss": 2.0,
        "accuracy": 25.0,
        "test_loss": None,
        "bytes": {"payload_up": 100, "kernel": None},
        "seconds": {"total": 3.0, "compute": 3.0, "wait": -1e-18},
    }
    second = first | {"round": 2, "dropped": [], "train_loss": 1.0, "accuracy": None}
    second["simulated_seconds"] = 40.0
    with contextlib.closing(Prometheus("127.0.0.1", 0, rounds=9)) as exporter:
        assert scrape(exporter.url) == {"fedrt_planned_rounds": 9}
        exporter.round(first)
        exporter.round(second)
        found = scrape(exporter.url)
    assert found.pop("fedrt_round_timestamp_seconds") > 0
    assert found == {
        "fedrt_planned_rounds": 9,
        "fedrt_round": 2,
        "fedrt_round_duration_seconds": 3,
        "fedrt_simulated_seconds": 40,
        "fedrt_train_loss": 1,
        "fedrt_accuracy_ratio": 0.25,
        "fedrt_client_visits_total": 4,
        "fedrt_dropped_updates_total": 1,
        "fedrt_traffic_bytes_total payload_up": 200,
        "fedrt_phase_seconds_total compute": 6,
        "fedrt_phase_seconds_total wait": 0,
    }


def test_every_metric_is_served_while_it_is_defined():
    scores = {"auc": 0.75, "recall": 0.5, "per_class_accuracy": [None, 40.0]}
    with contextlib.closing(Prometheus("127.0.0.1", 0, rounds=9)) as exporter:
        exporter.round({"metrics": scores, "personalized_auc": 0.25})
        exporter.round({"metrics": scores | {"recall": None}})
        exporter.round({})
        found = scrape(exporter.url)
    assert found == {
        "fedrt_planned_rounds": 9,
        "fedrt_score global auc": 0.75,
        "fedrt_score 1 global per_class_accuracy": 40,
        "fedrt_score personalized auc": 0.25,
    }


def test_a_run_serves_each_round_and_frees_its_port(host):
    port, seen = free_port(), []
    url = f"http://127.0.0.1:{port}/metrics"
    result = run(host, metrics={"port": port}, on_round=lambda _: seen.append(scrape(url)))
    assert [own["fedrt_round"] for own in seen] == list(range(1, ROUNDS + 1))
    assert seen[-1]["fedrt_accuracy_ratio"] == result.rounds[-1]["accuracy"] / 100
    assert seen[-1]["fedrt_traffic_bytes_total payload_up"] == result.summary["bytes"]["payload_up"]
    socket.create_server(("127.0.0.1", port)).close()


def test_a_port_in_use_is_refused(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=rf"127.0.0.1:{port}: .* Change metrics.port"):
            run(host, metrics={"port": port})
    assert not (host / "run").exists()


@pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="Needs Prometheus."
)
def test_a_real_server_scrapes_a_live_run_and_answers_the_dashboard(launch, host):
    port, web = free_port(), f"127.0.0.1:{free_port()}"
    (host / "hold-server-3").touch()
    words = "run", "job.toml", "out=run", f"metrics.port={port}", "eval.personal_every=1"
    launch(on_one_host(2, *words), host).reach("server-3")
    page = fetch(f"http://127.0.0.1:{port}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)

    example = (ROOT / "examples" / "prometheus.yml").read_text()
    (host / "scrape.yml").write_text(example.replace("9464", str(port)).replace("5s", "500ms"))
    command = ["prometheus", "--config.file=scrape.yml", f"--web.listen-address={web}"]

    def query(expression):
        expression = expression.replace("$run", ".*").replace("$__rate_interval", "1m")
        url = f"http://{web}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with contextlib.suppress(OSError):
            return [float(own["value"][1]) for own in json.loads(fetch(url))["data"]["result"]]

    with subprocess.Popen(command, cwd=host) as server:
        try:
            until(lambda: query("count_over_time(fedrt_round[1m]) > 1"))
            panels = json.loads((ROOT / "examples" / "grafana.json").read_text())["panels"]
            answers = {p["title"]: [query(own["expr"]) for own in p["targets"]] for p in panels}
        finally:
            server.kill()
    assert all(series for panel in answers.values() for series in panel), answers
    assert answers["Progress"] == [[2 / ROUNDS]]
    assert answers["Accuracy"][0] == [records(host / "run")[-1]["accuracy"] / 100]
    assert len(answers["The coordinator's traffic"][0]) == 3


def test_tensorboard_has_one_point_a_round_across_a_resume(host):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def stop(record):
        if record["round"] == 3:
            raise OSError

    with pytest.raises(RunError, match="on_round failed in round 3"):
        run(host, metrics={"tensorboard": True}, checkpoint={"every": 2}, on_round=stop)
    rounds = fedrt.resume(host / "run", quiet=True).rounds
    events = reader.EventAccumulator(str(host / "run" / "tensorboard")).Reload()
    for tag, expected in {
        "accuracy": [record["accuracy"] for record in rounds],
        "metrics/accuracy": [record["accuracy"] for record in rounds],
        "seconds/total": [record["seconds"]["total"] for record in rounds],
        "clients": [4] * ROUNDS,
    }.items():
        assert [point.step for point in events.Scalars(tag)] == list(range(1, ROUNDS + 1))
        assert [point.value for point in events.Scalars(tag)] == pytest.approx(expected)
    assert "bytes/kernel" not in events.Tags()["scalars"]


def test_without_tensorboard_the_install_command_is_named(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r'pip install "\.\[tensorboard\]"'):
        run(host, metrics={"tensorboard": True})
    assert not (host / "run").exists()


def test_a_profile_has_a_track_for_every_rank(launch, host):
    job = launch(on_one_host(3, "run", "job.toml", "out=run", "rounds=2", "profile=true"), host)
    assert job.wait() == 0
    events = json.loads((host / "run" / "trace.json").read_text())
    tracks = {own["args"]["name"]: own["pid"] for own in events if own["ph"] == "M"}
    names = {k: {own["name"] for own in events if own["pid"] == v} for k, v in tracks.items()}
    assert names["coordinator"] >= {"transfer", "wait", "aggregate", "evaluate", "checkpoint"}
    assert "compute" in names["worker 1"] & names["worker 2"]
