"""Make DeepSpeed's CPU accelerator take the branches that it takes on CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from typing import Any

from deepspeed.accelerator import get_accelerator
from torch import Tensor

from dsbatch.fit.hugging_face.tracing.allocation_log import AllocationLog, is_on_host
from dsbatch.fit.hugging_face.tracing.placement import GPU, GpuType

_BUILDERS = {
    "adam.cpu_adam": "CPUAdamBuilder",
    "adam.fused_adam": "FusedAdamBuilder",
    "adagrad.cpu_adagrad": "CPUAdagradBuilder",
    "lion.cpu_lion": "CPULionBuilder",
    "lion.fused_lion": "FusedLionBuilder",
    "lamb.fused_lamb": "FusedLambBuilder",
}


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class IdleEvent:
    record = wait = synchronize = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def query(self) -> bool:
        return True


class IdleStream:
    """It runs nothing, but the allocator has a pool for each stream."""

    _numbers = count()
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.number = next(self._numbers)

    def record_event(self, event: IdleEvent | None = None) -> IdleEvent:
        return IdleEvent()


class IdleKernels:
    """In place of a compiled optimizer and its builder. Those kernels allocate nothing."""

    def load(self) -> "IdleKernels":
        return self

    def __getattr__(self, name: str) -> Any:
        return _nothing


def act_as_gpu(log: AllocationLog, device_bytes: int) -> None:
    default = IdleStream()
    entered = [default]

    @contextmanager
    def stream(chosen: IdleStream | None) -> Iterator[None]:
        entered.append(chosen or entered[-1])
        log.stream = entered[-1].number
        try:
            yield
        finally:
            entered.pop()
            log.stream = entered[-1].number

    methods: dict[str, Any] = {
        "Stream": IdleStream,
        "Event": IdleEvent,
        "stream": stream,
        "current_stream": lambda *_: entered[-1],
        "default_stream": lambda *_: default,
        "is_synchronized_device": lambda: False,
        "use_host_timers": lambda: True,
        "is_fp16_supported": lambda: True,
        "device_name": lambda index=None: GpuType("cpu") if index is None else str(GPU),
        "current_device_name": lambda: str(GPU),
        "on_accelerator": lambda tensor: not is_on_host(tensor),
        "available_memory": lambda *_: device_bytes - log.device_bytes,
        "empty_cache": log.empty_cache,
    }
    for name, method in methods.items():
        setattr(type(get_accelerator()), name, staticmethod(method))
    Tensor.record_stream = _nothing  # type: ignore[method-assign]
    # The CPU optimizers ask for the processor's vendor, which takes a second.
    vars(import_module("cpuinfo"))["get_cpu_info"] = dict
    for module, builder in _BUILDERS.items():
        vars(import_module(f"deepspeed.ops.{module}")).update({builder: IdleKernels, "get_cpu_info": dict})
