"""A rank's memory on a CUDA device.

the process, as nvidia-smi shows it
├── outside the allocator: the context, kernels, NCCL's buffers     counted
└── reserved by PyTorch's caching allocator
    ├── tensors                                                     counted
    ├── free parts of segments that still hold a tensor             counted, as fragments
    ├── free segments in the pools of CUDA graphs                   counted, as fragments
    └── other free segments, which it gives up on demand            not counted
"""

import math
import os
import time
from contextlib import AbstractContextManager

from torch import cuda
from torch.backends import cudnn

from dsbatch.device import nvml
from dsbatch.device.allocator_statistics import SharedStatistics, Statistics
from dsbatch.device.meter import POLL_SECONDS, Meter
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.units import GIB, MIB

_SLACK_BYTES = 64 * MIB  # A few of the allocator's 20 MiB segments.
_RARE_STEPS = 10
_LARGEST_CONTEXT_BYTES = 4 * GIB  # With NCCL's buffers for a few groups.


def nvml_gpu(device: int) -> nvml.Gpu | None:
    """The NVML handle of a CUDA device. NVML numbers the GPUs in its own order, so it is found by UUID."""
    return nvml.with_uuid(str(cuda.get_device_properties(device).uuid))


class CudaMeter(Meter):
    def __init__(self, device: int) -> None:
        self._device, self._gpu = device, nvml_gpu(device)
        self.device_bytes = cuda.mem_get_info(device)[1]
        self._allocator = SharedStatistics.installed()
        self._outside_bytes = self._guessed_bytes = self._pooled_bytes = 0
        self._steps_since_growth = _RARE_STEPS
        self._unreserved_bytes, self._least_unreserved_bytes = -1, self.device_bytes
        self._polled_at = -math.inf
        self._reserved_after_step = self._reserved_after_release = 0

    @property
    def autotunes(self) -> bool:
        return bool(cudnn.benchmark)

    def start_step(self, near_bytes: float = math.inf) -> None:
        # Work between steps, such as an evaluation, can leave large free segments behind. The step would
        # split them for its own tensors, and the remainders would count as its fragments, so they are
        # released first. But if that work comes after every step, a release each time would make both it and
        # the step allocate everything again, so it is then done only near the budget.
        reserved, self._steps_since_growth = self._statistics("current")[2], self._steps_since_growth + 1
        if reserved > self._reserved_after_step + _SLACK_BYTES:
            if self._steps_since_growth >= _RARE_STEPS or reserved + self._outside_bytes > near_bytes:
                self.release()
            self._steps_since_growth = 0
        self._allocator.reset_peaks(self._device)

    def peak(self) -> MemoryUsage:
        return self._usage("peak")

    def held(self) -> MemoryUsage:
        return self._usage("current")

    def allocated_bytes(self) -> int:
        return cuda.memory_allocated(self._device)

    def reachable_bytes(self) -> int:
        reserved = self._statistics("current")[2]
        free = self._poll(reserved)  # Not DeepSpeed's available_memory, which can ignore other processes.
        return self._outside_bytes + min(reserved + free, int(self._fraction() * self.device_bytes))

    def release(self) -> None:
        cuda.empty_cache()
        active, split, reserved = self._statistics("current")
        self._reserved_after_step = self._reserved_after_release = reserved
        self._pooled_bytes = max(0, reserved - active - split)  # Free segments in the pools of CUDA graphs.
        self._polled_at = -math.inf

    def limit(self, budget: int) -> AbstractContextManager[None]:
        # A limit below the memory that cannot be released would fail even the smallest new segment.
        allowed = max(budget - self._outside_bytes, self._reserved_after_release + _SLACK_BYTES)
        usual = self._fraction()
        return _Limit(self._device, min(usual, allowed / self.device_bytes), usual)

    def _usage(self, moment: str) -> MemoryUsage:
        statistics = self._allocator.read(self._device)
        active, split, reserved = _figures(statistics, moment)
        reserved_now = statistics["reserved_bytes"]["all"]["current"]
        if moment == "peak":
            self._reserved_after_step = reserved_now
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self._poll(reserved_now)
        # Tensors and fragments may peak at different times, but together never above what was reserved.
        fragments = max(0, min(split + self._pooled_bytes, reserved - active))
        return MemoryUsage(active + fragments + self._outside_bytes, fragments + self._guessed_bytes)

    def _statistics(self, moment: str) -> tuple[int, int, int]:
        return _figures(self._allocator.read(self._device), moment)

    def _fraction(self) -> float:
        return cuda.get_per_process_memory_fraction(self._device)

    def _poll(self, reserved: int) -> int:
        """Update the figure for memory outside the allocator, and return the device's free bytes."""
        free, total = cuda.mem_get_info(self._device)
        self._polled_at, unreserved = time.monotonic(), max(0, total - free - reserved)
        if unreserved != self._unreserved_bytes:  # Otherwise nothing has changed, and NVML is slow.
            self._unreserved_bytes = unreserved
            self._least_unreserved_bytes = min(self._least_unreserved_bytes, unreserved)
            by_process = self._gpu.bytes_by_process() if self._gpu else {}
            # If a container hides our process id, our process is one of those that hold more than we reserve.
            own = (
                [by_process[os.getpid()]]
                if by_process.get(os.getpid(), 0) > reserved
                else by_process.values()
            )
            if outside := min((amount - reserved for amount in own if amount > reserved), default=0):
                self._outside_bytes, self._guessed_bytes = min(outside, unreserved), 0
            else:
                self._outside_bytes = min(self._least_unreserved_bytes, _LARGEST_CONTEXT_BYTES)
                self._guessed_bytes = self._outside_bytes
        return int(free)


def _figures(statistics: Statistics, moment: str) -> tuple[int, int, int]:
    """The allocator's active, inactive split and reserved bytes.

    Active bytes are the allocated ones, plus those that are freed but still in use on another stream.
    """
    return (
        max(statistics["active_bytes"]["all"][moment], statistics["allocated_bytes"]["all"][moment]),
        statistics["inactive_split_bytes"]["all"][moment],
        statistics["reserved_bytes"]["all"][moment],
    )


class _Limit:
    """Caps the allocator's memory. At the cap, it frees its cached segments and retries before it raises."""

    def __init__(self, device: int, fraction: float, usual: float) -> None:
        self._device, self._fraction, self._usual = device, fraction, usual

    def __enter__(self) -> None:
        cuda.set_per_process_memory_fraction(self._fraction, self._device)

    def __exit__(self, *_: object) -> None:
        cuda.set_per_process_memory_fraction(self._usual, self._device)
