"""A snapshot of what a step changes before its update: the random state and the model's buffers."""

from itertools import chain

import torch
from torch import nn

from dsbatch.data.randomness import random_state, set_random_state
from dsbatch.tensors import is_writable
from dsbatch.units import MIB

_LARGE_BYTES = MIB // 4
_MUTABLE_TYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64
"""A large buffer of another type holds quantized weights or a mask."""


class Snapshot:
    """The random state and a model's buffers, as they were at the last `take`.

    A ResNet18 has 60 buffers, and a copy kernel for each would slow a short step on a GPU. So they are all
    copied at once, as bytes, through views that are reused for as long as the buffers stay the same tensors.

    A large buffer is usually a constant, such as GPTQ's weights, and a copy could double the model's memory.
    It is copied only once a step has written into it, and to the host for the first step, which shows that.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._tables = [module._buffers for module in model.modules()]
        self._device = torch.device(device)
        self._takes = 0
        self._written: set[tuple[int, str]] = set()
        """The large buffers that have changed, by their table's id and their name."""
        self._constants: dict[tuple[int, str], _Constant] = {}
        self._find_buffers()

    def take(self) -> None:
        self._random = random_state(self._device)
        self._takes += 1
        reads_values = (
            self._takes.bit_count() == 1
        )  # That waits for the device, so it is done ever less often.
        written = {key for key, constant in self._constants.items() if constant.has_changed(reads_values)}
        self._written |= written
        if written or self._identity() != self._known_identity:
            self._find_buffers()
        if self._views:
            torch.cat(self._views, out=self._bytes)
        self._clones = [(data, data.clone()) for data in self._others]
        for constant in self._constants.values() if self._takes == 1 else ():
            if constant.data.dtype in _MUTABLE_TYPES:
                self._clones.append((constant.data, constant.data.to("cpu", copy=True)))

    @torch.no_grad()
    def restore(self) -> None:
        """Go back to the last `take`. One snapshot can be restored more than once."""
        set_random_state(self._random, self._device)
        for view, saved in zip(self._views, self._bytes.split(self._lengths), strict=False):
            view.copy_(saved)
        for data, saved in self._clones:
            data.data.copy_(saved)  # Through `data`, a constant does not look as if a step had written it.
        for table, name, buffer, original in self._buffers:  # The step may have replaced or resized it.
            table[name] = buffer
            if buffer is not None and original is not None and _is_dense(buffer):
                buffer.data = original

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
        copied = []
        earlier, self._constants = self._constants, {}
        for table, name, _, data in self._buffers:
            if data is None or not is_writable(data):
                continue
            key = id(table), name
            if data.nbytes < _LARGE_BYTES or key in self._written:
                copied.append(data)
            elif key in earlier and earlier[key].data.data_ptr() == data.data_ptr():
                self._constants[key] = earlier[key]
            else:
                self._constants[key] = _Constant(data)
        self._views = [data.view(-1).view(torch.uint8) for data in copied if self._is_plain(data)]
        self._others = [data for data in copied if not self._is_plain(data)]
        self._lengths = [len(view) for view in self._views] or [0]
        self._bytes = torch.empty(sum(self._lengths), dtype=torch.uint8, device=self._device)

    def _is_plain(self, data: torch.Tensor) -> bool:
        is_in_order = _is_dense(data) and data.is_contiguous() and data.view(-1).stride() == (1,)
        return is_in_order and data.device.type == self._device.type


class _Constant:
    """A large buffer that no step is known to have written into."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data
        self._version = _version_of(data)
        self._checksum: int | None = None

    def has_changed(self, reads_values: bool) -> bool:
        """The version misses what a kernel writes by itself, or code through `.data`."""
        if _version_of(self.data) != self._version:
            return True
        if not reads_values or not _is_dense(self.data):
            return False
        words = torch.empty(0, dtype=torch.int32, device=self.data.device).set_(self.data.untyped_storage())
        earlier, self._checksum = self._checksum, int(words.sum(dtype=torch.int32))
        return earlier not in (None, self._checksum)


def _version_of(data: torch.Tensor) -> int:
    return 0 if data.is_inference() else data._version


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
