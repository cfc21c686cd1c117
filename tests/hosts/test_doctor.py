"""`fedrt doctor` as a user runs it. Faults are planted in its processes through sitecustomize."""

import json
import os
import sys

import pytest

from tests import pretend
from tests.hosts.jobs import ROOT, free_port, on_one_host


def alone(*words):
    return lambda: os.execv(sys.executable, [sys.executable, "-Pm", "fedrt", "doctor", *words])


def planted(host, code):
    """The code runs in the checks' processes alone."""
    (site := host / "site").mkdir()
    body = "".join(f"    {line}\n" for line in code.splitlines())
    guard = "import os, sys, time\nif 'fedrt.doctor' in sys.orig_argv:\n"
    (site / "sitecustomize.py").write_text(guard + body)
    return {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}


def results(host):
    return {own["check"]: own for own in json.loads((host / "d.json").read_text())["checks"]}


def failed(host):
    return [name for name, own in results(host).items() if own["result"] == "FAILED"]


def test_a_sound_cluster_passes_under_each_placement_with_rates(launch, host):
    environment = pretend.environment(3) | dict.fromkeys(
        ("FEDRT_SECRET", "NVIDIA_API_KEY", "TORCH_HUB_TOKEN"), "not for bug reports"
    )
    job = launch(on_one_host(3, "doctor", "out=d.json"), host, environment)
    status, found = job.wait(seconds=300), results(host)
    assert failed(host) == [name for name in found if "compiler" in name and status]
    assert {own["result"] for name, own in found.items() if "compiler" not in name} == {"passed"}
    for stage, backend in (("as launched", "nccl"), ("coordinator on the CPU", "gloo")):
        assert backend in found[f"{stage}: handshake"]["detail"]
        assert "nccl" in found[f"{stage}: collectives"]["detail"]
        assert found[f"{stage}: link 0 to 2"]["data"]["bytes_per_second"] > 0
        assert f"{stage}: transfer=pooled" in found
    assert job.output.count("MB/s") == 6
    assert "not for bug reports" not in (host / "d.json").read_text()


def test_faults_get_their_remedies_and_a_stuck_link_its_ranks(launch, host):
    hang = (
        "if os.environ.get('RANK') == '2':\n"
        "    import torch.distributed as dist\n"
        "    dist.new_group = lambda *_, **__: time.sleep(600)"
    )
    environment = planted(host, hang) | {"CC": "/no/such/compiler"}
    (host / "msgpack.py").write_text("raise SystemExit('a file of the user')")
    job = launch(alone("out=d.json", "timeout=60"), host, environment)
    assert job.wait(seconds=300) == 1
    assert failed(host) == ["compiler", "CPU ranks: handshake"]
    assert "could not connect over gloo to ranks" in results(host)["CPU ranks: handshake"]["detail"]
    assert results(host)["resume"]["result"] == "passed"
    assert job.output.count("Remedy:") == 2


def test_a_wrong_engine_fails(launch, host):
    wrong = (
        "from fedrt.engine import operators\n"
        "right = operators.linear_by_client\n"
        "operators.linear_by_client = lambda *given: right(*given) * 1.015\n"
        "from fedrt.engine import kernels\n"
        "kernels.obstacle = lambda: 'it is planted'"
    )
    assert launch(alone("out=d.json"), host, planted(host, wrong)).wait() == 1
    assert "fast engine" in failed(host)


def test_a_process_that_never_answers_cannot_hang_it(launch, host):
    job = launch(alone("timeout=1"), host, planted(host, "time.sleep(600)"))
    assert job.wait() == 1
    assert "no answer within 1 seconds" in job.output


def test_a_rank_that_never_comes_cannot_hang_it(launch, host):
    ranks = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    job = launch(alone("timeout=1"), host, ranks | {"MASTER_PORT": str(free_port())})
    assert job.wait() == 1
    assert "did not answer" in job.output


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("out=mine.json", "is not the doctor's"),
        ("out=no/folder.json", "Cannot write"),
        ("devise=cpu", "Did you mean 'device'"),
        ("timeout=0", "impossible"),
        ("gfl1", "its own model"),
    ],
)
def test_bad_words_are_refused_at_once(fedrt_command, tmp_path, word, message):
    (tmp_path / "mine.json").write_text("{}")
    status, _, error = fedrt_command("doctor", word)
    assert (status, message in error) == (2, True)
