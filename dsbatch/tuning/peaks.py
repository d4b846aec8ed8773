"""The peak memory of a command's ranks, as far as its process tree shows it."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from dsbatch import nvml

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_REMOTE = {"srun", "sbatch", "ssh", "pdsh", "docker", "podman", "kubectl"}


class Peaks:
    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self._resident: dict[int | None, int] = {}
        self._on_gpus: dict[int | None, int] = {}
        self._is_remote = False

    def sample(self) -> None:
        on_gpus = nvml.bytes_by_process()
        with suppress(psutil.Error):
            for process in self._root.children(recursive=True):
                with suppress(psutil.Error, OSError):
                    rank = _rank_of(process)
                    self._is_remote |= process.name() in _REMOTE
                    amounts = _resident_peak(process), on_gpus.get(process.pid, 0)
                    for peaks, amount in zip((self._resident, self._on_gpus), amounts, strict=True):
                        peaks[rank] = max(peaks.get(rank, 0), amount)

    def by_rank(self, logged: list[int]) -> list[int] | None:
        """`logged` is the program's own word. On a CPU that is less than its real peak."""
        if nvml.handles():
            return logged or self._listed(self._on_gpus) or self._listed(self._resident)
        resident = self._listed(self._resident) or []
        return max(logged, resident, key=lambda peaks: max(peaks, default=0)) or None

    def _listed(self, peaks: dict[int | None, int]) -> list[int] | None:
        """With no ranks in sight, the largest process, unless that only waits for work done elsewhere."""
        ranks = sorted(rank for rank in peaks if rank is not None)
        listed = [peaks[rank] for rank in ranks] or [peaks.get(None, 0) * (not self._is_remote)]
        return listed if any(listed) else None


def _rank_of(process: psutil.Process) -> int | None:
    variables = process.environ()
    words = (variables.get(name, "") for name in _RANK_VARIABLES)
    return next((int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)), None)


def _resident_peak(process: psutil.Process) -> int:
    match = re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes())
    return 1024 * int(match[1]) if match else 0
