"""The checks of one host by itself."""

import os
import platform
import re
import warnings
from pathlib import Path

import torch

import fedrt
from fedrt.doctor.findings import Finding, Journal
from fedrt.doctor.stages import Brief
from fedrt.doctor.trials import Trials, expect
from fedrt.engine import graphs, kernels
from fedrt.launcher.placement import Host
from fedrt.results.hardware import describe_hardware
from fedrt.runtime.job import versions

REPORT = "Please report it, with the file from out=FILE.json."
DRIVER = (
    "See that nvidia-smi works, and install the build of PyTorch for its version of CUDA. "
    "To go without GPUs, set device=cpu."
)
SWITCHES = ("CUDA_", "CUBLAS_", "GLOO_", "NCCL_", "NVIDIA_VISIBLE", "NVIDIA_TF32", "OMP_", "TORCH_")
CONFIDENTIAL = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CRED")


def examine(brief: Brief, journal: Journal) -> None:
    trials = Trials(brief)
    with journal.check("devices", DRIVER) as devices:
        _try_devices(brief.device, devices)
    with journal.check("compiler", "Install GCC or Clang, or name one in CC.") as finding:
        obstacle = kernels.obstacle()
        expect(not obstacle, f"CPUs train on slower operators, because {obstacle}")
        finding.detail = "it builds the CPU's kernels"
    if devices.result != "passed":
        return
    first = None
    with journal.check("fast engine", f"Set engine=sequential. {REPORT}") as finding:
        trials.make_reference()
        first = trials.run(**{"engine.graphs": False})
        engine = first.summary["engine"]
        expect(engine["name"] == "stacked", "LeNet-5 could not be stacked")
        finding.detail = f"{engine['kernel']} kernels, {trials.compare(first)}"
    if not first:
        return

    def same_bits(result: fedrt.Result, what: str) -> str:
        digests = (own.summary["state_sha256"] for own in (first, result))
        expect(len(set(digests)) == 1, f"{what} gave other bits")
        return f"{what} gives the same bits"

    with journal.check("repeatability", f"Compare runs only to rounding. {REPORT}") as finding:
        operators = first.summary["nondeterministic_operators"]
        expect(not operators, f"there is no deterministic form of {' and '.join(operators)}")
        finding.detail = same_bits(trials.run(**{"engine.graphs": False}), "a second run")
    with journal.check("graphs", f"Set engine.graphs=false. {REPORT}") as finding:
        if not devices.data["gpus"]:
            finding.result, finding.detail = "skipped", "they are for GPUs"
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", graphs.FAILED)
                finding.detail = same_bits(trials.run(), "replaying")
    with journal.check("resume", f"Do not rely on resumed runs. {REPORT}") as finding:
        begun = trials.run(rounds=1).folder
        resumed = fedrt.resume(begun, rounds=2, quiet=True, data=trials.data)
        finding.detail = same_bits(resumed, "going on from a checkpoint")
    with journal.check("fedrt run", "Launch with torchrun, or set workers=0.") as finding:
        result = trials.run(workers=None if devices.data["gpus"] else 2)
        seats = [seat["device"] for seat in result.summary["placement"]["seats"]]
        finding.detail = same_bits(result, f"a run on {', '.join(seats)}")


def _try_devices(device: str, finding: Finding) -> None:
    software = versions() | {"python": platform.python_version(), "cuda": torch.version.cuda}
    switches = {name: own for name, own in os.environ.items() if name.startswith(SWITCHES)}
    switches = {name: own for name, own in switches.items() if not CONFIDENTIAL.search(name)}
    finding.data = {"versions": software, "environment": switches}
    host = Host.here(device).measured()
    finding.data |= describe_hardware(bool(host.gpus))
    unwanted = device == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(Path("/dev").glob("nvidia[0-9]*"))
    expect(host.gpus or unwanted or not has_driver, "there is a GPU, but PyTorch cannot use it")
    for gpu in range(host.gpus):
        ones = torch.ones(64, 64, device=f"cuda:{gpu}")
        expect((ones @ ones).sum().item() == 64**3, f"cuda:{gpu} multiplies wrongly")
    names = " and ".join(dict.fromkeys(finding.data["gpus"]))
    gpus = f"{host.gpus} x {names}, {host.gpu_bytes / 1e9:.0f} GB" if host.gpus else "no GPU"
    finding.detail = f"{gpus}; {host.quota} cores; PyTorch {torch.__version__}"
