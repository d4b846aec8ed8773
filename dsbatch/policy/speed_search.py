"""Which micro-batch to time next, in the search for the fastest. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

MAX_STEPS = 27
_TIMINGS = 3
_SHORTLIST = 3
# As multiples of the best time: a size worth looking past, and one that needs all its timings.
_PROMISING = 1.10
_CLOSE = 1.15
_HOPELESS = 1.5
_WARM_UP = 1.2  # What a size's first step may take, as a multiple of its later ones.


@dataclass(frozen=True)
class SpeedSearch:
    seconds: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    """Step times by micro-batch. The least counts: warm-up and other processes only ever add."""
    steps: int = 0
    """Steps that this search has taken."""
    ceiling: float | None = None
    """Once the search has ended, the largest size that it could choose. Room for more starts it again."""
    lost: int = 0
    """The largest size that memory has forced the job to leave in this search."""
    expected: Mapping[int, float] = field(default_factory=dict)
    """A profile's predicted step times."""
    span: tuple[float, float] = (0, math.inf)
    """The sizes that are worth timing, while any of them fits."""

    def after_step(self, micro_batch: int, seconds: float) -> "SpeedSearch":
        if self.ceiling is not None and len(self.seconds.get(micro_batch, ())) >= _TIMINGS:
            return self  # Fresh times against stale ones would make the size flap as the machine drifts.
        times = (*self.seconds.get(micro_batch, ()), seconds)
        return replace(self, seconds={**self.seconds, micro_batch: times}, steps=self.steps + 1)

    def fastest(self, fitting: Sequence[int]) -> int | None:
        return min((size for size in fitting if size in self.seconds), key=self.time, default=None)

    def time(self, size: int) -> float:
        return min(self.seconds[size])

    def next_trial(self, current: int, fitting: Sequence[int]) -> int | None:
        """The size among `fitting` to time next, or None if the fastest is known."""
        fitting = [size for size in fitting if self.span[0] <= size <= self.span[1]] or fitting
        best = self.fastest(fitting)
        if best is not None and self.steps >= MAX_STEPS:
            return None
        if self.guides(fitting):
            return self._shortlisted(current, fitting)
        if fitting[-1] < self.lost and fitting[-1] not in self.seconds:
            return fitting[-1]  # A shrink errs on the small side: go back as near as fits, in one move.
        if current in fitting and not self._is_judged(current):
            return current
        if best is None:
            return fitting[-1]
        tried = [size for size in fitting if size in self.seconds]
        return (
            self._larger(best, tried, fitting)
            or self._smaller(best, tried, fitting)
            or self._between(best, tried, fitting)
            or self._finalist(best, tried)
        )

    def guides(self, fitting: Sequence[int]) -> bool:
        """Whether there are predictions, and the timed sizes have borne them out."""
        if not self.expected.keys() >= set(fitting):
            return False
        timed = [size for size, times in self.seconds.items() if len(times) > 1 and size in self.expected]
        ratios = [self.time(size) / self.expected[size] for size in timed] or [1.0]
        return max(ratios) < min(_HOPELESS, _WARM_UP * min(ratios)) and min(ratios) * _HOPELESS > 1

    def _shortlisted(self, current: int, fitting: Sequence[int]) -> int | None:
        ranked = sorted(fitting, key=self.expected.__getitem__)[:_SHORTLIST]
        close = [size for size in ranked if self.expected[size] <= _CLOSE * self.expected[ranked[0]]]
        short = [size for size in close if len(self.seconds.get(size, ())) < _TIMINGS]
        return current if current in short else next(iter(short), None)

    def _is_judged(self, size: int) -> bool:
        timings = len(self.seconds.get(size, ()))
        others = [self.time(other) for other in self.seconds if other != size]
        if not timings or not others:
            return timings >= 2
        ratio = self.time(size) / min(others)
        return timings >= _TIMINGS or ratio * _PROMISING < 1 or (timings >= 2 and ratio > _HOPELESS)

    def _larger(self, best: int, tried: Sequence[int], fitting: Sequence[int]) -> int | None:
        above = [size for size in fitting if size > tried[-1]]
        if not above or self.time(tried[-1]) > _PROMISING * self.time(best):
            return None
        return max((size for size in above if size <= 2 * tried[-1]), default=above[0])

    def _smaller(self, best: int, tried: Sequence[int], fitting: Sequence[int]) -> int | None:
        below = [size for size in fitting if size < tried[0]]
        if not below or self.time(tried[0]) > _PROMISING * self.time(best):
            return None
        faster_above = [size for size in self.seconds if size > fitting[-1]]
        if any(_PROMISING * self.time(size) < self.time(best) for size in faster_above):
            return None  # Speed is already falling with the size.
        return min((size for size in below if 2 * size >= tried[0]), default=below[-1])

    def _between(self, best: int, tried: Sequence[int], fitting: Sequence[int]) -> int | None:
        place = tried.index(best)
        for neighbour in (*tried[place + 1 : place + 2], *tried[max(0, place - 1) : place]):
            low, high = sorted((best, neighbour))
            inside = [size for size in fitting if low < size < high]
            if inside and high > 1.5 * low:
                middle = min(max(math.sqrt(low * high), best / 2), best * 2)
                return min(inside, key=lambda size: abs(size - middle))
        return None

    def _finalist(self, best: int, tried: Sequence[int]) -> int | None:
        close = [
            size
            for size in tried
            if self.time(size) <= _CLOSE * self.time(best) * (_WARM_UP if len(self.seconds[size]) == 1 else 1)
        ]
        short = [size for size in close if len(self.seconds[size]) < _TIMINGS]
        return max(short, key=self.time) if short and len(close) > 1 else None
