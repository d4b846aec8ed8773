"""What a step changes before its update: random state and buffers."""

import random
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn


def random_state() -> dict[str, Any]:
    """In types that `torch.load` takes with `weights_only`."""
    name, key, *rest = np.random.get_state()
    state = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(key, dtype=np.int64)), *rest),
    }
    if get_accelerator().device_name() == "cuda":
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].clone())
    random.setstate(state["python"])
    name, key, place, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, key.numpy().astype(np.uint32), place, has_gauss, gauss))
    if "cuda" in state and get_accelerator().device_name() == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone())


class Snapshot:
    """The random state and a model's buffers, as they were at the last `take`.

    A ResNet18 has 60 buffers, and a kernel for each would slow a short step on a GPU. So they are copied
    together, as bytes, through views that are kept for as long as the buffers stay the same tensors.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._tables, self._device = [module._buffers for module in model.modules()], torch.device(device)
        self._identity: list[Any] | None = None

    def take(self) -> None:
        self._random = random_state()
        identity = [
            (id(buffer), buffer.data_ptr(), buffer.shape) if buffer.layout is torch.strided else id(buffer)
            for table in self._tables
            if table
            for buffer in table.values()
            if buffer is not None
        ]
        if identity != self._identity:
            self._identity = identity
            self._find_buffers()
        if self._views:
            torch.cat(self._views, out=self._bytes)
        self._clones = [data.clone() for data in self._others]

    @torch.no_grad()
    def restore(self) -> None:
        """It may be called more than once."""
        set_random_state(self._random)
        for view, saved in zip(self._views, self._bytes.split(self._lengths), strict=False):
            view.copy_(saved)
        for other, saved in zip(self._others, self._clones, strict=True):
            if other.layout is torch.strided and 0 not in other.stride():  # Else no step writes into it.
                other.copy_(saved)
        for table, name, buffer, data in self._buffers:  # The step may have replaced or resized it.
            table[name] = buffer
            if buffer is not None and data is not None and type(buffer) is torch.Tensor:
                buffer.data = data

    def _find_buffers(self) -> None:
        self._buffers = [
            (table, name, buffer, None if buffer is None else buffer.detach())
            for table in self._tables
            for name, buffer in table.items()
        ]
        tensors = [data for *_, data in self._buffers if data is not None and data.numel()]
        self._views = [data.view(-1).view(torch.uint8) for data in tensors if self._is_plain(data)]
        self._others = [data for data in tensors if not self._is_plain(data)]
        self._lengths = [len(view) for view in self._views] or [0]
        self._bytes = torch.empty(sum(self._lengths), dtype=torch.uint8, device=self._device)

    def _is_plain(self, data: torch.Tensor) -> bool:
        is_dense = type(data) is torch.Tensor and data.layout is torch.strided and not data.is_quantized
        is_in_order = is_dense and data.is_contiguous() and data.view(-1).stride() == (1,)
        return is_in_order and data.device.type == self._device.type
