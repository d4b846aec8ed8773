"""A pure search for the fastest token budget, which goes on for the whole run.

The best budget and a larger or smaller rival take steps in turn, and are compared by time per token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from dsbatch.policy.paired_trial import PairedTrial

_FIRST_PAUSE_STEPS, _LONGEST_PAUSE_STEPS = 50, 1600


@dataclass(frozen=True)
class TokenSearch:
    best: int
    rivals: tuple[int, ...] = ()
    """The budgets that are still to be tried. The first is on trial."""
    pause_steps: int = 0
    """The steps until the next trials, once there is no rival."""
    _next_pause_steps: int = _FIRST_PAUSE_STEPS
    _trial: PairedTrial = PairedTrial()  # noqa: RUF009

    @property
    def is_pausing(self) -> bool:
        return not self.rivals and self.pause_steps > 0

    @property
    def budget(self) -> int:
        """The token budget of the next step. A rival takes its turn once the best has been timed."""
        return self.rivals[0] if self.rivals and self._trial.is_rivals_turn else self.best

    def after_step(
        self, seconds_per_token: float, neighbour: Callable[[int, bool], int | None]
    ) -> "TokenSearch":
        """`neighbour(budget, is_larger)` gives the nearest budget that would group the samples otherwise."""
        cost = math.log(seconds_per_token)
        if self.is_pausing:
            return replace(self, pause_steps=self.pause_steps - 1)
        if not self.rivals:
            return self._against((neighbour(self.best, True), neighbour(self.best, False)), cost)
        trial = self._trial.after_step(cost)
        if trial.has_rival_won is None:
            return replace(self, _trial=trial)
        if trial.has_rival_won:
            rival = self.rivals[0]
            further = neighbour(rival, rival > self.best)
            # If the winner gave this step the fewest micro-batches, a multiple does so for longer steps too.
            best = 4 * rival if rival > self.best and not further else rival
            return replace(self, best=best, _next_pause_steps=_FIRST_PAUSE_STEPS)._against((further,), cost)
        return self._against(self.rivals[1:], None)

    def _against(self, candidates: tuple[int | None, ...], best_cost: float | None) -> "TokenSearch":
        if rivals := tuple(filter(None, candidates)):
            return replace(self, rivals=rivals, _trial=PairedTrial(best_cost))
        pause = self._next_pause_steps
        return TokenSearch(self.best, (), pause, min(2 * pause, _LONGEST_PAUSE_STEPS))
