"""How a loss combines the samples of a batch, inferred from what was read in several micro-batches.

A loss can be regrouped if each of its parts has the form

    constant × (the sum of the samples' own values) / (a count over the batch)

A `Law` names that count. A micro-batch then stands for its share of a larger batch if its part is multiplied
by count(micro-batch) / count(larger batch). The autograd graph shows the constant and the divisor, which
proves a law. The loss's values can only refute one.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from dsbatch.policy.loss_kinds import OTHER_FORMS

KNOWN, UNKNOWN = "known", "unknown"
_CLEARLY_WORSE = 2
"""Of two laws that both explain the values, one is dropped if its error is this many times the other's."""


class Count(NamedTuple):
    """What a mean divides by. `dsbatch.monitor.loss.counts` computes it from a batch."""

    kind: str
    key: tuple[Hashable, ...] = ()
    """The path to a tensor in the batch."""
    skips_first: bool = False
    """True if the first position of each row is left out, as for a causal model's labels."""
    ignored: int = 0
    """For targets, the value that is not counted."""
    is_weighted: bool = False
    """For targets, true if each counts by the weight of its class."""


NOTHING = Count("nothing")
"""The count of a sum, which is 1 for any batch."""
SAMPLES = Count("samples")
DIVISOR = Count("divisor")
"""Whatever the graph shows as the divisor. It is known only after forward."""


class Scale(NamedTuple):
    """A term of a loss is `factor` / `divisor` times a plain sum."""

    source: str
    """`KNOWN` for one of PyTorch's losses, `UNKNOWN`, or the `loss_kind` that was declared for the term."""
    factor: float
    divisor: float
    reduction: str = ""
    """Either "mean" or "sum", if the graph shows one."""
    has_operands: bool = False
    """True if the term is multiplied or divided by more than its own mean's count."""


@dataclass(frozen=True)
class PartReading:
    """Each cross-entropy in a loss is a part, and all other terms together are one more."""

    form: Hashable
    """What must not differ between batches: the operations, the number of classes, and the class weights."""
    scales: Sequence[Scale]
    value: float
    amounts: Mapping[Count, float]
    """The candidate counts on this batch, in the order of preference."""
    label_counts: Sequence[Count] = ()
    """Those that count the batch's labels, and so can be that of a mean over tokens."""
    aligned: frozenset[Count] = frozenset()
    """Those whose targets are the cross-entropy's own, in the same order."""
    classes: int = 0
    """Of a cross-entropy."""

    def amount(self, count: Count) -> float:
        if count == DIVISOR:
            return self.scales[0].divisor
        return 1.0 if count == NOTHING else self.amounts.get(count, math.nan)


@dataclass(frozen=True)
class LossReading:
    """The loss of one micro-batch."""

    parts: Sequence[PartReading]
    precision: float
    """The relative rounding error of the scales."""
    obstacle: str | None = None
    """What in the graph mixes the samples, as a clause."""
    rounding: float = 0.0
    """The relative rounding error of the loss's own value, which may be in half precision."""
    step_sizes: tuple[float, float] = (1.0, 1.0)
    """The Trainer's `num_items_in_batch` and accumulation, by which a loss may also be divided."""

    @property
    def form(self) -> tuple[Hashable, ...]:
        return tuple(part.form for part in self.parts)

    @property
    def is_void(self) -> bool:
        """True for a loss that is 0 by construction, as `logits.sum() * 0` for a batch with no targets."""
        return not any(scale.factor for part in self.parts for scale in part.scales)


class Trend(NamedTuple):
    """What a term's coefficient is inversely proportional to."""

    by_count: bool
    by_items: bool
    by_accumulation: bool


