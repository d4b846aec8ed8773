"""NVML without a GPU. The JSON file that NVML_STATE names lists the GPUs, and is read at each call."""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def write_state(*gpus):
    """A GPU has `processes`, its bytes by process id, and `hidden`, bytes that no process explains."""
    path = Path(os.environ["NVML_STATE"])
    path.with_suffix(".part").write_text(json.dumps(gpus))
    path.with_suffix(".part").replace(path)


def _state():
    return json.loads(Path(os.environ["NVML_STATE"]).read_text())


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_state())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    for index, gpu in enumerate(_state()):
        if gpu.get("uuid") == uuid:
            return index
    raise NVMLError


def nvmlDeviceGetMemoryInfo(index):
    gpu = _state()[index]
    return SimpleNamespace(
        total=80 * 2**30, used=gpu.get("hidden", 0) + sum(gpu.get("processes", {}).values())
    )


def nvmlDeviceGetComputeRunningProcesses(index):
    listed = _state()[index].get("processes", {})
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=amount) for pid, amount in listed.items()]
