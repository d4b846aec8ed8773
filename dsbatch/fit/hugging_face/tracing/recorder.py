"""The dispatch mode that runs each operator, and logs the storages that it makes."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from dsbatch.fit.hugging_face.tracing.allocation_log import AllocationLog, is_on_host
from dsbatch.fit.hugging_face.tracing.hollow import tensors_among
from dsbatch.fit.hugging_face.tracing.private_calls import is_in_backward

aten = torch.ops.aten
Kernels = Callable[[OpOverload, Any, dict[str, Any], list[Tensor]], Any]
Observer = Callable[[OpOverload, Any, Any], None]
"""It gets an operator that made a tensor, with its arguments and its result."""

_WITHOUT_NEW_STORAGE = {"_unsafe_view", "unsafe_split", "_local_scalar_dense", "is_same_size", "is_pinned"}


class Recorder(TorchDispatchMode):
    def __init__(self, log: AllocationLog, kernels: Kernels, observer: Observer | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log, self._kernels, self._observer = log, kernels, observer
        self.copies_to_host: bool | None = None
        """Set during a copy between the host and the GPU, which the dispatcher sees as the same device."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the wrapper would add a frame to every operator.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_view(op):
            result = op(*args, **kwargs)
            if op is aten.lift_fresh.default:
                self._log.add(result, False)
            return result
        inputs = tensors_among([*args, *kwargs.values()])
        result = self._kernels(op, args, kwargs, inputs)
        if op.namespace == "c10d":
            if "allgather" in op.__name__ and self._log.phase != "update":
                self._log.count_as("weights", tensors_among(args[:1]))
        elif not op._schema.is_mutable:
            on_host = self._is_result_on_host(op, kwargs.get("device"), inputs)
            for tensor in tensors_among([result]):
                self._log.add(tensor, on_host)
            if op is aten.add.Tensor and is_in_backward() and not torch.is_grad_enabled():
                if args[0]._base is None:
                    self._log.may_be_in_place(args[0], result)
            elif self._observer and not on_host:
                self._observer(op, args, result)
        return result

    def _is_result_on_host(self, op: OpOverload, device: torch.device | None, inputs: list[Tensor]) -> bool:
        """Only DeepSpeed puts tensors on the host. It names the GPU with an index, and the host without."""
        if self.copies_to_host is not None:
            return self.copies_to_host
        if device is not None and device.index is not None:
            return False
        if not inputs or (device is not None and op.overloadpacket.__name__.endswith("_like")):
            return _is_called_by_deepspeed()
        return all(map(is_on_host, inputs))


def _is_called_by_deepspeed() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith((__name__, "torch._")):
        frame = frame.f_back
    return bool(frame.f_globals["__name__"].startswith("deepspeed."))


@cache
def _is_view(op: OpOverload) -> bool:
    return (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or op.namespace == "profiler"
        or op.overloadpacket.__name__ in _WITHOUT_NEW_STORAGE
    )
