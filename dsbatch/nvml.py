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


def state_of(uuid: str) -> dict[str, float]:
    """Without what the card does not tell."""
    questions = {
        "utilisation": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        "pcie_generation": pynvml.nvmlDeviceGetCurrPcieLinkGeneration,
        "pcie_width": pynvml.nvmlDeviceGetCurrPcieLinkWidth,
        "most_pcie_generation": pynvml.nvmlDeviceGetMaxPcieLinkGeneration,
        "most_pcie_width": pynvml.nvmlDeviceGetMaxPcieLinkWidth,
    }
    state = {}
    for name, ask in questions.items() if handles() else ():
        with suppress(pynvml.NVMLError):
            state[name] = ask(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    return state
