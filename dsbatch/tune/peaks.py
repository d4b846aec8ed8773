"""The peak memory of a command's ranks: what NVML reports on GPUs, or the resident size on CPU ranks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from dsbatch.device import nvml
from dsbatch.units import MIB

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_REMOTE = {"srun", "sbatch", "ssh", "pdsh", "docker", "podman", "kubectl"}
_SMALLEST_CONTEXT_BYTES = 64 * MIB


class Peaks:
    """Create this before the command starts, so that memory already in use on the GPUs is not counted."""

    def __init__(self, environment: Mapping[str, str], world_size: int) -> None:
        self._world_size = world_size
        has_gpus = bool(nvml.gpus()) or nvml.has_gpu_device_files()
        self._is_on_cpu = environment.get("DS_ACCELERATOR") == "cpu" or not has_gpus
        self._gpus = [] if self._is_on_cpu else [_GpuGrowth(gpu) for gpu in nvml.gpus()]
        self._resident: dict[int | None, int] = {}
        self._on_gpus: dict[int | None, int] = {}
        self._is_remote = False

    def sample(self, root_pid: int) -> None:
        on_gpus = [gpu.sample() for gpu in self._gpus]
        with suppress(psutil.Error):
            for process in psutil.Process(root_pid).children(recursive=True):
                with suppress(psutil.Error, OSError):
                    rank = _rank_of(process)
                    self._is_remote |= process.name() in _REMOTE
                    on_gpu = max((by_process.get(process.pid, 0) for by_process in on_gpus), default=0)
                    for peaks, amount in ((self._resident, _resident_peak(process)), (self._on_gpus, on_gpu)):
                        peaks[rank] = max(peaks.get(rank, 0), amount)

    def by_rank(self, logged: list[int]) -> list[int] | None:
        """Each rank's peak in bytes, or None if unknown. The program's `logged` peaks are a lower bound."""
        if self._is_on_cpu:
            resident = self._listed(self._resident)
            return max(logged, resident, key=lambda peaks: max(peaks, default=0)) if resident else None
        peaks = self._listed(self._on_gpus) or self._by_gpu()
        # A peak below the logged one means that sampling missed the real peak, or measured another job.
        return peaks if peaks and max(peaks) >= max(logged, default=0) else None

    def _by_gpu(self) -> list[int]:
        """The peak of each busy GPU, for containers that hide process ids.

        Empty if more GPUs are busy than there are ranks, which means that another job has started.
        """
        peaks = [gpu.peak_bytes for gpu in self._gpus if gpu.peak_bytes >= _SMALLEST_CONTEXT_BYTES]
        return peaks if len(peaks) <= self._world_size else []

    def _listed(self, peaks: dict[int | None, int]) -> list[int]:
        """The peaks in rank order.

        If no process has a rank variable, the largest process counts, unless the ranks run remotely, as under
        `srun` or `docker`.
        """
        ranks = sorted(rank for rank in peaks if rank is not None)
        listed = [peaks[rank] for rank in ranks] or [peaks.get(None, 0) * (not self._is_remote)]
        return listed if any(listed) else []


class _GpuGrowth:
    """The peak memory on one GPU of the processes that were not on it at the start."""

    def __init__(self, gpu: nvml.Gpu) -> None:
        self._gpu, self._earlier_pids = gpu, set(gpu.bytes_by_process())
        self._min_used_bytes = gpu.used_bytes() or 0
        self.peak_bytes = 0

    def sample(self) -> dict[int, int]:
        """Update the peak, and return the bytes in use by process id."""
        by_process = self._gpu.bytes_by_process()
        if by_process:
            held = sum(amount for pid, amount in by_process.items() if pid not in self._earlier_pids)
        else:
            used = self._gpu.used_bytes() or 0
            self._min_used_bytes = min(self._min_used_bytes, used)
            held = used - self._min_used_bytes
        self.peak_bytes = max(self.peak_bytes, held)
        return by_process


def _rank_of(process: psutil.Process) -> int | None:
    variables = process.environ()
    words = (variables.get(name, "") for name in _RANK_VARIABLES)
    return next((int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)), None)


def _resident_peak(process: psutil.Process) -> int:
    match = re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes())
    return 1024 * int(match[1]) if match else 0
