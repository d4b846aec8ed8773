"""The machine: its GPUs, the memory that each process holds on them, and NVML. Free of torch.

A machine is a folder, so that all processes of a launch see each other.
"""

import json
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

VARIABLE = "EMULATED_MACHINE"


@dataclass(frozen=True)
class Machine:
    folder: str
    gpus: int = 2
    total_bytes: int = 4 * 2**30
    context_bytes: int = 100 * 2**20

    @classmethod
    def inherited(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def variables(self):
        """With these, each Python process that imports `startup.py` is on this machine."""
        return {
            VARIABLE: json.dumps(asdict(self)),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus))),
            "CUDA_HOME": self.folder,  # It has no nvcc, or DeepSpeed would compile kernels that cannot run.
            "DS_ACCELERATOR": "cuda",
            "OMP_NUM_THREADS": "1",  # Ranks on GPUs do not divide the cores among themselves.
        }

    def visible_gpus(self):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return list(range(self.gpus))
        return [int(name) for name in listed.split(",") if name.isdecimal() and int(name) < self.gpus]

    def hold(self, gpu, amount, shown_as=None):
        """Take memory on a GPU while this process lives. NVML lists it under that process id, if any."""
        holding = Holding(Path(self.folder, f"gpu{gpu}-{os.getpid()}-{uuid.uuid4().hex}"))
        holding.set(amount, shown_as)
        return holding

    def holdings(self, gpu):
        """Pairs of the process id that NVML shows, or 0, and the bytes."""
        found = []
        for file in Path(self.folder).glob(f"gpu{gpu}-*"):
            owner = file.name.split("-")[1]
            if Path("/proc", owner).exists() and (fields := file.read_text().split()):
                found.append(tuple(map(int, fields)))
        return found

    def free_bytes(self, gpu):
        return self.total_bytes - sum(amount for _, amount in self.holdings(gpu))


class Holding:
    def __init__(self, file):
        self._file = file
        file.touch()

    def set(self, amount, shown_as=None):
        with self._file.open("r+") as file:  # It is never truncated, so a reader sees one whole entry.
            file.write(f"{shown_as or 0:20} {amount:20}")


def uuid_of(gpu):
    return f"emulated-{gpu}"


def patch_nvml(pynvml, machine, undo):
    """A GPU's handle is its index."""

    def by_uuid(name):
        name = name.decode() if isinstance(name, bytes) else name
        for gpu in range(machine.gpus):
            if name == f"GPU-{uuid_of(gpu)}":
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def memory(gpu):
        free = machine.free_bytes(gpu)
        return SimpleNamespace(total=machine.total_bytes, free=free, used=machine.total_bytes - free)

    def processes(gpu):
        holdings = machine.holdings(gpu)
        return [SimpleNamespace(pid=pid, usedGpuMemory=amount) for pid, amount in holdings if pid and amount]

    def not_supported(_name):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    functions = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "emulated",
        "nvmlDeviceGetCount": lambda: machine.gpus,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": processes,
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=50),
        "nvmlDeviceGetCurrPcieLinkWidth": lambda gpu: 16,
        "nvmlDeviceGetMaxPcieLinkWidth": lambda gpu: 16,
        "_nvmlGetFunctionPointer": not_supported,
    }
    undo.enter_context(patch.multiple(pynvml, **functions))
