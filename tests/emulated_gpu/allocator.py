"""A model of PyTorch's caching allocator.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at default settings, on one stream.
"""

import threading
from collections import deque
from dataclasses import dataclass

import torch

MIB = 2**20
STATISTICS = ("allocated_bytes", "active_bytes", "inactive_split_bytes", "reserved_bytes")


@dataclass(eq=False)
class Block:
    segment: list
    size: int
    is_small: bool
    is_free: bool = True


def round_up(size, unit):
    return -(-size // unit) * unit


class Allocator:
    # With a `__dict__`, the monitor would take it for the state of a test's loss, and restore it at a replay.
    __slots__ = (
        *("total_bytes", "reserved", "most_reserved", "fraction", "flushes", "_free_bytes", "_on_reserve"),
        *("_lock", "_free_blocks", "_dropped", "_allocated", "_split", "_peaks"),
    )

    def __init__(self, total_bytes, free_bytes=None, on_reserve=lambda: None):
        """`free_bytes()` is what the driver has left. `on_reserve()` follows each change of `reserved`."""
        self.total_bytes = total_bytes
        self._free_bytes = free_bytes or (lambda: total_bytes - self.reserved)
        self._on_reserve = on_reserve
        self._lock = threading.RLock()
        self._free_blocks = []
        self._dropped = deque()
        self._allocated = self._split = self.reserved = 0
        self.fraction = 1.0
        self.flushes = 0
        self.most_reserved = 0
        """Unlike the peak in the statistics, only a test resets this."""
        self.reset_peaks()

    def allocate(self, size):
        size = round_up(size, 512)
        is_small = size <= MIB
        with self._lock:
            self._merge_dropped()
            fitting = [free for free in self._free_blocks if free.is_small == is_small and free.size >= size]
            block = min(fitting, key=lambda free: free.size) if fitting else self._new_segment(size, is_small)
            self._take(block)
            rest = block.size - size
            if rest > (0 if is_small else MIB):
                remainder = Block(block.segment, rest, is_small)
                block.segment.insert(block.segment.index(block) + 1, remainder)
                block.size = size
                self._offer(remainder)
            self._allocated += block.size
            self._note_peaks()
            return block

    def free(self, block):
        """It only queues the block, as the garbage collector can call it in the middle of `allocate`."""
        self._dropped.append(block)

    def empty_cache(self):
        with self._lock:
            self._merge_dropped()
            self.flushes += 1
            self.reserved -= sum(block.size for block in self._free_blocks if len(block.segment) == 1)
            self._free_blocks = [block for block in self._free_blocks if len(block.segment) > 1]
            self._on_reserve()

    def reset_peaks(self):
        with self._lock:
            self._merge_dropped()
            self._peaks = self._current()

    def statistics(self):
        with self._lock:
            self._merge_dropped()
            rows = zip(STATISTICS, self._current(), self._peaks, strict=True)
            found = {name: {"all": {"current": current, "peak": peak}} for name, current, peak in rows}
        return found | {"num_alloc_retries": 0, "num_ooms": 0}

    def _merge_dropped(self):
        while self._dropped:
            block = self._dropped.popleft()
            self._allocated -= block.size
            position = block.segment.index(block)
            neighbours = block.segment[max(0, position - 1) : position + 2]
            for neighbour in [other for other in neighbours if other.is_free]:
                self._take(neighbour)
                block.size += neighbour.size
                block.segment.remove(neighbour)
            self._offer(block)
            self._note_peaks()

    def _offer(self, block):
        block.is_free = True
        self._free_blocks.append(block)
        if len(block.segment) > 1:
            self._split += block.size

    def _take(self, block):
        block.is_free = False
        self._free_blocks.remove(block)
        if len(block.segment) > 1:
            self._split -= block.size

    def _new_segment(self, size, is_small):
        size = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        if not self._has_room(size):
            self.empty_cache()
        if not self._has_room(size):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.")
        block = Block([], size, is_small)
        block.segment.append(block)
        self._offer(block)
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        self._on_reserve()
        return block

    def _has_room(self, size):
        return size <= self._free_bytes() and self.reserved + size <= self.fraction * self.total_bytes

    def _current(self):
        return self._allocated, self._allocated, self._split, self.reserved

    def _note_peaks(self):
        self._peaks = tuple(map(max, self._peaks, self._current()))
