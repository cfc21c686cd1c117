"""What a run's times were measured on."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import psutil
import torch


def describe_hardware(with_gpus: bool) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpus = range(torch.cuda.device_count() if with_gpus else 0)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }
