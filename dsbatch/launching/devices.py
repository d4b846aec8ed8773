"""Which devices the ranks get."""

import os
import re
import sys
import warnings
from dataclasses import dataclass
from enum import Enum

from dsbatch.device import nvml
from dsbatch.device.cluster import SHARE_GPU_VARIABLE
from dsbatch.errors import DsbatchError
from dsbatch.units import counted

MAX_CPU_RANKS = 256


class Device(str, Enum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class Placement:
    kind: str
    """`cpu` or `cuda`, as `DS_ACCELERATOR` takes it."""
    slots: list[str]
    """One for each rank. On CUDA, as `CUDA_VISIBLE_DEVICES` takes them: numbers or UUIDs."""
    note: str = ""
    """What the user should know about the choice."""


def place_ranks(ranks: int, device: Device) -> Placement:
    wants_cpu = device is Device.CPU or (device is Device.AUTO and os.environ.get("DS_ACCELERATOR") == "cpu")
    gpus, obstacle = ([], "") if wants_cpu else _find_gpus()
    if gpus and ranks > 1 and os.environ.get(SHARE_GPU_VARIABLE) == "1":
        return Placement(
            "cuda", gpus[:1] * ranks, f"{ranks} ranks share one GPU, so their times mean nothing."
        )
    if gpus or device is Device.CUDA:
        if len(gpus) < ranks:
            raise DsbatchError(_too_few(ranks, len(gpus), obstacle))
        return Placement("cuda", gpus[:ranks])
    if ranks > MAX_CPU_RANKS:
        raise DsbatchError(f"{ranks} CPU ranks are past the limit of {MAX_CPU_RANKS}. Lower --gpus.")
    found = f"No usable GPU found ({obstacle})" if obstacle else "No GPU found"
    note = "" if wants_cpu else f"{found}: using {counted(ranks, 'CPU rank')}."
    return Placement("cpu", [str(rank) for rank in range(ranks)], note)


def visible_gpus() -> list[str]:
    """Those that PyTorch can compute on."""
    return _find_gpus()[0]


def _too_few(ranks: int, found: int, obstacle: str) -> str:
    cause = f"The job needs {counted(ranks, 'GPU')}, and PyTorch can use {found}"
    fewer = {0: "Run", 1: "Use --gpus 1 --set dsbatch.stages=1, or run"}.get(found, "Lower --gpus, or run")
    return f"{cause}{f' ({obstacle})' * bool(obstacle)}. {fewer} on CPU ranks with --device cpu."


def _find_gpus() -> tuple[list[str], str]:
    """The usable GPUs, and why others that the driver lists are not."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (nvml.has_gpu_device_files() or "torch" in sys.modules or listed):
        return [], ""  # Without the two seconds of the import.
    import torch

    # device_count only asks the driver. is_available starts CUDA, and warns of what went wrong.
    if not (count := torch.cuda.device_count()):
        return [], "this is a CPU build of PyTorch" * bool(not torch.version.cuda and nvml.gpus())
    names = [name.strip() for name in listed.split(",")] if listed else [str(n) for n in range(count)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            said = str(caught[0].message).split(". ")[0] if caught else "PyTorch cannot start CUDA"
            return [], " ".join(said.split())[:200]
        torch.cuda.init()
        count = torch.cuda.device_count()  # From now on it is CUDA's own count, which may be lower.
        capabilities = [torch.cuda.get_device_capability(index) for index in range(count)]
    builds = torch.cuda.get_arch_list()
    usable = [name for name, each in zip(names, capabilities, strict=False) if _has_kernels(builds, each)]
    lacking = [f"{each[0]}.{each[1]}" for each in capabilities if not _has_kernels(builds, each)]
    return usable, f"this PyTorch has no kernels for compute capability {lacking[0]}" if lacking else ""


def _has_kernels(builds: list[str], capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on any later GPU. ROCm lists neither."""
    found = [match for build in builds if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", build))]
    return not found or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in (match.groups() for match in found)
    )
