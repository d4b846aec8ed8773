"""A pure model that predicts a rank's peak memory at any micro-batch from its measured peaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class RankMemoryModel:
    """What is known of one rank's memory."""

    per_rank: int
    """The per-rank batch: micro-batch × accumulation, which a change of micro-batch keeps."""
    in_flight: int
    """Micro-batches whose activations the rank holds at once: one more for each later stage."""
    sample_bytes: float
    """Activations that autograd saves for one sample."""
    gradient_bytes: int
    resting_bytes: int
    """What the rank holds between steps, with its caches released."""
    peaks: Mapping[int, int] = field(default_factory=dict)
    """The highest peak so far, by micro-batch."""
    provisional: int | None = None
    """The micro-batch whose peak comes from the first step alone. A later measurement replaces that peak."""
    expected: Mapping[int, int] = field(default_factory=dict)
    """A profile's predicted peaks, by micro-batch. Only the differences between them are used."""
    floors: Mapping[int, int] = field(default_factory=dict)
    """The latest peak without the allocator's fragments, by micro-batch."""
    fragments: Mapping[int, int] = field(default_factory=dict)
    """How much of each of `peaks` is fragments."""
    resting_fragment_bytes: int = 0
    name: str = ""
    """How messages name the rank."""
    has_holes: bool = False
    """True if a peak may include unused holes of the heap, as a CPU rank's resident size does."""
    is_cautious: bool = False
    """True if a prediction that is too low would end the job."""

    def after_step(self, micro_batch: int, peak_bytes: int, fragment_bytes: int = 0) -> "RankMemoryModel":
        known = self._without_stale_fragments(peak_bytes - fragment_bytes, fragment_bytes)
        floor_bytes, provisional = peak_bytes - fragment_bytes, known.provisional
        highest = 0 if micro_batch == provisional else known.peaks.get(micro_batch, 0)
        highest_floor = highest and highest - known.fragments.get(micro_batch, 0)
        is_as_before = abs(floor_bytes - known.floors.get(micro_batch, 0)) < 0.001 * floor_bytes
        if peak_bytes <= highest and is_as_before:
            return known
        peaks = {**known.peaks, micro_batch: max(highest, peak_bytes)}
        if micro_batch == provisional:
            provisional = None
        elif provisional and min(peaks) < provisional < max(peaks):
            del peaks[provisional]  # Full measurements of a smaller and a larger size are more reliable.
            provisional = None
        floors = {**known.floors, micro_batch: floor_bytes}
        fragments = {**known.fragments, micro_batch: peaks[micro_batch] - max(highest_floor, floor_bytes)}
        return replace(
            known,
            peaks=peaks,
            provisional=provisional,
            floors={size: floors[size] for size in floors.keys() & peaks.keys()},
            fragments={size: fragments[size] for size in fragments.keys() & peaks.keys()},
        )

    def _without_stale_fragments(self, floor_bytes: int, fragment_bytes: int) -> "RankMemoryModel":
        """This model without fragmentation that has since gone. The arguments are the latest step's.

        The peak of the tensors is kept for ever, because the sample that caused it may come again. Fragments
        of more than half of that peak come from a large segment that a stray tensor had pinned, so they are
        kept only while the latest step still has them.
        """
        stale = {
            size: self.peaks[size] - amount
            for size, amount in self.fragments.items()
            if amount > max(2 * fragment_bytes, (self.peaks[size] - amount) / 2)
        }
        if not stale:
            return self
        usual = {size: int(floor * min(0.5, fragment_bytes / floor_bytes)) for size, floor in stale.items()}
        resting = min(self.resting_fragment_bytes, fragment_bytes)
        return replace(
            self,
            peaks={**self.peaks, **{size: floor + usual[size] for size, floor in stale.items()}},
            fragments={**self.fragments, **usual},
            resting_bytes=self.resting_bytes - self.resting_fragment_bytes + resting,
            resting_fragment_bytes=resting,
        )

    def at_rest(self, resting_bytes: int, current: int, fragment_bytes: int = 0) -> "RankMemoryModel":
        """Shift the peaks of all sizes but `current` by the change in the rank's memory between steps.

        The change excludes fragments, because a step reuses those for its own tensors.
        """
        drift = resting_bytes - fragment_bytes - (self.resting_bytes - self.resting_fragment_bytes)

        def moved(by_size: Mapping[int, int]) -> dict[int, int]:
            return {size: amount + drift * (size != current) for size, amount in by_size.items()}

        return replace(
            self,
            resting_bytes=resting_bytes,
            resting_fragment_bytes=fragment_bytes,
            peaks=moved(self.peaks),
            floors=moved(self.floors),
        )

    def floor_bytes(self, micro_batch: int) -> int:
        """The memory that this size is known to need now. An old peak or fragmentation must not end a job."""
        resting = self.resting_bytes - self.resting_fragment_bytes
        return self.floors.get(micro_batch, self.peaks.get(micro_batch, resting))

    def with_per_rank_batch(self, per_rank: int) -> "RankMemoryModel":
        """The model at another global batch, where more micro-batches may be in flight at once."""
        other = replace(self, per_rank=per_rank, provisional=None, expected={}, floors={})
        peaks = {}
        for size, peak in self.peaks.items():
            more = 1.3 * self.sample_bytes * max(0, other._held(size) - self._held(size))
            peaks[size] = int(peak + more + self.gradient_bytes * (size == self.per_rank < per_rank))
        return replace(other, peaks=peaks)

    def peak_bytes(self, micro_batch: int) -> float:
        """The measured peak, or else a prediction that errs on the high side. It is monotone in the size.

        A larger size that has shown a lower peak has only not yet met the sample that caused the higher one.
        """
        smaller = [size for size in self.peaks if size < micro_batch and size != self.provisional]
        return max([self._own_peak_bytes(micro_batch), *map(self.peaks.__getitem__, smaller)])

    def usual_peak_bytes(self, micro_batch: int) -> float:
        """The peak above which a size needs headroom.

        A smaller size's higher peak may come from holes, which the heap loses at a resize. Those must not
        keep the job from a size that it has measured.
        """
        if self.has_holes and micro_batch in self.peaks and micro_batch != self.provisional:
            return self.peaks[micro_batch]
        return self.peak_bytes(micro_batch)

    def _own_peak_bytes(self, micro_batch: int) -> float:
        if micro_batch in self.peaks:
            return self.peaks[micro_batch]
        below = max((size for size in self.peaks if size < micro_batch), default=0)
        above = min((size for size in self.peaks if size > micro_batch), default=0)
        if not above:
            return self.peaks[below] + self._rise(below, micro_batch)
        upper = self.peaks[above]
        if above == self.per_rank:
            upper += self.gradient_bytes  # With accumulation, gradients exist during forward too.
        if not below:
            return max(upper - self._fall(above, micro_batch), self.resting_bytes)
        # A peak is the maximum over several phases, each linear in the number of samples in memory. It is
        # therefore convex, and linear interpolation gives an upper bound.
        way = self._gap(below, micro_batch) / self._gap(below, above)
        return self.peaks[below] + way * max(0, upper - self.peaks[below])

    def varying_bytes(self, micro_batch: int) -> float:
        """The part of the peak that depends on the micro-batch, and that differs from step to step."""
        peak = self.peak_bytes(micro_batch)
        activations = max(self.sample_bytes * self._load(micro_batch), peak - min(self.peaks.values()))
        return max(0.0, min(activations, peak - self.resting_bytes))

    def _rise(self, known: int, larger: int) -> float:
        gap = self._gap(known, larger)
        saved = self.sample_bytes * (self._held(larger) - self._held(known))
        if smaller := [size for size in self.peaks if size < known]:
            other = max((size for size in smaller if 2 * size <= known), default=min(smaller))
            saved = max(saved, 1.15 * self._slope(other, known) * gap)
        if {known, larger} <= self.expected.keys():
            return max(saved, 1.25 * (self.expected[larger] - self.expected[known]))
        if smaller:
            return saved
        if self.is_cautious:
            return max(self.sample_bytes, (self.peaks[known] - self.resting_bytes) / self._load(known)) * gap
        # One measurement cannot separate fixed memory from memory that grows with the size, so assume that
        # all of it grows. If that overestimates, a smaller size gives a second measurement. Sizes 1 and 2 are
        # exempt, because they may have no smaller size to measure.
        unexplained = self.peaks[known] - self.resting_bytes - self.gradient_bytes if known > 2 else 0
        return max(self.sample_bytes, unexplained / self._load(known)) * gap

    def _fall(self, known: int, smaller: int) -> float:
        saved = self.sample_bytes * (self._held(known) - self._held(smaller))
        other = min((size for size in self.peaks if size >= 2 * known), default=0)
        trend = self._slope(known, other) * self._gap(smaller, known) if other else 0.0
        predicted = (
            self.expected[known] - self.expected[smaller] if {known, smaller} <= self.expected.keys() else 0
        )
        return max(0.9 * saved, 0.6 * trend, 0.7 * predicted)

    def _slope(self, low: int, high: int) -> float:
        return (self.peaks[high] - self.peaks[low]) / self._gap(low, high)

    def _gap(self, low: int, high: int) -> int:
        return self._load(high) - self._load(low)

    def _held(self, micro_batch: int) -> int:
        return min(micro_batch * self.in_flight, self.per_rank)

    def _load(self, micro_batch: int) -> int:
        """The samples in memory: those in flight, plus one micro-batch for forward or backward workspace."""
        return self._held(micro_batch) + micro_batch
