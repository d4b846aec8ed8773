"""A model of the large pool of PyTorch's CUDA caching allocator, at its default settings.

The rules are those of c10/cuda/CUDACachingAllocator.cpp. The allocator takes whole segments from the GPU, and
cuts blocks from them by best fit, with a pool for each stream. When the GPU is full it returns the segments
that are wholly free. A segment with one live block stays, and its free blocks are the fragments.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable

from dsbatch.units import MIB

SMALL_BYTES = MIB
"""Blocks up to this size have their own pool, of segments of `PAGE_BYTES`."""
PAGE_BYTES = 2 * MIB
_SHARED_SEGMENT_BYTES = 20 * MIB
_OWN_SEGMENT_FROM_BYTES = 10 * MIB

Request = tuple[int, int, int]
"""An allocation's number, bytes and stream. No bytes frees it, and number 0 empties the cache."""


class CachingAllocator:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        """Raised wherever the real allocator would run out of memory."""
        self.reserved_bytes = self.most_reserved_bytes = 0
        self._pools: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # Free (size, address).
        self._free_starts: dict[int, int] = {}
        self._free_ends: dict[int, int] = {}
        self._segments: dict[int, tuple[int, int]] = {}
        self._blocks: dict[int, tuple[int, int, int]] = {}
        self._lowest_address = 0

    def replay(self, requests: Iterable[Request]) -> None:
        """A step may be replayed twice: a number that is used again replaces its earlier block."""
        for number, size, stream in requests:
            if number in self._blocks:
                self._free(*self._blocks.pop(number))
            if size:
                self._blocks[number] = self._allocate(size, stream)
            elif not number:
                self._empty_cache()

    def _allocate(self, size: int, stream: int) -> tuple[int, int, int]:
        pool = self._pools[stream]
        if (index := bisect_left(pool, (size, self._lowest_address))) < len(pool):
            found, address = pool[index]
            self._take(address, stream)
        else:
            found, address = self._new_segment(size, stream)
        if found - size <= SMALL_BYTES:
            return address, found, stream
        self._give(address + size, found - size, stream)
        return address, size, stream

    def _free(self, address: int, size: int, stream: int) -> None:
        if address + size in self._free_starts:
            size += self._take(address + size, stream)
        if address in self._free_ends:
            address = self._free_ends[address]
            size += self._take(address, stream)
        self._give(address, size, stream)

    def _give(self, address: int, size: int, stream: int) -> None:
        insort(self._pools[stream], (size, address))
        self._free_starts[address], self._free_ends[address + size] = size, address

    def _take(self, address: int, stream: int) -> int:
        pool, size = self._pools[stream], self._free_starts.pop(address)
        del pool[bisect_left(pool, (size, address))], self._free_ends[address + size]
        return size

    def _new_segment(self, size: int, stream: int) -> tuple[int, int]:
        size = (
            _SHARED_SEGMENT_BYTES if size < _OWN_SEGMENT_FROM_BYTES else -(-size // PAGE_BYTES) * PAGE_BYTES
        )
        if self.reserved_bytes + size > self.limit_bytes:
            self._empty_cache()
        self.reserved_bytes += size
        self.limit_bytes = max(self.limit_bytes, self.reserved_bytes)
        self.most_reserved_bytes = max(self.most_reserved_bytes, self.reserved_bytes)
        # CUDA hands out falling addresses. The gap keeps blocks of two segments from merging.
        self._lowest_address -= size + 1
        self._segments[self._lowest_address] = size, stream
        return size, self._lowest_address

    def _empty_cache(self) -> None:
        for address, (size, stream) in list(self._segments.items()):
            if self._free_starts.get(address) == size:
                self.reserved_bytes -= self._take(address, stream)
                del self._segments[address]
