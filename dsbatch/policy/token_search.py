"""A pure search for the fastest token budget, which goes on for the whole run.

Steps differ in their work, and a machine's speed drifts. So the best budget and a larger or smaller rival
take steps in turn, and are compared pair by pair, by time per token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

_DECISIVE = (0.25, 0.15, 0.10, 0.06, 0.04, 0.01)
"""The relative difference in time that ends a trial, after one pair of steps, after two, and so on."""
_CLIP = 0.4
"""A larger difference counts as this, so that one disturbed step does not outweigh the others."""
_FIRST_PAUSE_STEPS, _LONGEST_PAUSE_STEPS = 50, 1600


@dataclass(frozen=True)
class TokenSearch:
    best: int
    rivals: tuple[int, ...] = ()
    """The budgets that are still to be tried. The first is on trial."""
    pause_steps: int = 0
    """The steps until the next trials, once there is no rival."""
    _next_pause_steps: int = _FIRST_PAUSE_STEPS
    _best_cost: float | None = None
    """The logarithm of the time per token of the best budget's latest step, until a rival has run."""
    _differences: tuple[float, ...] = ()

    @property
    def budget(self) -> int:
        """The token budget of the next step. A rival takes its turn once the best has been timed."""
        return self.rivals[0] if self.rivals and self._best_cost is not None else self.best

    def after_step(
        self, seconds_per_token: float, neighbour: Callable[[int, bool], int | None]
    ) -> "TokenSearch":
        """`neighbour(budget, is_larger)` gives the nearest budget that would group the samples otherwise."""
        cost = math.log(seconds_per_token)
        if not self.rivals and self.pause_steps > 0:
            return replace(self, pause_steps=self.pause_steps - 1)
        if not self.rivals:
            return self._against((neighbour(self.best, True), neighbour(self.best, False)), cost)
        if self._best_cost is None:
            return replace(self, _best_cost=cost)
        differences, rival = (
            (*self._differences, min(max(cost - self._best_cost, -_CLIP), _CLIP)),
            self.rivals[0],
        )
        typical, decisive = fmean(differences), _DECISIVE[len(differences) - 1]
        if typical < -decisive:
            further = neighbour(rival, rival > self.best)
            # If the winner gave this step the fewest micro-batches, a multiple does so for longer steps too.
            best = 4 * rival if rival > self.best and not further else rival
            return replace(self, best=best, _next_pause_steps=_FIRST_PAUSE_STEPS)._against((further,), cost)
        # A rival's first step may be slow only because its shapes are new.
        if (typical > decisive and len(differences) > 1) or len(differences) == len(_DECISIVE):
            return self._against(self.rivals[1:], None)
        return replace(self, _best_cost=None, _differences=differences)

    def _against(self, candidates: tuple[int | None, ...], best_cost: float | None) -> "TokenSearch":
        if rivals := tuple(filter(None, candidates)):
            return replace(self, rivals=rivals, _best_cost=best_cost, _differences=())
        pause = self._next_pause_steps
        return TokenSearch(self.best, (), pause, min(2 * pause, _LONGEST_PAUSE_STEPS))
