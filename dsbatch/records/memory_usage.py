"""One reading of a rank's memory, as a meter gives it to the policy."""

from typing import NamedTuple


class MemoryUsage(NamedTuple):
    total_bytes: int
    fragment_bytes: int = 0
    """Memory that the allocator could not reuse. It depends on the cache, so it is no reason to end a job."""

    @property
    def floor_bytes(self) -> int:
        """What the rank needs whatever the allocator does."""
        return self.total_bytes - self.fragment_bytes


class ExpectedPeak(NamedTuple):
    """What the policy tells a meter of the coming step."""

    peak_bytes: int
    resting_bytes: int
    is_guess: bool = False
    shapes_vary: bool = False
