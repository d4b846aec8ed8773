"""Tell the GPU's tensors from the host's, although all of them are on the CPU.

The GPU is named `cpu:1`. PyTorch drops that index, so a tensor's place is kept with its allocation.
"""

from typing import Any

import torch
from torch import Tensor

from dsbatch.fit.hugging_face.tracing.allocation_log import is_on_host
from dsbatch.fit.hugging_face.tracing.recorder import Recorder

GPU, _HOST = torch.device("cpu", 1), torch.device("cpu")


class GpuType(str):
    """The GPU's device type, which DeepSpeed passes both to `Tensor.to` and to `torch.autocast`."""


def track_placement(recorder: Recorder) -> None:
    real_to, real_device = Tensor.to, Tensor.device

    def device(tensor: Tensor) -> Any:
        if not tensor.is_cpu:
            return real_device.__get__(tensor)
        return _HOST if is_on_host(tensor) else GPU

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = target = None
        for each in (*args[:2], kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(each, Tensor):
                target, dtype = each.device, each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                target = GPU if isinstance(each, GpuType) else torch.device(each)
        if target is None or target.type != "cpu" or not tensor.is_cpu:
            return real_to(tensor, *args, **kwargs)
        recorder.copies_to_host = target.index is None
        try:
            is_copy = recorder.copies_to_host != is_on_host(tensor) or kwargs.get("copy", False)
            return real_to(tensor, dtype or tensor.dtype, copy=is_copy)
        finally:
            recorder.copies_to_host = None

    replaced = {"device": property(device), "to": to, "cpu": lambda tensor: to(tensor, _HOST)}
    for name, value in replaced.items():
        setattr(Tensor, name, value)
