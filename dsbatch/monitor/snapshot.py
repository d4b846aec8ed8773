"""A snapshot of what a step changes before its update: the random state and the model's buffers."""

import ctypes
import random
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of all random generators, in types that `torch.load` accepts with `weights_only`."""
    state = {"cpu": torch.get_rng_state(), "python": random.getstate(), "numpy": _NUMPY_STATE.read()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"].clone())
    random.setstate(state["python"])
    name, key, place, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, key.numpy().astype(np.uint32), place, has_gauss, gauss))
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


class _NumpyState:
    """Caches `numpy.random.get_state`, which takes 1% of a short step. Few steps change the state."""

    _BYTES = 625 * 4  # The Mersenne Twister's words, and its position in them.

    def __init__(self) -> None:
        self._memory = b""
        self._state: tuple[Any, ...] = ()

    def read(self) -> tuple[Any, ...]:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        is_usual = type(generator) is np.random.MT19937
        memory = ctypes.string_at(generator.ctypes.state_address, self._BYTES) if is_usual else b""
        # A draw from a normal distribution caches a second value for the next call, and that value is stored
        # outside this memory.
        if not memory or memory != self._memory or self._state[3]:
            name, key, *rest = np.random.get_state()
            self._memory, self._state = (
                memory,
                (name, torch.from_numpy(np.asarray(key, dtype=np.int64)), *rest),
            )
        return self._state


_NUMPY_STATE = _NumpyState()


class Snapshot:
    """The random state and a model's buffers, as they were at the last `take`.

    A ResNet18 has 60 buffers, and a copy kernel for each would slow a short step on a GPU. So they are all
    copied at once, as bytes, through views that are reused for as long as the buffers stay the same tensors.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._tables, self._device = [module._buffers for module in model.modules()], torch.device(device)
        self._find_buffers()

    def take(self) -> None:
        self._random = random_state(self._device)
        if self._identity() != self._known_identity:
            self._find_buffers()
        if self._views:
            torch.cat(self._views, out=self._bytes)
        self._clones = [data.clone() for data in self._others]

    @torch.no_grad()
    def restore(self) -> None:
        """Go back to the last `take`. One snapshot can be restored more than once."""
        set_random_state(self._random, self._device)
        for view, saved in zip(self._views, self._bytes.split(self._lengths), strict=False):
            view.copy_(saved)
        for other, saved in zip(self._others, self._clones, strict=True):
            # No step writes into a sparse or an expanded tensor.
            if other.layout is torch.strided and 0 not in other.stride():
                other.copy_(saved)
        for table, name, buffer, data in self._buffers:  # The step may have replaced or resized it.
            table[name] = buffer
            if buffer is not None and data is not None and _is_dense(buffer):
                buffer.data = data

    def _identity(self) -> tuple[list[int], list[int], list[int]]:
        """A value that changes when a buffer is added, replaced, or given other data."""
        ids = list(map(id, chain.from_iterable([table.values() for table in self._tables])))
        return ids, list(map(torch.Tensor.data_ptr, self._dense)), list(map(torch.Tensor.numel, self._dense))

    def _find_buffers(self) -> None:
        self._buffers = [
            (table, name, buffer, None if buffer is None else buffer.detach())
            for table in self._tables
            for name, buffer in table.items()
        ]
        self._dense = [
            buffer for _, _, buffer, _ in self._buffers if buffer is not None and _is_dense(buffer)
        ]
        self._known_identity = self._identity()
        tensors = [data for *_, data in self._buffers if data is not None and data.numel()]
        self._views = [data.view(-1).view(torch.uint8) for data in tensors if self._is_plain(data)]
        self._others = [data for data in tensors if not self._is_plain(data)]
        self._lengths = [len(view) for view in self._views] or [0]
        self._bytes = torch.empty(sum(self._lengths), dtype=torch.uint8, device=self._device)

    def _is_plain(self, data: torch.Tensor) -> bool:
        is_in_order = _is_dense(data) and data.is_contiguous() and data.view(-1).stride() == (1,)
        return is_in_order and data.device.type == self._device.type


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
