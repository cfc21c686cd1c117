"""Every placement under torchrun, on pretend GPUs or, with --gpu, on real ones."""

import os
import sys

import pytest
import torch

from tests import pretend
from tests.hosts.jobs import FORKED, LOOPBACK, MODULE, model, on_one_host, records, summary


@pytest.fixture
def start(request, launch, host):
    real = request.config.getoption("--gpu")

    def start(out, ranks, gpus, *words, **environment):
        """Without `ranks`, fedrt starts them itself."""
        words = "run", "job.toml", "device=cuda", f"out={out}", *words
        command = [sys.executable, *MODULE, *words]
        if not real:
            environment |= pretend.environment(gpus)
            if ranks:
                return launch(on_one_host(ranks, *words, entry=FORKED), host, environment)
        elif gpus > torch.cuda.device_count():
            pytest.skip(f"Needs {gpus} GPUs.")
        else:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:gpus])
            if ranks:
                command[1:1] = "-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={ranks}"
        return launch(lambda: os.execv(sys.executable, command), host, environment)

    return start


def assert_like_the_cpu(folder, first_host):
    torch.testing.assert_close(model(folder), model(first_host / "unbroken"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("gpus", "transfer", "shared", "devices", "backend"),
    [
        (3, "per_client", "0", "cuda:0 cuda:1 cuda:2", "nccl"),
        (3, "pooled", "0", "cuda:0 cuda:1 cuda:2", "nccl"),
        (2, "per_client", "0", "cpu cuda:0 cuda:1", "gloo"),
        (2, "pooled", "0", "cpu cuda:0 cuda:1", "gloo"),
        (1, "pooled", "0", "cpu cuda:0 cuda:0", "gloo"),
        (1, "pooled", "1", "cuda:0 cuda:0 cuda:0", "nccl"),
    ],
)
def test_every_placement_gives_the_cpu_s_result(
    start, host, first_host, unbroken, gpus, transfer, shared, devices, backend
):
    if shared == "1" and torch.cuda.is_available() and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("Needs NCCL 2.30.")
    job = start("run", 3, gpus, f"transfer={transfer}", NCCL_MULTI_RANK_GPU_ENABLE=shared)
    assert job.wait() == 0
    placement, traffic = summary(host / "run")["placement"], records(host / "run")[0]["bytes"]
    assert " ".join(seat["device"] for seat in placement["seats"]) == devices
    assert (placement["backend"], traffic["kernel"] is None) == (backend, backend == "nccl")
    assert (traffic["collective"] > 0) == (transfer == "pooled")
    assert [file.name for file in host.glob("test-batch-*")] == ["test-batch-8192"]
    assert_like_the_cpu(host / "run", first_host)


def test_fedrt_run_takes_every_gpu_to_the_bits_of_one(start, host, first_host, unbroken):
    for out, gpus in (("one", 1), ("two", 2)):
        assert start(out, None, gpus).wait() == 0
        assert len(summary(host / out)["placement"]["seats"]) == gpus
    assert summary(host / "one")["state_sha256"] == summary(host / "two")["state_sha256"]
    assert_like_the_cpu(host / "one", first_host)
