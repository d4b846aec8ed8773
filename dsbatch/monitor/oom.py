"""How the ranks agree to drop a step in which one of them ran out of memory."""

from collections.abc import Callable

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import is_out_of_memory


class DroppedStep(Exception):
    """Raised on all ranks at once, when any of them ran out of memory in the step."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        """The lowest rank that ran out of memory."""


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


def vote(ranks: RankGroup, has_failed: bool) -> None:
    """Raise `DroppedStep` on all ranks if any rank ran out of memory."""
    [failures] = ranks.gather([has_failed])
    if any(failures):
        raise DroppedStep(failures.index(1))
