"""Meters for all that a rank holds, at its peak within a step."""

import os
import re
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import psutil
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from dsbatch.errors import DsbatchError
from dsbatch.runtime import heap
from dsbatch.runtime.cgroup import Cgroups
from dsbatch.runtime.environment import local_ranks


class Meter(Protocol):
    device_bytes: int
    """This rank's part of its device."""

    def start_step(self) -> None: ...

    def peak_bytes(self) -> int:
        """The most that the rank has held since `start_step`."""

    def held_bytes(self) -> int: ...

    def reachable_bytes(self) -> int:
        """What the rank holds, and its part of what is free."""

    def release(self) -> None:
        """Give back what the allocator keeps for reuse."""

    def start_afresh(self) -> None:
        """Release, and let the steps that follow peak as they would in a new process."""

    def keeping_within(
        self, model: nn.Module, budget: int, peak: int, resting: int
    ) -> AbstractContextManager[None]:
        """For a step that is expected to rise from `resting` to `peak`."""


def make_meter() -> Meter:
    kind = get_accelerator().device_name()
    if kind == "cuda":
        return CudaMeter(torch.cuda.current_device())
    if kind == "cpu":
        return CpuMeter()
    raise DsbatchError(
        f"dsbatch cannot measure memory on {kind} devices. Set DS_ACCELERATOR=cpu, or use CUDA."
    )


class CpuMeter:
    """The peak resident size. The CPU accelerator's own figure is a sample, and misses the peak."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._sharers = local_ranks()
        self._cgroups = Cgroups.own()
        self.device_bytes = self._room()[0] // self._sharers
        self._high_water: _KernelHighWater | SampledHighWater
        try:
            self._high_water = _KernelHighWater()
        except OSError:
            self._high_water = SampledHighWater()

    def start_step(self) -> None:
        self._high_water.reset()

    def peak_bytes(self) -> int:
        return self._high_water.read()

    def held_bytes(self) -> int:
        return self._process.memory_info().rss

    def reachable_bytes(self) -> int:
        return self.held_bytes() + self._room()[1] // self._sharers

    def release(self) -> None:
        heap.trim()

    def start_afresh(self) -> None:
        heap.unplug()
        heap.trim()
        heap.plug(self.device_bytes)

    def keeping_within(
        self, model: nn.Module, budget: int, peak: int, resting: int
    ) -> AbstractContextManager[None]:
        working_bytes = peak - resting
        if budget - peak >= working_bytes * (1 / 16 if heap.can_plug() else 1):
            return nullcontext()
        return heap.trimming(model, self.held_bytes, budget, working_bytes)

    def _room(self) -> tuple[int, int]:
        machine = psutil.virtual_memory()
        return self._cgroups.room(machine.total, machine.available)


class _KernelHighWater:
    """Linux's own exact record."""

    def __init__(self) -> None:
        self.reset()
        self.read()

    def reset(self) -> None:
        Path("/proc/self/clear_refs").write_bytes(b"5")

    def read(self) -> int:
        if not (match := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())):
            raise OSError("the kernel keeps no peak")
        return int(match[1]) * 1024


class SampledHighWater:
    """Where the kernel's record cannot be reset. It can miss a peak shorter than its 2 ms interval."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._lock = threading.Lock()
        self._peak = 0
        threading.Thread(target=self._sample, daemon=True).start()

    def reset(self) -> None:
        with self._lock:
            self._peak = 0

    def read(self) -> int:
        with self._lock:
            self._peak = max(self._peak, self._process.memory_info().rss)
            return self._peak

    def _sample(self) -> None:
        while True:
            self.read()
            time.sleep(0.002)


class CudaMeter:
    """The allocator's peak reserved memory, plus the context, kernels and NCCL buffers outside it."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.device_bytes = torch.cuda.mem_get_info(device)[1]
        self._outside_bytes = 0
        self._reserved_when_asked = -1
        self._least_unexplained = self.device_bytes

    def start_step(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._device) + self._outside()

    def held_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._device) + self._outside()

    def reachable_bytes(self) -> int:
        # Not the accelerator's available_memory, which can ignore other processes.
        return self.held_bytes() + torch.cuda.mem_get_info(self._device)[0]

    def release(self) -> None:
        torch.cuda.empty_cache()

    def start_afresh(self) -> None:
        self.release()

    def keeping_within(
        self, model: nn.Module, budget: int, peak: int, resting: int
    ) -> AbstractContextManager[None]:
        return nullcontext()  # Emptying the cache at a resize leaves no holes behind.

    def _outside(self) -> int:
        reserved = torch.cuda.memory_reserved(self._device)
        if reserved != self._reserved_when_asked:  # NVML is slow, and the figure moves only with new shapes.
            self._reserved_when_asked = reserved
            free, total = torch.cuda.mem_get_info(self._device)
            unexplained = total - free - reserved
            self._least_unexplained = min(self._least_unexplained, unexplained)
            users = self._device_users()
            if os.getpid() in users:
                self._outside_bytes = users[os.getpid()] - reserved
            elif len(users) == 1:  # A container hides our id from NVML, but we are alone on the device.
                self._outside_bytes = unexplained
            else:
                self._outside_bytes = self._least_unexplained
        return max(0, self._outside_bytes)

    def _device_users(self) -> dict[int, int]:
        """Bytes by process id, or nothing where NVML cannot say."""
        import pynvml

        try:
            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(self._device).uuid
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except (pynvml.NVMLError, AttributeError):
            return {}
        return {user.pid: user.usedGpuMemory for user in users if user.usedGpuMemory}
