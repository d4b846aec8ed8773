"""Bringing small tensors to the host while the device goes on with its work."""

import torch
from torch import cuda


class HostCopies:
    """Reading a tensor on a GPU waits for all the work that is queued, and leaves the GPU idle.

    A copy is queued with that work instead, and `wait` waits only for what was queued before it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device(device)
        self._last_copy: cuda.Event | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The copy has its value only after `wait`."""
        copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        if tensor.is_cuda:
            self._last_copy = cuda.current_stream(self._device).record_event()
        return copy

    def wait(self) -> None:
        if self._last_copy:
            self._last_copy.synchronize()
            self._last_copy = None
