"""CUDA does not survive a fork, so these jobs start afresh."""

import contextlib
import os
import sys

import pytest
import torch

import fedrt
from fedrt.base.errors import RunError
from tests.hosts.jobs import LOOPBACK, MODULE, model, records, summary

GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(not GPUS, reason="Needs a GPU, and --gpu.")
TORCHRUN = ["-m", "torch.distributed.run", *LOOPBACK]


@pytest.fixture
def run(launch, host):
    def finish(out, launcher, *words, gpus=GPUS, **environment):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])
        command = [sys.executable, *launcher, *MODULE, "run", "job.toml", "device=cuda", *words]
        job = launch(lambda: os.execv(sys.executable, [*command, f"out={out}"]), host, environment)
        assert job.wait() == 0
        return host / out

    return finish


def assert_close(first, second):
    torch.testing.assert_close(model(first), model(second), rtol=1e-3, atol=1e-4)


@needs_gpu
def test_one_process_on_a_gpu_agrees_with_the_cpu(run, first_host, unbroken):
    assert_close(run("alone", [], "workers=0"), first_host / "unbroken")


@needs_gpu
@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--nproc-per-node=3"]], ids=["own", "torch"])
@pytest.mark.parametrize(
    ("gpus", "shared", "backend"),
    [(3, "0", "nccl"), (2, "0", "gloo"), (1, "0", "gloo"), (1, "1", "nccl")],
    ids=["a GPU a rank", "a GPU a worker", "a shared GPU", "NCCL on a shared GPU"],
)
def test_every_placement_gives_one_process_s_result(run, launcher, gpus, shared, backend):
    if gpus > GPUS:
        pytest.skip(f"Needs {gpus} GPUs.")
    if shared == "1" and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("Needs NCCL 2.30.")
    setting = {"gpus": gpus, "NCCL_MULTI_RANK_GPU_ENABLE": shared}
    alone = run("alone", [], "workers=0")
    together = run("together", launcher, "workers=2", **setting)
    assert summary(together)["placement"]["backend"] == backend
    assert_close(together, alone)
    # Under Gloo the coordinator sums on the CPU, which may round otherwise than a GPU.
    peer = alone if backend == "nccl" else run("pair", [], "workers=1", gpus=1)
    assert summary(together)["state_sha256"] == summary(peer)["state_sha256"]
    assert (records(together)[0]["bytes"]["kernel"] is None) == (backend == "nccl")
    assert_close(run("pooled", launcher, "workers=2", "transfer=pooled", **setting), alone)


class Hungry(fedrt.FedAvg):
    async def client(self, device, model):
        if model.flat.is_cuda:
            torch.empty(2**50, device=model.flat.device)
        raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_running_out_of_gpu_memory_names_the_setting_to_lower(host, device):
    with contextlib.chdir(host), pytest.raises(RunError, match=r"GPU memory. Lower engine\.stack"):
        fedrt.run("job.toml", algorithm=Hungry, device=device, workers=0, quiet=True)
