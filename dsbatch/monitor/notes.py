"""What a monitor tells its user about the limits that it has met."""

import math
import warnings
from collections.abc import Iterator

_MOST_NOTES = 20


class Notes:
    """Each note is kept once, and is a warning on rank 0."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._notes: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)

    def add(self, note: str) -> None:
        if note not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.append(note)
            if self._rank == 0:
                warnings.warn(note, stacklevel=1)


def ignored_caps(max_tokens: float, max_micro_batch: float) -> str:
    """A sentence, with a space before it, on the caps that batches as loaded are not held to."""
    caps = {"max_tokens": max_tokens, "max_micro_batch": max_micro_batch}
    names = [name for name, cap in caps.items() if cap < math.inf]
    return f" Batches as loaded are not held to {' or '.join(names)}." if names else ""
