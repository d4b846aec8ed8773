"""Keeping away from the sizes that have run out of memory."""

import math
from dataclasses import dataclass

_FIRST_BAN_STEPS = 50
_BAN_GROWTH = 4


def ban_steps(failed_steps: int) -> int:
    """For how long a size is not tried again, once that many steps have run out of memory."""
    steps: int = _FIRST_BAN_STEPS * _BAN_GROWTH ** (failed_steps - 1)
    return steps


@dataclass(frozen=True)
class Ban:
    limit: float = math.inf
    """The most samples or tokens that a micro-batch may have before `until_step`."""
    until_step: int = 0
    failed_steps: frozenset[int] = frozenset()

    def after_oom(self, step: int, limit: float) -> "Ban":
        """Each further step that fails makes the ban four times as long."""
        failed_steps = self.failed_steps | {step}
        return Ban(limit, step + ban_steps(len(failed_steps)), failed_steps)


NO_BAN = Ban()
