"""What the monitor needs to know about a rank's memory, on any device."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from dsbatch.records.memory_usage import MemoryUsage

POLL_SECONDS = 0.25
"""Asking the driver or the kernel what is free would slow a short step, so an answer is kept this long."""


class Meter(ABC):
    device_bytes: int
    """This rank's part of its device."""

    @abstractmethod
    def start_step(self, near_bytes: float = math.inf) -> None:
        """From `near_bytes` on, a peak would bear on the sizes, and so is worth time to get right."""

    @abstractmethod
    def peak(self) -> MemoryUsage:
        """The most that the rank has needed since `start_step`."""

    @abstractmethod
    def held(self) -> MemoryUsage: ...

    @abstractmethod
    def reachable_bytes(self) -> int:
        """What the rank holds, and its part of what is free."""

    @abstractmethod
    def release(self) -> None:
        """Give back what the allocator keeps for reuse."""

    def peak_bytes(self) -> int:
        return self.peak().total_bytes

    def held_bytes(self) -> int:
        return self.held().total_bytes

    @property
    def autotunes(self) -> bool:
        """Whether the first step at new shapes tries out kernels, which takes time and memory only once."""
        return False

    def limit(self, budget: int) -> AbstractContextManager[None]:
        """A reusable context in which an allocation past `budget` fails, if the device allows that."""
        return nullcontext()
