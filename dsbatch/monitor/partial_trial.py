"""Timing a smaller micro-batch on part of a step, against the usual micro-batches of the same step."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import cuda
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dsbatch.data.batch_source import StepBatches
from dsbatch.monitor.backend import Backend

_SPLIT = (1, 2)
"""The step's micro-batches that are cut into pieces."""
_TIMINGS = 4


class PartialTrial:
    """Make the same calls on all ranks. The step must be full, and its batches collated by default."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size, self._usual = backend, size, backend.sizes.micro_batch
        self._counts: list[int] = []
        self._seconds: list[float] = []

    def split(self, data: StepBatches) -> StepBatches:
        """The same samples with two micro-batches in pieces, unless a batch holds more than tensors."""
        first, size, usual = next(data.batches), self._size, self._usual
        batches = chain([first], data.batches)
        is_plain = all(
            type(each) is torch.Tensor and each.shape[:1] == (usual,) for each in tree_leaves(first)
        )
        if not all(self._backend.ranks.gather([is_plain])[0]):
            return data._replace(batches=batches)
        for number in range(len(data.counts)):
            self._counts += [size] * (usual // size) if number in _SPLIT else [usual]
        weights = [count * len(self._counts) / sum(self._counts) for count in self._counts]
        return data._replace(batches=self._pieces(batches), weights=weights, counts=self._counts)

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Time what the engine does between asking for one batch and for the next."""
        for batch in batches:
            started_at = self._now()
            yield batch
            self._seconds.append(self._now() - started_at)

    def extra_seconds(self) -> float:
        """What a whole step at the smaller size would add, on the rank where that is least."""
        timings = list(zip(self._counts[:-1], self._seconds, strict=False))  # The last reduces the gradients.
        small, usual = (
            min([seconds / size for count, seconds in timings if count == size][:_TIMINGS], default=0.0)
            for size in (self._size, self._usual)
        )
        return min(self._backend.ranks.gather([(small - usual) * sum(self._counts)])[0])

    def _pieces(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number, batch in enumerate(batches):
            if number not in _SPLIT:
                yield batch
                continue
            tensors, structure = tree_flatten(batch)
            for pieces in zip(*(each.split(self._size) for each in tensors), strict=True):
                yield tree_unflatten(pieces, structure)

    def _now(self) -> float:
        if self._backend.device.type == "cuda":
            cuda.synchronize(self._backend.device)
        return time.perf_counter()
