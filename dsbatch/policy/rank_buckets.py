"""The ranks as the policy sees them: a few buckets, so that a decision costs the same at any world size.

A bucket has ranks of neighbouring stages on devices of about one size. It counts as a single rank with the
highest peak and the lowest budget of its members, so a size that fits the bucket fits each of them.
"""

from typing import Any

import numpy as np

from dsbatch.records.memory_usage import MemoryUsage

_MAX_SINGLE_RANKS = 16
"""Up to this world size, each rank has a bucket of its own."""
_MAX_STAGE_RANGES = 8
_DEVICE_SIZES_PER_DOUBLING = 4


class RankBuckets:
    def __init__(self, stages: np.ndarray, device_bytes: np.ndarray) -> None:
        """Both arguments, and those of the methods, have an entry for each rank in their last axis."""
        keys = np.arange(len(stages))[None]
        if len(stages) > _MAX_SINGLE_RANKS:
            sizes = np.rint(_DEVICE_SIZES_PER_DOUBLING * np.log2(device_bytes))
            keys = np.array([stages * _MAX_STAGE_RANGES // (stages.max() + 1), sizes])
        _, firsts, buckets, counts = np.unique(
            keys, axis=1, return_index=True, return_inverse=True, return_counts=True
        )
        self.stages: np.ndarray = keys[0, firsts] if len(stages) > _MAX_SINGLE_RANKS else stages
        """Each bucket's stage, or the number of its range of stages."""
        self.of_rank: list[int] = buckets.ravel().tolist()
        self.names = [
            f"rank {first}" if count == 1 else f"the fullest of {count} ranks from rank {first} on"
            for first, count in zip(firsts, counts, strict=True)
        ]
        self._order, self._starts = np.argsort(self.of_rank, kind="stable"), np.cumsum(counts) - counts

    def highest(self, by_rank: np.ndarray) -> Any:
        return np.maximum.reduceat(by_rank.take(self._order, -1), self._starts, -1).tolist()

    def lowest(self, by_rank: np.ndarray) -> Any:
        return np.minimum.reduceat(by_rank.take(self._order, -1), self._starts, -1).tolist()

    def usages(self, totals_and_floors: np.ndarray) -> list[MemoryUsage]:
        pairs = zip(*self.highest(totals_and_floors), strict=True)
        return [MemoryUsage(int(total), int(total - floor)) for total, floor in pairs]
