"""The step-time breakdown: where each rank's time in a step goes."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

PARTS = ("data", "compute", "communication", "idle", "optimizer")
Breakdown = dict[str, list[float]]
"""Seconds by part and then by rank. Each rank's parts add up to the step time."""


class Timing(NamedTuple):
    """The seconds that one rank can measure. Its communication times include waiting for the other ranks."""

    data: float = 0
    compute: float = 0
    optimizer: float = 0
    collectives: float = 0
    quickest_to_previous: float = 0
    quickest_to_next: float = 0


class PipelinePosition(NamedTuple):
    stage: int = 0
    next_rank: int = -1
    """The rank of the next stage in this rank's pipeline, or -1 if there is none."""


def breakdown_of(
    timings: Sequence[Timing], positions: Sequence[PipelinePosition], seconds: float, accumulation: int
) -> Breakdown:
    """The step-time breakdown from all ranks' timings.

    The shortest time of a collective or a send over the ranks that take part is communication, because the
    last rank to arrive does not wait. The rest is waiting, and counts as idle.
    """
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
    return {part: [round(max(0, row[index]), 6) for row in rows] for index, part in enumerate(PARTS)}


def mean_breakdown(breakdowns: Iterable[Breakdown | None]) -> Breakdown | None:
    """The mean of the breakdowns at the same world size as the last, since a resume may have changed it."""
    whole = [
        each
        for each in breakdowns
        if each and len({len(each.get(part, ())) for part in PARTS}) == 1 and each.get("data")
    ]
    alike = [each for each in whole if len(each["data"]) == len(whole[-1]["data"])]
    if not alike:
        return None
    return {
        part: [round(fmean(steps), 6) for steps in zip(*(each[part] for each in alike), strict=True)]
        for part in PARTS
    }


def fractions_of(breakdown: Breakdown) -> dict[str, float]:
    """Each part's fraction of the total time of all ranks."""
    total = sum(sum(breakdown[part]) for part in PARTS) or 1
    return {part: sum(breakdown[part]) / total for part in PARTS}


class BreakdownSampler:
    """Chooses the steps whose parts are timed, and estimates the others from the last timed step.

    Its inputs are figures that all ranks have gathered, so all ranks choose the same steps.
    """

    _FIRST_STEPS = 3
    _LEAST_FRACTION = 1 / 16
    # Its multiples do not line up with any period, such as that of the loader workers.
    _GOLDEN_RATIO = 0.6180339887

    def __init__(self, period_seconds: float) -> None:
        """A step as long as `period_seconds` is always timed."""
        self._period_seconds, self._steps = period_seconds, 0
        self._last: Breakdown = {}
        self._last_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        """Time the next few steps again, because the sizes have changed."""
        self._timed_steps, self._shortest_seconds = 0, math.inf

    def is_due(self) -> bool:
        self._steps += 1
        if self._timed_steps < self._FIRST_STEPS or self._shortest_seconds >= self._period_seconds:
            return True
        fraction = max(self._LEAST_FRACTION, self._shortest_seconds / self._period_seconds)
        return self._steps * self._GOLDEN_RATIO % 1 < fraction

    def keep(self, breakdown: Breakdown, seconds: float) -> None:
        self._last, self._last_seconds = breakdown, seconds
        self._timed_steps, self._shortest_seconds = (
            self._timed_steps + 1,
            min(seconds, self._shortest_seconds),
        )

    def estimate(self, seconds: float) -> Breakdown:
        micros = 1e6 * seconds / self._last_seconds
        return {part: [int(each * micros) / 1e6 for each in by_rank] for part, by_rank in self._last.items()}
