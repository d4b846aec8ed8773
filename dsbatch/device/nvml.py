"""What NVIDIA's driver reports about this machine's GPUs. This is the only module that calls NVML."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

_DEVICE_FILES = ("nvidia*", "nvhost*", "nvgpu", "kfd", "dxg")


@dataclass(frozen=True)
class Gpu:
    """Each method leaves out what the driver does not report, as under WSL or MIG."""

    _handle: Any

    def total_bytes(self) -> int | None:
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).total)
        return None

    def used_bytes(self) -> int | None:
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None

    def bytes_by_process(self) -> dict[int, int]:
        """Each process's GPU memory. Inside a container, the process ids may be those of the host."""
        with suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            return {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}
        return {}

    def state(self) -> dict[str, float]:
        """The utilisation from 0 to 1, and the PCIe link's current and maximum generation and width."""
        queries = {
            "utilisation": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
            "pcie_generation": pynvml.nvmlDeviceGetCurrPcieLinkGeneration,
            "pcie_width": pynvml.nvmlDeviceGetCurrPcieLinkWidth,
            "most_pcie_generation": pynvml.nvmlDeviceGetMaxPcieLinkGeneration,
            "most_pcie_width": pynvml.nvmlDeviceGetMaxPcieLinkWidth,
        }
        state = {}
        for name, query in queries.items():
            with suppress(pynvml.NVMLError):
                state[name] = query(self._handle)
        return state


@cache
def gpus() -> list[Gpu]:
    """All GPUs in NVML's order, whatever `CUDA_VISIBLE_DEVICES` says. Empty if there is no driver."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [Gpu(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def with_uuid(uuid: str) -> Gpu | None:
    """`uuid` is as PyTorch gives it, with no prefix."""
    for prefix in ("GPU", "MIG") if gpus() else ():
        with suppress(pynvml.NVMLError):
            return Gpu(pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}"))
    return None


def smallest_memory_bytes() -> int | None:
    return min(filter(None, (gpu.total_bytes() for gpu in gpus())), default=None)


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        return str(pynvml.nvmlSystemGetDriverVersion()) if gpus() else None
    return None


def has_gpu_device_files() -> bool:
    """True if /dev shows a GPU, even one that NVML does not know, such as AMD's."""
    return any(next(Path("/dev").glob(name), None) for name in _DEVICE_FILES)
