"""How the ranks agree to drop a step in which one of them ran out of memory, or could not regroup."""

from collections.abc import Callable

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import is_out_of_memory


class Unproven(BaseException):
    """One rank has found that the step's grouping may change its gradient. The message says why.

    It is raised inside the user's forward or backward, whose `except Exception` must not catch it.
    """


class NeedsOwnCheckpointing(Unproven):
    """The job would not learn the same unless it recomputes the layers that it was written to."""


class DroppedStep(Exception):
    """Raised on all ranks at once, when any of them ran out of memory in the step or raised `Unproven`."""

    def __init__(self, rank: int, unproven: Unproven | None = None) -> None:
        self.rank = rank
        """The lowest rank that failed."""
        self.unproven = unproven
        """None after an OOM."""


def raises_oom(work: Callable[[], object]) -> bool:
    """Run `work`, and return True if it ran out of memory.

    By the time this returns, the exception is freed, and so are the tensors that its frames held.
    """
    try:
        work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return True
    return False


def vote(ranks: RankGroup, has_failed: bool, unproven: Unproven | None = None) -> None:
    """Raise `DroppedStep` on all ranks if any rank ran out of memory, or passes a finding."""
    failures, findings = ranks.gather([has_failed, unproven is not None])
    if any(findings):
        rank = findings.index(1)
        raise DroppedStep(rank, ranks.gather_objects(unproven)[rank])
    if any(failures):
        raise DroppedStep(failures.index(1))
