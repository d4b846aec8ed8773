"""Errors, and the changes of flags that might fix them."""

from collections.abc import Iterator
from functools import lru_cache

from dsbatch.batch import MAX_SIZE, divisors
from dsbatch.job_files.findings import Finding, Offer, error
from dsbatch.job_files.offers import nearest_first, setting

Offers = tuple[Offer, ...]
_MOST_DIVISORS = 8


def dropping(*flags: str) -> Offers:
    """One offer that removes all of the flags."""
    return (tuple((flag, False) for flag in flags),)


def multiples(unit: int, near: int) -> list[int]:
    """A few multiples of `unit`, those nearest to `near` first."""
    sizes = (count * unit for count in range(near // unit - 1, near // unit + 3))
    return sorted((size for size in sizes if 0 < size <= MAX_SIZE), key=lambda size: (abs(size - near), size))


@lru_cache(maxsize=256)
def near_divisors(whole: int, own: int) -> tuple[int, ...]:
    """The divisors of `whole` other than `own`, the nearest first."""
    return tuple(nearest_first(divisors(whole), own)[:_MOST_DIVISORS]) if whole <= MAX_SIZE else (1,)


def to_divisors(flag: str, own: int, whole: int) -> Offers:
    return setting(flag, *near_divisors(whole, own))


def dividing(flag: str, part: int, whole: int, what: str, *others: Offers) -> Iterator[Finding]:
    """An error unless the flag's value divides `whole`. `others` are proposed after its other values."""
    if whole % part:
        cause = f"--{flag} {part} does not divide {what}, {whole}."
        yield error(flag, cause, to_divisors(flag, part, whole), *others, fix=f"Use a divisor of {whole}.")
