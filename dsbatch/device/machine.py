"""The hardware and software versions that are stored with a measurement."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from dsbatch.device.collectives import RankGroup


def describe_machine(ranks: RankGroup) -> dict[str, Any]:
    device = ranks.device.type
    return {
        "device": device,
        "device_name": torch.cuda.get_device_name(ranks.device) if device == "cuda" else _processor(),
        "ranks": ranks.size,
        "threads_per_rank": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "deepspeed")},
    }


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