@dataclass(frozen=True)
class Law:
    """How one part of a loss depends on its batch."""

    count: Count
    trends: Sequence[Trend] = ()
    """By term."""
    constants: Sequence[float] = field(default=(), compare=False)
    targets: Count | None = None
    """The count whose targets are a cross-entropy's own, if there is one."""

    @property
    def has_rows(self) -> bool:
        """True if the gradient can be scaled sample by sample."""
        return self.targets == self.count

    @property
    def is_shown(self) -> bool:
        """True if the graph shows the division by the count."""
        return self.count != NOTHING and any(trend.by_count for trend in self.trends)

    def constants_in(self, reading: LossReading, part: int) -> list[float] | None:
        """Each term's constant in that micro-batch, or None if the part has nothing to count there."""
        own = reading.parts[part]
        amount = own.amount(self.count)
        if _is_empty(own, amount):
            return None
        return [
            _constant(scale, trend, amount, reading.step_sizes)
            for scale, trend in zip(own.scales, self.trends, strict=True)
        ]

    def holds_in(self, reading: LossReading, part: int) -> bool:
        own = reading.parts[part]
        if (constants := self.constants_in(reading, part)) is None:
            return True
        pairs = zip(constants, self.constants, strict=True)
        is_aligned = self.targets is None or self.targets in own.aligned
        return is_aligned and all(are_equal(pair, reading.precision) for pair in pairs)


class Split(NamedTuple):
    """The readings of two batches, and of the batch that has the samples of both."""

    first: LossReading
    second: LossReading
    whole: LossReading


class Tolerance(NamedTuple):
    """The error that rounding may cause in the value of a loss."""

    of_size: float
    """As a fraction of the loss."""
    of_spread: float
    """As a fraction of the difference between two batches' mean losses."""


FP32, HALF = Tolerance(2e-5, 0.0), Tolerance(3e-3, 0.08)
FP32_ON_GPU = Tolerance(1e-4, 0.0)
"""With TF32 off. cuDNN may still take another algorithm, such as Winograd's, at another batch size."""


def are_equal(values: Sequence[float], precision: float) -> bool:
    if not all(map(math.isfinite, values)):
        return False
    return not values or max(values) - min(values) <= precision * max(map(abs, values))


def obstacle_in(readings: Sequence[LossReading], form: Hashable) -> str | None:
    """What mixes samples in any of the readings, or that they do not all have this form."""
    if found := next(filter(None, (reading.obstacle for reading in readings)), None):
        return found
    return OTHER_FORMS if any(reading.form != form for reading in readings) else None


def laws_that_fit(readings: Sequence[LossReading], part: int, counts: Sequence[Count]) -> list[Law]:
    """The laws with one of `counts` that explain the part's scales in all readings, which have one form."""
    laws = (_fitted(readings, part, count) for count in counts)
    return sorted(filter(None, laws), key=lambda law: not law.is_shown)


def laws_by_values(
    laws: Sequence[Law], splits: Sequence[Split], part: int, tolerance: Tolerance | None
) -> list[Law]:
    """The laws that the values do not refute, best first. With no `tolerance` the nearest always stays."""
    errors = [_relative_error(law.count, splits, part, tolerance or HALF) for law in laws]
    least = min(errors, default=0.0)
    if least > 1 and tolerance:
        return []
    limit = max(_CLEARLY_WORSE * least, 0.1)
    return [law for law, error in zip(laws, errors, strict=True) if error <= limit]


def _fitted(readings: Sequence[LossReading], part: int, count: Count) -> Law | None:
    parts = [reading.parts[part] for reading in readings]
    if not all(_allows(scale.source, count, parts[0]) for scale in parts[0].scales):
        return None
    counted = [
        (own, own.amount(count), reading.step_sizes)
        for own, reading in zip(parts, readings, strict=True)
        if not _is_empty(own, own.amount(count))
    ]
    if not counted or not all(amount > 0 for _, amount, _ in counted):
        return None
    precision = max(reading.precision for reading in readings)
    trends, constants = [], []
    for term, scale in enumerate(parts[0].scales):
        for trend in _possible_trends(scale.source):
            found = [_constant(own.scales[term], trend, amount, sizes) for own, amount, sizes in counted]
            if are_equal(found, precision):
                trends.append(trend)
                constants.append(found[0])
                break
        else:
            return None
    candidates = count, *parts[0].label_counts
    targets = next((each for each in candidates if all(each in own.aligned for own in parts)), None)
    return Law(count, trends, constants, targets)


