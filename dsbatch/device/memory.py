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
