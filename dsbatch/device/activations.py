"""Measuring a rank's activations, gradients and optimizer state during its first step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from dsbatch.device.meter import Meter


@dataclass
class FirstStepMemory:
    saved_bytes: int = 0
    """All activations that autograd saved in the step."""
    gradient_bytes: int = 0
    later_peak_bytes: int = 0
    """The peak that later steps will have, since they hold the optimizer's state from their start."""


@contextmanager
def measuring_first_step(
    model: nn.Module, optimizer: Any, meter: Meter, *, counts_saved: bool = True
) -> Iterator[FirstStepMemory]:
    memory = FirstStepMemory(gradient_bytes=sum(p.nbytes for p in model.parameters() if p.requires_grad))
    device = next(model.parameters()).device
    state_before = state_bytes(optimizer, device)
    peaks_before_update = [0]

    def count(storage: torch.UntypedStorage) -> None:
        memory.saved_bytes += storage.nbytes()

    hook = None
    if isinstance(optimizer, torch.optim.Optimizer):
        hook = optimizer.register_step_pre_hook(lambda *_: peaks_before_update.append(meter.peak_bytes()))
    try:
        with observing_saved_tensors(model, count) if counts_saved else nullcontext():
            yield memory
    finally:
        if hook:
            hook.remove()
    new_state = state_bytes(optimizer, device) - state_before
    memory.later_peak_bytes = max(meter.peak_bytes(), peaks_before_update[-1] + new_state)


def observing_saved_tensors(
    model: nn.Module, observe: Callable[[torch.UntypedStorage], None]
) -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which `observe` sees each storage that autograd saves, once, unless it holds weights."""
    seen = {StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            # ZeRO 3 frees a gathered weight by replacing the parameter's data. A detached copy would keep it.
            return tensor
        if tensor.layout is torch.strided and not isinstance(tensor._base, nn.Parameter):
            storage = tensor.untyped_storage()
            if (key := StorageWeakRef(storage)) not in seen:
                seen.add(key)
                observe(storage)
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def state_bytes(optimizer: Any, device: torch.device) -> int:
    values = (value for state in getattr(optimizer, "state", {}).values() for value in state.values())
    return sum(v.nbytes for v in values if isinstance(v, torch.Tensor) and v.device == device)