def _allows(source: str, count: Count, part: PartReading) -> bool:
    if source == "token_mean":
        return count in part.label_counts
    return {"sum": NOTHING, "sample_mean": SAMPLES}.get(source, count) == count


def _possible_trends(source: str) -> list[Trend]:
    """A known term's graph shows its whole coefficient, and a declared term's graph is not read."""
    by_count = {KNOWN: [True], UNKNOWN: [True, False]}.get(source, [False])
    return [Trend(*choice) for choice in product(by_count, (False, True), (False, True))]


def _constant(scale: Scale, trend: Trend, amount: float, step_sizes: tuple[float, float]) -> float:
    if not scale.divisor:
        return math.nan
    sizes = (size for size, applies in zip((amount, *step_sizes), trend, strict=True) if applies)
    return scale.factor / scale.divisor * math.prod(sizes)


def _is_empty(part: PartReading, amount: float) -> bool:
    """True for a mean over nothing, which is NaN, or 0 where its divisor is kept from being 0."""
    has_no_value = part.value == 0 or math.isnan(part.value)
    return has_no_value and (amount == 0 or any(scale.divisor == 0 for scale in part.scales))


def _is_hidden(split: Split, part: int) -> bool:
    """True if the part's value is NaN only because an earlier part is a mean over nothing."""
    return any(
        math.isnan(reading.parts[part].value)
        and any(each.amount(DIVISOR) == 0 for each in reading.parts[:part])
        for reading in split
    )


def _relative_error(count: Count, splits: Sequence[Split], part: int, tolerance: Tolerance) -> float:
    """How far the weighted values of the two batches are from the whole's, relative to what is tolerated."""
    errors, sizes, spreads = [], [], []
    for split in splits:
        first, second, whole = (reading.parts[part] for reading in split)
        if _is_empty(whole, total := whole.amount(count)) or _is_hidden(split, part):
            continue
        shares = [own.amount(count) / total if total else math.nan for own in (first, second)]
        precision = max(1e-3, split.whole.precision)
        if count == DIVISOR and not math.isclose(sum(shares), 1, rel_tol=precision):
            # A divisor may be kept from being 0, as by `clamp(min=1)`.
            shares = [share if own.value else 0.0 for share, own in zip(shares, (first, second), strict=True)]
            if not math.isclose(sum(shares), 1, rel_tol=precision) and (whole.value or total > 1):
                return math.inf  # A divisor that is the same for any batch is that of a sum.
        weighted = [
            share * own.value
            for share, own in zip(shares, (first, second), strict=True)
            if not _is_empty(own, share)
        ]
        errors.append(sum(weighted) - whole.value)
        size = sum(abs(own.value) for own in split.whole.parts if math.isfinite(own.value))
        sizes.append(size * max(tolerance.of_size, split.whole.rounding))
        spreads.append(_spread(first, second, is_sum=count == NOTHING))
    error = math.hypot(*errors)
    tolerated = max(math.hypot(*sizes), tolerance.of_spread * math.hypot(*spreads), 1e-12)
    return error / tolerated if math.isfinite(error) else math.inf


def _spread(first: PartReading, second: PartReading, *, is_sum: bool) -> float:
    """The difference of two mean losses, in the unit of the whole's. Two sums differ mainly by length."""
    if is_sum:
        count = next(iter(first.label_counts), SAMPLES)
        first_size, second_size = (max(1.0, own.amount(count)) for own in (first, second))
        difference = (first.value / first_size - second.value / second_size) * (first_size + second_size)
    else:
        difference = first.value - second.value
    return abs(difference) if math.isfinite(difference) else 0.0
