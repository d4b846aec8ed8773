"""A pure search for the fastest micro-batch, which says what size to time next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

MAX_STEPS = 27
_TIMINGS = 3
_SHORTLIST = 3
# Step times as multiples of the best. The search goes on beyond a size that is within _PROMISING, gives all
# timings to one within _CLOSE, and stops timing one above _HOPELESS.
_PROMISING = 1.10
_CLOSE = 1.15
_HOPELESS = 1.5
_WARM_UP = 1.2  # The time that a size's first step may take, as a multiple of its later steps.
_LEAST_GAIN = 0.02
FEW_STEPS_LEFT = 100
"""More steps than this are taken to repay any trial."""


@dataclass(frozen=True)
class SpeedSearch:
    seconds: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    """Step times by micro-batch. The shortest counts, as warm-up and other processes only ever add time."""
    steps: int = 0
    """Steps that this search has taken."""
    ceiling: float | None = None
    """None during the search, and then the largest size that fitted. The search restarts if a larger fits."""
    lost: int = 0
    """The largest size that the job had to give up during this search because it did not fit."""
    expected: Mapping[int, float] = field(default_factory=dict)
    """A profile's predicted step times."""
    span: tuple[float, float] = (0, math.inf)
    """The range of sizes that are worth timing. It is ignored if none of them fits."""
    steps_left: float = math.inf

    def after_step(self, micro_batch: int, seconds: float) -> "SpeedSearch":
        if self.ceiling is not None and len(self.seconds.get(micro_batch, ())) >= _TIMINGS:
            # Comparing fresh times with stale ones would make the size oscillate as the machine's speed
            # drifts.
            return self
        times = (*self.seconds.get(micro_batch, ()), seconds)
        return replace(self, seconds={**self.seconds, micro_batch: times}, steps=self.steps + 1)

    def fastest(self, fitting: Sequence[int]) -> int | None:
        return min((size for size in fitting if size in self.seconds), key=self.time, default=None)

    def time(self, size: int) -> float:
        return min(self.seconds[size])

    def next_trial(self, current: int, fitting: Sequence[int]) -> int | None:
        """The size among `fitting` to time next, or None if the fastest is known or the run is ending."""
        trial, best = self._unresolved(current, fitting), self.fastest(fitting)
        return trial if trial is None or best is None or self._can_repay(trial, best) else None

    def _can_repay(self, trial: int, best: int) -> bool:
        """True if the steps that are left would repay timing `trial`, should it do better than expected."""
        ratio = 1.0
        if trial in self.seconds:
            ratio = self.time(trial) / self.time(best)
        elif {trial, best} <= self.expected.keys():
            ratio = self.expected[trial] / self.expected[best]
        # In steps at the best size: what the trial may lose, and what each later step may gain.
        loss = _WARM_UP - 1 + _TIMINGS * max(0.0, ratio * _PROMISING - 1)
        gain = max(_LEAST_GAIN, 1 - ratio / _WARM_UP)
        return trial == best or gain * self.steps_left > loss

    def _unresolved(self, current: int, fitting: Sequence[int]) -> int | None:
        fitting = [size for size in fitting if self.span[0] <= size <= self.span[1]] or fitting
        best = self.fastest(fitting)
        if best is not None and self.steps >= MAX_STEPS:
            return None
        if self.guides(fitting):
            return self._shortlisted(current, fitting)
        if fitting[-1] < self.lost and fitting[-1] not in self.seconds:
            return fitting[-1]  # A shrink errs on the small side, so jump back to the largest size that fits.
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
        """True if a profile predicts all `fitting` sizes, and the sizes timed so far agree with it."""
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
            return None  # Larger sizes were faster, so still smaller ones would be slower.
        return min((size for size in below if 2 * size >= tried[0]), default=below[-1])

    def _between(self, best: int, tried: Sequence[int], fitting: Sequence[int]) -> int | None:
        index = tried.index(best)
        for neighbour in (*tried[index + 1 : index + 2], *tried[max(0, index - 1) : index]):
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
