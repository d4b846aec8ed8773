"""A CPU rank's memory: the resident size of its process."""

import math
import os
import re
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import psutil
from torch import nn

from dsbatch.device import glibc_heap
from dsbatch.device.cgroup import Cgroups
from dsbatch.device.cluster import local_ranks
from dsbatch.device.meter import Meter
from dsbatch.records.memory_usage import ExpectedPeak, MemoryUsage


class CpuMeter(Meter):
    """Measures the peak resident size. The CPU accelerator's own figure is a sample, and misses the peak."""

    has_holes = True

    def __init__(self) -> None:
        self._was_trimmed = False
        self._process = psutil.Process()
        self._local_ranks = local_ranks()
        self._cgroups = Cgroups.own()
        self.device_bytes = self._total_and_free_bytes()[0] // self._local_ranks
        self._high_water: _KernelHighWater | SampledHighWater
        try:
            self._high_water = _KernelHighWater()
        except OSError:
            self._high_water = SampledHighWater()

    def start_step(self, near_bytes: float = math.inf) -> None:
        self._high_water.reset()

    def peak(self) -> MemoryUsage:
        return MemoryUsage(self._high_water.read())

    def held(self) -> MemoryUsage:
        return MemoryUsage(self._process.memory_info().rss)

    def allocated_bytes(self) -> int:
        return glibc_heap.allocated_bytes()

    def reachable_bytes(self) -> int:
        return self.held_bytes() + self._total_and_free_bytes()[1] // self._local_ranks

    def release(self) -> None:
        glibc_heap.trim()

    def clear_cache(self) -> None:
        glibc_heap.compact(self.device_bytes)

    def keep_freed_memory(self) -> None:
        glibc_heap.keep_freed_memory()

    def keeping_within(
        self, model: nn.Module, budget: int, expected_peak: Callable[[], ExpectedPeak | None]
    ) -> AbstractContextManager[None]:
        """Near its budget, the rank gives freed memory back to the kernel during the step."""
        was_trimmed = self._was_trimmed
        self._was_trimmed = False
        if not (expected := expected_peak()):
            return nullcontext()
        return glibc_heap.keeping_within(
            model,
            self.held_bytes,
            budget,
            max(expected.peak_bytes, self.held_bytes()) if expected.shapes_vary else expected.peak_bytes,
            expected.resting_bytes,
            shapes_vary=expected.shapes_vary,
            is_guess=expected.is_guess,
            was_trimmed=was_trimmed and not expected.shapes_vary,
            on_trim=self._note_trim,
        )

    def _note_trim(self) -> None:
        self._was_trimmed = True

    def _total_and_free_bytes(self) -> tuple[int, int]:
        machine = psutil.virtual_memory()
        return self._cgroups.capped(machine.total, machine.available)


class _KernelHighWater:
    """Linux's exact peak resident size. The files stay open, as opening takes longer than reading them."""

    def __init__(self) -> None:
        self._clear_refs = self._open("/proc/self/clear_refs", os.O_WRONLY)
        self._status = self._open("/proc/self/status", os.O_RDONLY)
        self.reset()
        self.read()

    def reset(self) -> None:
        os.write(self._clear_refs, b"5")

    def read(self) -> int:
        if not (match := re.search(rb"VmHWM:\s*(\d+) kB", os.pread(self._status, 2**16, 0))):
            raise OSError("the kernel keeps no peak")
        return int(match[1]) * 1024

    def _open(self, path: str, flags: int) -> int:
        descriptor = os.open(path, flags)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


class SampledHighWater:
    """The fallback if the kernel's peak cannot be reset. It samples every 2 ms, and can miss short peaks."""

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
