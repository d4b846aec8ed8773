"""Measuring a rank's activations, gradients and optimizer state during its first step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dsbatch.device.meter import Meter
from dsbatch.device.saved_tensors import SavedStorages, before_each_backward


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
    storages = SavedStorages(model)
    peaks_without_state: list[int] = []

    def count(outputs: Iterable[Any]) -> None:
        memory.saved_bytes += sum(storage.nbytes() for storage in storages.new_in(outputs))

    def note_peak(*_: object) -> None:
        """ZeRO steps the optimizer once for each parameter group, so part of the state may exist by now."""
        peaks_without_state.append(meter.peak_bytes() - state_bytes(optimizer, device))

    with ExitStack() as hooks:
        if isinstance(optimizer, torch.optim.Optimizer):
            hooks.enter_context(optimizer.register_step_pre_hook(note_peak))
        if counts_saved:
            hooks.enter_context(before_each_backward(count))
        yield memory
    with_all_state = max(peaks_without_state, default=0) + state_bytes(optimizer, device)
    memory.later_peak_bytes = max(meter.peak_bytes(), with_all_state)


def state_bytes(optimizer: Any, device: torch.device) -> int:
    values = (value for state in getattr(optimizer, "state", {}).values() for value in state.values())
    return sum(v.nbytes for v in values if isinstance(v, torch.Tensor) and v.device == device)
