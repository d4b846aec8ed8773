"""The measurements of one step, which are the same on all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.padding import Padding
from dsbatch.records.memory_usage import MemoryUsage


class ShapeFigures(NamedTuple):
    """What is measured only for a strategy that `uses_shapes`. The arrays are by bucket."""

    pass_peak_bytes: np.ndarray
    """The peak of forward and backward. That of the update does not depend on the shapes."""
    held_bytes: np.ndarray
    """What the ranks held when the step began."""
    padding: Padding


@dataclass
class StepFigures:
    loss: float
    seconds: float
    """The step time of the slowest rank."""
    peak_bytes: np.ndarray
    """By rank."""
    peaks: list[MemoryUsage]
    """By bucket."""
    breakdown: np.ndarray
    """Seconds by part and rank."""
    is_breakdown_estimated: bool = False
    is_full: bool = True
    """False for a short step, which says nothing about its sizes."""
    is_skipped: bool = False
    """True if an fp16 overflow skipped the update. Early in a run, such a step has no optimizer state."""
    is_autotuned: bool = False
    """True if cuDNN benchmarked kernels or CUDA graphs were captured, at a cost that later steps lack."""
    metrics: dict[str, float | None] | None = None
    shapes: ShapeFigures | None = None
    is_cache_fresh: bool = False
    """True if the allocators' caches were released just before the step."""
    first_models: Sequence[RankMemoryModel] = ()
    """Each bucket's memory model, if this is the first step that was measured under a budget."""

    @property
    def is_representative(self) -> bool:
        return not self.is_skipped and not self.is_autotuned
