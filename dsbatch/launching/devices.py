"""Assigning GPUs or CPU slots to the ranks."""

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
    """One device per rank. On CUDA, an index or a UUID as in `CUDA_VISIBLE_DEVICES`."""
    note: str = ""
    """A message for the user about this placement, such as a fallback to CPU ranks."""


def place_ranks(ranks: int, device: Device) -> Placement:
    wants_cpu = device is Device.CPU or (device is Device.AUTO and os.environ.get("DS_ACCELERATOR") == "cpu")
    gpus, unusable_reason = ([], "") if wants_cpu else _find_gpus()
    if gpus and ranks > 1 and os.environ.get(SHARE_GPU_VARIABLE) == "1":
        return Placement(
            "cuda", gpus[:1] * ranks, f"{ranks} ranks share one GPU, so timings are not representative."
        )
    if gpus or device is Device.CUDA:
        if len(gpus) < ranks:
            raise DsbatchError(_too_few_gpus_message(ranks, len(gpus), unusable_reason))
        return Placement("cuda", gpus[:ranks])
    if ranks > MAX_CPU_RANKS:
        raise DsbatchError(f"{ranks} CPU ranks exceed the limit of {MAX_CPU_RANKS}. Lower --gpus.")
    found = f"No usable GPU found ({unusable_reason})" if unusable_reason else "No GPU found"
    note = "" if wants_cpu else f"{found}: using {counted(ranks, 'CPU rank')}."
    return Placement("cpu", [str(rank) for rank in range(ranks)], note)


def visible_gpus() -> list[str]:
    """The visible GPUs that PyTorch can compute on."""
    return _find_gpus()[0]


def _too_few_gpus_message(ranks: int, found: int, unusable_reason: str) -> str:
    cause = f"The job needs {counted(ranks, 'GPU')}, and PyTorch can use {found}"
    fewer = {0: "Run", 1: "Use --gpus 1 --set dsbatch.stages=1, or run"}.get(found, "Lower --gpus, or run")
    reason = f" ({unusable_reason})" if unusable_reason else ""
    return f"{cause}{reason}. {fewer} on CPU ranks with --device cpu."


def _find_gpus() -> tuple[list[str], str]:
    """The usable GPUs, and the reason why any others that the driver lists are unusable."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (nvml.has_gpu_device_files() or "torch" in sys.modules or listed):
        return [], ""  # This saves the two seconds that importing torch takes.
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
        count = torch.cuda.device_count()  # After init this is CUDA's own count, which may be lower.
        capabilities = [torch.cuda.get_device_capability(index) for index in range(count)]
    builds = torch.cuda.get_arch_list()
    usable = [name for name, each in zip(names, capabilities, strict=False) if _has_kernels(builds, each)]
    lacking = [f"{each[0]}.{each[1]}" for each in capabilities if not _has_kernels(builds, each)]
    return usable, f"this PyTorch has no kernels for compute capability {lacking[0]}" if lacking else ""


def _has_kernels(builds: list[str], capability: tuple[int, int]) -> bool:
    """True if the PyTorch build has kernels for a GPU of this compute capability.

    A cubin (`sm_*`) also runs on later GPUs of the same major version, and PTX (`compute_*`) on any later
    GPU. A ROCm build lists neither, and is assumed to work.
    """
    found = [match for build in builds if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", build))]
    return not found or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in (match.groups() for match in found)
    )
