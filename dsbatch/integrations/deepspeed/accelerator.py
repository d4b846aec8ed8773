"""The device that DeepSpeed has chosen for this rank, for code that has no engine to ask."""

import torch
from deepspeed.accelerator import get_accelerator

from dsbatch.device.collectives import RankGroup


def current_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def world() -> RankGroup:
    """All ranks of the job."""
    return RankGroup.of(current_device())
