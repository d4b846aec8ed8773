"""Where a tensor is. A place is the index of a GPU, or `HOST`.

The place is noted on the storage, so views, `.data` and parameters follow without any work.
"""

import torch

from tests.emulated_gpu import runtime

HOST = -1


class _Residence:
    """A storage's block on a GPU, which is freed with the storage."""

    _block = None

    def __init__(self, gpu, size):
        self.gpu = gpu
        self.size = size
        self._allocator = runtime.current.context(gpu).allocator
        if size:
            self._block = self._allocator.allocate(size * runtime.current.scale)

    def __del__(self):
        if self._block:
            self._allocator.free(self._block)


def storage_of(tensor):
    """None for the tensors that the emulation leaves alone: meta, fake and sparse ones."""
    with torch._C.DisableTorchFunction():
        if tensor.is_cpu and torch._C._has_storage(tensor) and not tensor._python_dispatch:
            return tensor.untyped_storage()
    return None


def place_of_storage(storage):
    residence = storage.__dict__.get("residence")
    return residence.gpu if residence else HOST


def place_of(tensor):
    storage = storage_of(tensor)
    return None if storage is None else place_of_storage(storage)


def is_on_gpu(tensor):
    return place_of(tensor) not in (HOST, None)


def put(storage, place):
    """Put a new storage on a GPU, or count a storage's new size. It raises if the GPU is out of memory."""
    if storage is not None and place not in (HOST, None):
        residence = storage.__dict__.get("residence")
        if residence is None or residence.size != storage.nbytes():
            storage.residence = _Residence(place, storage.nbytes())
    return storage


def check_room(gpu, size):
    _Residence(gpu, size)


def pin(tensor):
    if is_on_gpu(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    runtime.current.refuse_in_capture()
    storage_of(tensor).is_page_locked = True
    return tensor


def is_pinned(tensor):
    return hasattr(storage_of(tensor), "is_page_locked")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def gpu_among(values):
    """The GPU of the first tensor that is on one, or else `HOST`."""
    return next((place_of(tensor) for tensor in tensors_in(values) if is_on_gpu(tensor)), HOST)


def place_named(device):
    """The place for a `device` argument, or None for another kind of device, such as meta."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type == "cuda":
        return runtime.current.thread.device if device.index is None else device.index
    return HOST if device.type == "cpu" else None


def name_of(place):
    return "cpu" if place == HOST else f"cuda:{place}"
