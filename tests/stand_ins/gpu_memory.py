"""A GPU's memory without a GPU: a model of PyTorch's caching allocator, behind `torch.cuda`'s own functions.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at default settings, on one stream.
"""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsbatch.units import GIB, MIB

STATISTICS = ("allocated_bytes", "active_bytes", "inactive_split_bytes", "reserved_bytes")


@dataclass(eq=False)
class Block:
    segment: list
    size: int
    is_small: bool
    is_free: bool = True


def round_up(size, unit):
    return -(-size // unit) * unit


class Gpu:
    def __init__(self, total_bytes=80 * GIB, context_bytes=600 * MIB):
        self.total_bytes, self.context_bytes, self.others_bytes = total_bytes, context_bytes, 0
        self.fraction, self.flushes = 1.0, 0
        self.free_blocks = []
        self.allocated = self.reserved = self.most_reserved = 0
        self.reset_peak_memory_stats()

    def allocate(self, size):
        size = round_up(size, 512)
        is_small = size <= MIB
        fitting = [each for each in self.free_blocks if each.is_small == is_small and each.size >= size]
        block = min(fitting, key=lambda each: each.size) if fitting else self._new_segment(size, is_small)
        self.free_blocks.remove(block)
        if (rest := block.size - size) > (0 if is_small else MIB):
            self.free_blocks.append(Block(block.segment, rest, is_small))
            block.segment.insert(block.segment.index(block) + 1, self.free_blocks[-1])
            block.size = size
        block.is_free = False
        self.allocated += block.size
        self._note_peaks()
        return block

    def free(self, block):
        self.allocated -= block.size
        place = block.segment.index(block)
        for neighbour in block.segment[max(0, place - 1) : place + 2]:
            if neighbour.is_free:
                block.size += neighbour.size
                block.segment.remove(neighbour)
                self.free_blocks.remove(neighbour)
        block.is_free = True
        self.free_blocks.append(block)
        self._note_peaks()

    def _new_segment(self, size, is_small):
        size = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        if not self._has_room(size):
            self.empty_cache()
        if not self._has_room(size):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.")
        block = Block([], size, is_small)
        block.segment.append(block)
        self.free_blocks.append(block)
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return block

    def _has_room(self, size):
        return size <= self.mem_get_info()[0] and self.reserved + size <= self.fraction * self.total_bytes

    def _current(self):
        split = sum(block.size for block in self.free_blocks if len(block.segment) > 1)
        return self.allocated, self.allocated, split, self.reserved

    def _note_peaks(self):
        self.peaks = tuple(map(max, self.peaks, self._current()))

    # As in torch.cuda.

    def get_device_properties(self, device):
        return SimpleNamespace(uuid="ours")

    def empty_cache(self):
        self.flushes += 1
        self.reserved -= sum(block.size for block in self.free_blocks if len(block.segment) == 1)
        self.free_blocks = [block for block in self.free_blocks if len(block.segment) > 1]

    def reset_peak_memory_stats(self, device=None):
        self.peaks = self._current()

    def memory_stats_as_nested_dict(self, device=None):
        rows = zip(STATISTICS, self._current(), self.peaks, strict=True)
        return {name: {"all": {"current": current, "peak": peak}} for name, current, peak in rows}

    def mem_get_info(self, device=None):
        return self.total_bytes - self.context_bytes - self.others_bytes - self.reserved, self.total_bytes

    def set_per_process_memory_fraction(self, fraction, device=None):
        assert isinstance(fraction, float) and 0 <= fraction <= 1
        self.fraction = fraction

    def get_per_process_memory_fraction(self, device=None):
        return self.fraction


class OnGpu(TorchDispatchMode):
    """Each CPU tensor that is made in this mode takes `scale` times its size on the GPU, until it dies."""

    def __init__(self, gpu, scale):
        super().__init__()
        self._gpu, self._scale, self._known = gpu, scale, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if storage.nbytes() and id(storage) not in given and id(storage) not in self._known:
                block = self._gpu.allocate(self._scale * storage.nbytes())
                self._known.add(id(storage))
                weakref.finalize(storage, self._free, id(storage), block).atexit = False
        return result

    def _free(self, key, block):
        self._known.remove(key)
        self._gpu.free(block)
