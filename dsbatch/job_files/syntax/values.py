"""The values of a job's keys and flags, some of which may be unknown."""

import re

from dsbatch.batch import MAX_SIZE


class UnknownError(Exception):
    """A value cannot be determined from the job's files. `args[0]` is the name of its key or flag."""


def size_of(word: str) -> int | None:
    """`word` as a valid size, or None. Like Python's `int`, it accepts `1_000`."""
    is_whole = re.fullmatch(r"\s*\+?[0-9](_?[0-9]){0,17}\s*", word)
    return int(word) if is_whole and 0 < int(word) <= MAX_SIZE else None


def is_learning_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e6
