"""Which devices the ranks get."""

import os
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from dsbatch.errors import DsbatchError
from dsbatch.units import counted

MAX_CPU_RANKS = 256
_DEVICE_FILES = ("nvidia*", "nvhost*", "nvgpu", "kfd", "dxg")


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
    gpus = [] if wants_cpu else visible_gpus()
    if gpus or device is Device.CUDA:
        if len(gpus) < ranks:
            raise DsbatchError(
                f"The job needs {counted(ranks, 'GPU')}, and PyTorch sees {len(gpus)}. "
                "Lower --gpus, or run on CPU ranks with --device cpu."
            )
        return Placement("cuda", gpus[:ranks])
    if ranks > MAX_CPU_RANKS:
        raise DsbatchError(f"{ranks} CPU ranks are past the limit of {MAX_CPU_RANKS}. Lower --gpus.")
    note = "" if wants_cpu else f"No GPU found: using {counted(ranks, 'CPU rank')}."
    return Placement("cpu", [str(rank) for rank in range(ranks)], note)


def visible_gpus() -> list[str]:
    has_device = any(next(Path("/dev").glob(name), None) for name in _DEVICE_FILES)
    if not (has_device or "torch" in sys.modules or os.environ.get("CUDA_VISIBLE_DEVICES")):
        return []  # Without the two seconds of the import.
    import torch  # Only torch knows whether it can use what the driver lists.

    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in listed.split(",")][:count]
    return [str(number) for number in range(count)]
