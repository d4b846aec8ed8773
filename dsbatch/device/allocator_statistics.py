"""Two independent sets of the CUDA allocator's peaks: the meter's, and everybody else's.

The allocator has only one set, and the meter resets it in each step. The Trainer, LLaMA-Factory and users'
own code report `torch.cuda.max_memory_allocated` over a whole run, and may reset it inside a step. So before
either side resets the peaks, they are carried over for the other side.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Statistics = dict[str, Any]
"""As `torch.cuda.memory_stats_as_nested_dict` returns them."""
_Peaks = dict[str, int]
_NAMES = ("allocated_bytes", "active_bytes", "inactive_split_bytes", "reserved_bytes")
_BINDINGS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)
"""The C++ functions that read and reset the peaks, below `torch.cuda` and below `torch.accelerator`."""


class SharedStatistics:
    def __init__(self) -> None:
        self._read, self._reset = (getattr(torch._C, name) for name in _BINDINGS[0])
        self._for_meter: dict[int, _Peaks] = defaultdict(dict)
        self._for_others: dict[int, _Peaks] = defaultdict(dict)
        for read, reset in _BINDINGS:
            if hasattr(torch._C, read):
                setattr(torch._C, read, partial(self._read_for_others, getattr(torch._C, read)))
                setattr(torch._C, reset, self._reset_for_others)

    @staticmethod
    def installed() -> "SharedStatistics":
        """The one of this process. It stays, as the peaks are read after the monitor has ended."""
        owner = getattr(getattr(torch._C, _BINDINGS[0][1]), "__self__", None)
        return owner if isinstance(owner, SharedStatistics) else SharedStatistics()

    def read(self, device: int) -> Statistics:
        return _with_peaks(self._read(device), self._for_meter[device])

    def reset_peaks(self, device: int) -> None:
        self._carry_and_reset(device, self._for_others[device])
        self._for_meter[device].clear()

    def _read_for_others(self, read: Callable[[int], Statistics], device: int) -> Statistics:
        return _with_peaks(read(device), self._for_others[device])

    def _reset_for_others(self, device: int) -> None:
        self._carry_and_reset(device, self._for_meter[device])
        self._for_others[device].clear()

    def _carry_and_reset(self, device: int, carried: _Peaks) -> None:
        statistics = _with_peaks(self._read(device), carried)
        carried.update({name: statistics[name]["all"]["peak"] for name in _NAMES})
        self._reset(device)


def _with_peaks(statistics: Statistics, carried: _Peaks) -> Statistics:
    for name, peak in carried.items():
        figures = statistics[name]["all"]
        figures["peak"] = max(figures["peak"], peak)
    return statistics
