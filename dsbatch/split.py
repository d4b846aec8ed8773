"""Where each rank's time in a step goes."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

PARTS = ("data", "compute", "communication", "idle", "optimizer")
Split = dict[str, list[float]]
"""Seconds by part and rank. Each rank's add up to the step."""


class Timing(NamedTuple):
    """What one rank can time. Its exchanges include the wait for the other side."""

    data: float = 0
    compute: float = 0
    optimizer: float = 0
    collectives: float = 0
    quickest_to_previous: float = 0
    quickest_to_next: float = 0


class Seat(NamedTuple):
    stage: int = 0
    next_rank: int = -1
    """In its pipeline."""


def split_of(timings: Sequence[Timing], seats: Sequence[Seat], seconds: float, accumulation: int) -> Split:
    """Who comes last to an exchange waits for nobody, so the least time is the transfer's own."""
    least: dict[int, float] = {}
    for timing, seat in zip(timings, seats, strict=True):
        least[seat.stage] = min(timing.collectives, least.get(seat.stage, timing.collectives))
    sending = [least[seat.stage] for seat in seats]
    for rank, seat in enumerate(seats):
        if seat.next_rank >= 0:
            once = min(timings[rank].quickest_to_next, timings[seat.next_rank].quickest_to_previous)
            for end in (rank, seat.next_rank):
                sending[end] += 2 * accumulation * once
    rows = [
        (
            each.data,
            each.compute,
            sent,
            seconds - each.data - each.compute - sent - each.optimizer,
            each.optimizer,
        )
        for each, sent in zip(timings, sending, strict=True)
    ]
    return {part: [round(max(0, row[place]), 6) for row in rows] for place, part in enumerate(PARTS)}


def mean_split(splits: Iterable[Split | None]) -> Split | None:
    """Of those with as many ranks as the last, since a run may have resumed on others."""
    whole = [
        each
        for each in splits
        if each and len({len(each.get(part, ())) for part in PARTS}) == 1 and each.get("data")
    ]
    alike = [each for each in whole if len(each["data"]) == len(whole[-1]["data"])]
    if not alike:
        return None
    return {
        part: [round(fmean(steps), 6) for steps in zip(*(each[part] for each in alike), strict=True)]
        for part in PARTS
    }


def shares_of(split: Split) -> dict[str, float]:
    """Of all ranks' time."""
    total = sum(sum(split[part]) for part in PARTS) or 1
    return {part: sum(split[part]) / total for part in PARTS}
