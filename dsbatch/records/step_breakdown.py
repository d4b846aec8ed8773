"""Where each rank's time in a step goes."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

PARTS = ("data", "compute", "communication", "idle", "optimizer")
Breakdown = dict[str, list[float]]
"""Seconds by part and rank. Each rank's add up to the step."""


class Timing(NamedTuple):
    """What one rank can time. Its exchanges include the wait for the other side."""

    data: float = 0
    compute: float = 0
    optimizer: float = 0
    collectives: float = 0
    quickest_to_previous: float = 0
    quickest_to_next: float = 0


class PipelinePosition(NamedTuple):
    stage: int = 0
    next_rank: int = -1
    """In its pipeline."""


def breakdown_of(
    timings: Sequence[Timing], positions: Sequence[PipelinePosition], seconds: float, accumulation: int
) -> Breakdown:
    """Who comes last to an exchange waits for nobody, so the least time is the transfer's own."""
    least: dict[int, float] = {}
    for timing, position in zip(timings, positions, strict=True):
        least[position.stage] = min(timing.collectives, least.get(position.stage, timing.collectives))
    sending = [least[position.stage] for position in positions]
    for rank, position in enumerate(positions):
        if position.next_rank >= 0:
            once = min(timings[rank].quickest_to_next, timings[position.next_rank].quickest_to_previous)
            for end in (rank, position.next_rank):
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


def mean_breakdown(splits: Iterable[Breakdown | None]) -> Breakdown | None:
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


def fractions_of(split: Breakdown) -> dict[str, float]:
    """Of all ranks' time."""
    total = sum(sum(split[part]) for part in PARTS) or 1
    return {part: sum(split[part]) / total for part in PARTS}


class BreakdownSampler:
    """Chooses the steps whose parts are timed, and estimates the others from the last that was.

    It is given only what all ranks have gathered, so they choose the same steps.
    """

    _FIRST_STEPS = 3
    _LEAST_FRACTION = 1 / 16
    _GOLDEN_RATIO = 0.6180339887  # Its multiples fall into step with no period, such as the loader workers'.

    def __init__(self, period_seconds: float) -> None:
        """A step as long as `period_seconds` is always timed."""
        self._period_seconds, self._steps = period_seconds, 0
        self._last: Breakdown = {}
        self._last_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        """For new sizes."""
        self._timed_steps, self._shortest_seconds = 0, math.inf

    def is_due(self) -> bool:
        self._steps += 1
        if self._timed_steps < self._FIRST_STEPS or self._shortest_seconds >= self._period_seconds:
            return True
        fraction = max(self._LEAST_FRACTION, self._shortest_seconds / self._period_seconds)
        return self._steps * self._GOLDEN_RATIO % 1 < fraction

    def keep(self, split: Breakdown, seconds: float) -> None:
        self._last, self._last_seconds = split, seconds
        self._timed_steps, self._shortest_seconds = (
            self._timed_steps + 1,
            min(seconds, self._shortest_seconds),
        )

    def estimate(self, seconds: float) -> Breakdown:
        micros = 1e6 * seconds / self._last_seconds
        return {part: [int(each * micros) / 1e6 for each in by_rank] for part, by_rank in self._last.items()}
