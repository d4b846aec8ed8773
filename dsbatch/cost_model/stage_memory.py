"""The peak memory of a pipeline stage, and the headroom that it needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsbatch.cost_model.schedule import Floats

_HEADROOM_OF_IDLE = 0.015
_HEADROOM_ABOVE_IDLE = 0.05
_HEADROOM_OF_ACTIVATIONS = 0.3


@dataclass(frozen=True)
class StageMemory:
    """Each array is a table, as `tables.py` describes. A method gives a table, or its entries `where`."""

    idle_bytes: int
    slack: float
    """The allocator's overhead on activations, as a fraction of their size."""
    resting: Floats
    """The bytes held between steps."""
    passing: Floats
    """The extra bytes for weight gradients during forward and backward."""
    updating: Floats
    """The extra bytes during the optimizer's update."""
    kept: Floats
    """1 where the update is too large to reuse the activations' freed memory, so that the two add up."""
    running: Floats
    """The peak of the running micro-batch, without the weight gradients."""
    waiting: Floats
    """The bytes for each micro-batch that is waiting for its backward pass."""

    def peak_bytes(self, in_flight: Any, where: Any = ...) -> Floats:
        activations = self._activation_bytes(in_flight, where)
        in_passes = self.passing[where] + activations
        in_update = self.updating[where] + self.kept[where] * activations
        peak: Floats = self.resting[where] + np.maximum(in_passes, in_update) + self.slack * activations
        return peak

    def headroom_bytes(self, in_flight: Any, where: Any = ...) -> Floats:
        """The headroom that a predicted peak needs below the budget to count as fitting."""
        return (
            _HEADROOM_OF_IDLE * self.idle_bytes
            + _HEADROOM_ABOVE_IDLE * (self.peak_bytes(in_flight, where) - self.idle_bytes)
            + _HEADROOM_OF_ACTIVATIONS * self._activation_bytes(in_flight, where)
        )

    def max_in_flight(self, budget: float) -> Floats:
        """How many micro-batches a stage can have in flight under `budget`, with headroom."""
        idle = self.idle_bytes
        left = (budget - (1 + _HEADROOM_OF_IDLE) * idle) / (1 + _HEADROOM_ABOVE_IDLE) + idle - self.resting
        rate = self.slack + _HEADROOM_OF_ACTIVATIONS / (1 + _HEADROOM_ABOVE_IDLE)
        in_passes = (left - self.passing) / (1 + rate)
        in_update = (left - self.updating) / (self.kept + rate)
        count: Floats = 1 + (np.minimum(in_passes, in_update) - self.running) / np.maximum(self.waiting, 1)
        return count

    def _activation_bytes(self, in_flight: Any, where: Any) -> Floats:
        activations: Floats = (in_flight - 1) * self.waiting[where] + self.running[where]
        return activations
