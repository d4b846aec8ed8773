"""What NVIDIA's driver tells of this machine's GPUs. With no driver there are none."""

from contextlib import suppress
from functools import cache
from typing import Any

import pynvml


@cache
def handles() -> list[Any]:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def smallest_memory_bytes() -> int | None:
    with suppress(pynvml.NVMLError):
        return min((int(pynvml.nvmlDeviceGetMemoryInfo(each).total) for each in handles()), default=None)
    return None


def bytes_by_process() -> dict[int, int]:
    """On the GPU where each holds the most."""
    held: dict[int, int] = {}
    for handle in handles():
        with suppress(pynvml.NVMLError):
            for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                held[each.pid] = max(held.get(each.pid, 0), each.usedGpuMemory or 0)
    return held
