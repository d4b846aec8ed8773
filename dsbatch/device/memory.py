"""The memory meter for the device that DeepSpeed runs on."""

import torch
from deepspeed.accelerator import get_accelerator

from dsbatch.device.cpu_meter import CpuMeter
from dsbatch.device.cuda_meter import CudaMeter
from dsbatch.device.meter import Meter
from dsbatch.errors import DsbatchError


def make_meter() -> Meter:
    kind = get_accelerator().device_name()
    if kind == "cuda":
        return CudaMeter(torch.cuda.current_device())
    if kind == "cpu":
        return CpuMeter()
    raise DsbatchError(
        f"dsbatch cannot measure memory on {kind} devices. Set DS_ACCELERATOR=cpu, or use CUDA."
    )
