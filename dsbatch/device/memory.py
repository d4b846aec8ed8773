"""The memory meter for a device."""

import torch

from dsbatch.device.cpu_meter import CpuMeter
from dsbatch.device.cuda_meter import CudaMeter
from dsbatch.device.meter import Meter
from dsbatch.errors import DsbatchError


def make_meter(device: torch.device) -> Meter:
    if device.type == "cuda":
        return CudaMeter(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu":
        return CpuMeter()
    raise DsbatchError(
        f"dsbatch cannot measure memory on {device.type} devices. Use CUDA, or set DS_ACCELERATOR=cpu."
    )


def free_bytes(device: torch.device) -> int:
    """What this rank can still allocate. It releases the allocator's cache first."""
    meter = make_meter(device)
    meter.release()
    return meter.reachable_bytes() - meter.held_bytes()
