"""From all ranks' timings to a step-time breakdown, in arrays, as there may be thousands of ranks."""

import math

import numpy as np

from dsbatch.records.step_breakdown import PARTS, Breakdown


def breakdown_of(timings: np.ndarray, positions: np.ndarray, seconds: float, accumulation: int) -> np.ndarray:
    """Seconds by part and rank, from the fields of `Timing` and of `PipelinePosition` by rank.

    The shortest time of a collective or a send over the ranks that take part is communication, because the
    last rank to arrive does not wait. The rest is waiting, and counts as idle.
    """
    data, compute, optimizer, collectives, to_previous, to_next = timings
    stages, next_ranks = positions
    least = np.full(stages.max() + 1, np.inf)
    np.minimum.at(least, stages, collectives)
    sending, senders = least[stages], np.flatnonzero(next_ranks >= 0)
    links = 2 * accumulation * np.minimum(to_next[senders], to_previous[next_ranks[senders]])
    sending[senders] += links
    sending[next_ranks[senders]] += links
    idle = seconds - data - compute - sending - optimizer
    parts: np.ndarray = np.array([data, compute, sending, idle, optimizer]).clip(0)
    return parts


def as_record(parts: np.ndarray) -> Breakdown:
    return dict(zip(PARTS, (np.rint(parts * 1e6) / 1e6).tolist(), strict=True))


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
        self._fractions = np.zeros((len(PARTS), 0))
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

    def keep(self, parts: np.ndarray, seconds: float) -> None:
        self._fractions = parts / seconds
        self._timed_steps += 1
        self._shortest_seconds = min(seconds, self._shortest_seconds)

    def estimate(self, seconds: float) -> np.ndarray:
        return self._fractions * seconds
