"""Comparing two settings that take steps in turn, as steps differ in their work and machines drift."""

import math
from dataclasses import dataclass
from statistics import fmean

_DECISIVE = (0.25, 0.15, 0.10, 0.06, 0.04, 0.01)
"""The relative difference in time that ends a trial, after one pair of steps, after two, and so on."""
_CLIP = 0.4
"""A larger difference counts as this, so that one disturbed step does not outweigh the others."""


@dataclass(frozen=True)
class PairedTrial:
    """The incumbent takes a step, and then its rival. A cost is the logarithm of the time per token."""

    incumbent_cost: float | None = None
    """That of the incumbent's latest step, until the rival has run."""
    _differences: tuple[float, ...] = ()

    @property
    def is_rivals_turn(self) -> bool:
        return self.incumbent_cost is not None

    def after_step(self, cost: float) -> "PairedTrial":
        if self.incumbent_cost is None:
            return PairedTrial(cost, self._differences)
        return PairedTrial(None, (*self._differences, cost - self.incumbent_cost))

    @property
    def has_rival_won(self) -> bool | None:
        """None while the trial must go on."""
        if self.is_rivals_turn or not (pairs := len(self._differences)):
            return None
        typical = fmean(min(max(difference, -_CLIP), _CLIP) for difference in self._differences)
        decisive = _DECISIVE[pairs - 1]
        if typical < -decisive:
            return True
        # A rival's first step may be slow only because its shapes are new.
        if (typical > decisive and pairs > 1) or pairs == len(_DECISIVE):
            return False
        return None

    @property
    def rivals_speed(self) -> float:
        """As a multiple of the incumbent's."""
        return math.exp(-fmean(self._differences))
