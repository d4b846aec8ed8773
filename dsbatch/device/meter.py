"""What the monitor needs to know about a rank's memory, on any device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from dsbatch.records.memory_usage import ExpectedPeak, MemoryUsage

POLL_SECONDS = 0.25
"""How long a reading of free memory is cached. Asking the driver or the kernel would slow a short step."""


class Meter(ABC):
    device_bytes: int
    """This rank's part of its device's memory."""
    has_holes = False
    """True if a peak may include unused holes of the heap."""

    @abstractmethod
    def start_step(self, near_bytes: float = math.inf) -> None:
        """Reset the peak. A peak above `near_bytes` affects the sizes, so it is worth time to get right."""

    @abstractmethod
    def peak(self) -> MemoryUsage:
        """The most memory that the rank has needed since `start_step`."""

    @abstractmethod
    def held(self) -> MemoryUsage: ...

    @abstractmethod
    def allocated_bytes(self) -> int:
        """What is in use, without the allocator's cache. Only differences between readings have a meaning."""

    @abstractmethod
    def reachable_bytes(self) -> int:
        """The memory that the rank holds, plus its part of the device's free memory."""

    @abstractmethod
    def release(self) -> None:
        """Release the memory that the allocator has cached for reuse."""

    def clear_cache(self) -> None:
        """Make the next steps have the peak of a fresh process, as after a resize."""
        self.release()

    def keep_freed_memory(self) -> None:  # noqa: B027
        """Have the allocator keep what is freed, where it does not do so by itself."""

    def keeping_within(
        self, model: nn.Module, budget: int, expected_peak: Callable[[], ExpectedPeak | None]
    ) -> AbstractContextManager[None]:
        """A context for one step, in which memory that is cached but unused does not exceed the budget."""
        return nullcontext()

    def peak_bytes(self) -> int:
        return self.peak().total_bytes

    def held_bytes(self) -> int:
        return self.held().total_bytes

    @property
    def autotunes(self) -> bool:
        """True if the first step at new shapes benchmarks kernels, which takes time and memory only once."""
        return False

    def limit(self, budget: int) -> AbstractContextManager[None]:
        """A reusable context in which an allocation past `budget` fails, if the device allows that."""
        return nullcontext()
